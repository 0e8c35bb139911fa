"""Imported by the process that ranks are forked from, so that they need not import anything.

That process must run no tensor operation and must not initialise CUDA, or its forks would hang.
"""

import gc
import importlib
import os
import signal

from pydantic import BaseModel


def _build_schemas(base: type[BaseModel]) -> None:
    """Ours are built at their first use, which would be in each rank."""
    for model in base.__subclasses__():
        if model.__module__.startswith("megatron_bridge."):
            model.model_rebuild()
            _build_schemas(model)


# A scheduler signals every process of a job, and the launcher needs this one to the end.
signal.signal(signal.SIGTERM, signal.SIG_IGN)
signal.signal(signal.SIGUSR1, signal.SIG_IGN)
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # the usual check initialises CUDA

gc.disable()
# Where there are GPUs, importing Megatron's optional packages may initialise it too.
if not importlib.import_module("torch").cuda.is_available():
    importlib.import_module("megatron_bridge.training.lifecycle")
importlib.import_module("megatron_bridge.training.trainer")
_build_schemas(BaseModel)
gc.freeze()  # a collection in a fork would copy every page that it walks
gc.enable()
