import pytest

from megatron_bridge import InputError


def test_training_refuses_a_model_that_plainly_exceeds_the_ram(workspace):
    with pytest.raises(InputError, match="model: a rank needs about"):
        workspace.fit({"model.hidden_size": 2**20})
    assert not (workspace.folder / "run1").exists()
