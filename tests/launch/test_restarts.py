"""Which errors `--max-restarts` retries."""

import functools

import pytest

from megatron_bridge.errors import InputError, RestartableError
from megatron_bridge.launch.local import run_local


def fail_once(mark, kind, placement):
    if not mark.exists():
        mark.touch()
        raise kind("the first start failed")
    return "done"


def test_bad_input_is_retried_only_if_a_start_mends_it(tmp_path):
    def launch(kind):
        work = functools.partial(fail_once, tmp_path / kind.__name__, kind)
        return run_local(work, 1, timeout=120, max_restarts=1)

    assert launch(RestartableError) == ["done"]
    with pytest.raises(InputError, match="the first start failed"):
        launch(InputError)
