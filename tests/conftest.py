import logging
import os

import pytest
import torch
from hypothesis import settings

pytest.register_assert_rewrite("support")
from support import Workspace  # noqa: E402

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=60)
settings.load_profile("seeded")
torch.set_num_threads(1)  # tiny models gain nothing from more, and crawl when the cores are busy


@pytest.fixture(scope="session", autouse=True)
def _private_token_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        shared_cache = os.environ.get("XDG_CACHE_HOME", os.path.expanduser("~/.cache"))
        patch.setenv("HF_HOME", os.environ.get("HF_HOME", f"{shared_cache}/huggingface"))
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def workspace(tmp_path):
    return Workspace(tmp_path)


@pytest.fixture(scope="module")
def shared_workspace(tmp_path_factory):
    return Workspace(tmp_path_factory.mktemp("shared"))


@pytest.fixture
def notices(caplog):
    """What the trainer logs in this process."""
    caplog.set_level(logging.INFO, "megatron_bridge")
    return caplog


def pytest_runtest_setup(item):
    for mark in item.iter_markers("gpu"):
        if torch.cuda.device_count() < (needed := mark.kwargs.get("count", 1)):
            pytest.skip(f"needs {needed} CUDA device(s)")
