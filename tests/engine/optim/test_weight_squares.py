"""`run.weight_squares` against the whole weights."""

import pytest
from support import ONE_RANK, Weights, weights_at

from megatron_bridge import Hook

pytestmark = pytest.mark.engine


class LogSquares(Hook):
    def on_model_built(self, event):
        event.freeze("decoder.layers.1.*")
        for parameter in event.run.parameters("embedding.*").values():
            parameter.data += 0.01  # also the vocabulary's padding, which must not count

    def on_step_end(self, event):
        for name, square in event.run.weight_squares().items():
            event.run.log(name, square, reduce="sum")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "dtype"),
    [
        (ONE_RANK, "bf16"),
        ((4, {"parallel.tp": 2}), "fp32"),
        ((2, {"parallel.pp": 2, "parallel.vpp": 2}), "fp32"),
    ],
    ids=["bf16", "tp2-dp2", "pp2-vpp2"],
)
def test_each_element_counts_once(workspace, layout, dtype):
    changes = {"train.train_iters": 1, "model.tie_embeddings": True}
    changes["hooks.mixed_precision"] = {"dtype": dtype} if dtype != "fp32" else False
    outcomes = workspace.fit(changes, layout=layout, hooks=[LogSquares(), Weights()])
    for name, weight in weights_at(1, outcomes).items():
        is_rounded = dtype == "bf16" and not name.startswith("decoder.layers.1.")
        expected = pytest.approx(float(weight.square().sum()), rel=2**-7 if is_rounded else 1e-5)
        assert outcomes[0].metrics[0][name] == expected, name
