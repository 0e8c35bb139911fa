"""`read_weights`."""

import pytest
from support import TP2, Weights, read_tensors, same_weights, weights_at

from megatron_bridge import InputError, read_weights


@pytest.fixture(scope="module")
def outcomes(shared_workspace):
    hooks = {"ema": {}, "checkpoint": {"every": 2}, "finetune": {"freeze": "embedding.*"}}
    return shared_workspace.fit({"hooks": hooks}, layout=TP2, hooks=[Weights()])


def test_a_runs_newest_or_one_checkpoint_as_hooks_see_it(outcomes):
    assert same_weights(read_weights(outcomes[0].result.directory), weights_at(4, outcomes))
    assert same_weights(read_weights(str(outcomes[0].checkpoint(2))), weights_at(2, outcomes))


def test_a_parameter_state_with_the_frozen_weights(outcomes):
    checkpoint = outcomes[0].checkpoint()
    live, averaged = weights_at(4, outcomes), read_tensors(checkpoint, "states/ema/")
    assert 0 < len(averaged) < len(live)
    assert same_weights(read_weights(checkpoint, weights="ema"), live | averaged)
    with pytest.raises(InputError, match=r"no weights called 'emma'\. Did you mean ema"):
        read_weights(checkpoint, weights="emma")


def test_a_tensor_is_read_and_checked_only_when_it_is_looked_up(workspace):
    with pytest.raises(InputError, match="holds no checkpoint"):
        read_weights(workspace.folder)
    checkpoint = workspace.fit({"train.train_iters": 1})[0].checkpoint()
    (part,) = checkpoint.glob("rank_*.bin")
    part.write_bytes(bytes(part.stat().st_size))
    weights = read_weights(checkpoint)
    first = next(iter(weights))
    assert (first, first in weights, weights.get("x")) == (
        "embedding.word_embeddings.weight",
        True,
        None,
    )
    with pytest.raises(InputError, match="is damaged"):
        weights[first]


def test_from_a_run_in_a_store(workspace, bucket):
    outcomes = workspace.fit(
        {"remote_dir": f"{bucket}/run", "train.train_iters": 1, "model.num_layers": 1},
        hooks=[Weights()],
    )
    assert same_weights(read_weights(f"{bucket}/run"), weights_at(1, outcomes))
