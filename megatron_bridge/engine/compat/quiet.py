"""Silences Megatron's warnings about things that our users cannot act on."""

import importlib
import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

_MODULES = ("models.gpt.gpt_layer_specs", "optimizer", "pipeline_parallel.schedules")
_LOGGERS = ("megatron", "torch.utils.cpp_extension")


@contextmanager
def _quiet_loggers() -> Iterator[None]:
    """A level that the user has chosen is left alone."""
    with ExitStack() as undo:
        for logger in map(logging.getLogger, _LOGGERS):
            if logger.level == logging.NOTSET:
                logger.setLevel(logging.ERROR)
                undo.callback(logger.setLevel, logging.NOTSET)
        yield


def import_megatron_quietly() -> None:
    """Megatron warns once for each optional package that each of its modules misses."""
    with warnings.catch_warnings(), _quiet_loggers():
        warnings.simplefilter("ignore")
        for name in _MODULES:
            importlib.import_module(f"megatron.core.{name}")


@contextmanager
def quiet_megatron() -> Iterator[None]:
    with warnings.catch_warnings(), _quiet_loggers():
        warnings.filterwarnings("ignore", module=r"megatron\.core")
        # torch reports Megatron's calls of these from a module of its own.
        warnings.filterwarnings(
            "ignore", r"`torch.distributed.(all_gather_into|reduce_scatter)_tensor` is deprecated"
        )
        yield
