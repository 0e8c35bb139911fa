"""Imported by the fork server, so that the ranks forked from it start with their imports done.

The fork server must run no tensor operation and must not initialise CUDA, or its forks would hang.
"""

import gc
import importlib
import os
import signal

from pydantic import BaseModel


def _build_schemas(base: type[BaseModel]) -> None:
    """Build our pydantic schemas once here. They are lazy, so each rank would build them again."""
    for model in base.__subclasses__():
        if model.__module__.startswith("megatron_bridge."):
            model.model_rebuild()
            _build_schemas(model)


# A scheduler signals every process of a job, but the launcher needs the fork server to the end.
signal.signal(signal.SIGTERM, signal.SIG_IGN)
signal.signal(signal.SIGUSR1, signal.SIG_IGN)
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # the usual check initialises CUDA

gc.disable()
# On a machine with GPUs, importing Megatron's optional packages may initialise CUDA too.
if not importlib.import_module("torch").cuda.is_available():
    importlib.import_module("megatron_bridge.training.lifecycle")
importlib.import_module("megatron_bridge.training.trainer")
_build_schemas(BaseModel)
gc.freeze()  # garbage collection in a forked rank would copy every page that it visits
gc.enable()
