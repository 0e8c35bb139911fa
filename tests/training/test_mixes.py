"""The three promises under a few random mixes of features. benchmarks/mixes.py runs hundreds."""

import pytest
from random_mixes.features import FEATURES, Layout, draw_mix
from random_mixes.trial import describe, try_mix

from megatron_bridge import Hook


@pytest.mark.slow
@pytest.mark.parametrize("seed", [4, 5, 8])
def test_a_mix_keeps_the_promises(seed, tmp_path):
    mix = draw_mix(seed)
    verdict = try_mix(mix, tmp_path)
    assert verdict.kind == "passed", f"{verdict.job}: {verdict.reason}\n{describe(mix)}"


class Forgetful(Hook):
    _steps: int = 0

    def on_step_end(self, event):
        self._steps += 1
        event.run.log("steps_seen", self._steps)


@pytest.mark.slow
def test_a_trial_notices_state_that_a_resume_loses(tmp_path):
    mix = draw_mix(0, [each for each in FEATURES if each.__name__ not in ("experts", "requests")])
    mix.first = mix.second = mix.one_rank = Layout()
    mix.break_off = {"how": "stop", "event": "step_end", "who": "all", "when": 0.5}
    mix.set("hooks.forgetful", type=f"{__file__}:Forgetful")
    verdict = try_mix(mix, tmp_path)
    assert (verdict.kind, verdict.job) == ("failed", "resumed")
    assert "steps_seen" in verdict.reason


def test_a_new_feature_leaves_the_other_draws_as_they_are():
    def newcomer(mix, draw):
        draw.random()

    for seed in range(20):
        assert draw_mix(seed, [newcomer, *FEATURES]) == draw_mix(seed)
    assert len({describe(draw_mix(seed)) for seed in range(20)}) == 20
