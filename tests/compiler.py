"""For the tests that compile on a CPU."""

import shutil

import pytest
import torch._inductor.config

from megatron_bridge import Hook

needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")


@pytest.fixture(autouse=True)
def quick_compiles():
    """Vector instructions, and the probing for them, would take several times as long."""
    with torch._inductor.config.patch({"cpp.vec_isa_ok": False}):
        yield


class QuickCompiles(Hook):
    """The same on other ranks."""

    def on_setup(self, event):
        torch._inductor.config.cpp.vec_isa_ok = False
