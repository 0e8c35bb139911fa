"""The learning rate's warm-up and decay: Megatron's styles, or a function of the user's."""

from types import SimpleNamespace

from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

from megatron_bridge.config.recipe import Recipe
from megatron_bridge.core.optimizer_plan import LRDecay
from megatron_bridge.core.timeline import LRScheduleLengths


class LRSchedule:
    def __init__(self, recipe: Recipe, lengths: LRScheduleLengths, decay: LRDecay | None) -> None:
        self._lengths, self._decay, self._config = lengths, decay, recipe.optimizer
        self._megatron = OptimizerParamScheduler(
            SimpleNamespace(param_groups=[]),  # it only computes the rate
            init_lr=0.0,
            max_lr=recipe.optimizer.lr,
            min_lr=recipe.optimizer.min_lr,
            lr_warmup_steps=lengths.warmup,
            lr_decay_steps=lengths.decay,
            lr_decay_style="constant" if decay else recipe.scheduler.lr_decay_style,
            wsd_decay_steps=lengths.wsd_decay,
            lr_wsd_decay_style=recipe.scheduler.lr_wsd_decay_style,
            start_wd=0.0,
            end_wd=0.0,
            wd_incr_steps=lengths.decay,
            wd_incr_style="constant",
        )

    def after(self, updates: int, samples: int) -> float:
        """The rate of the update that follows this many, which had this many samples."""
        lengths, config = self._lengths, self._config
        position = lengths.position(updates, samples)
        if self._decay is None or position < lengths.warmup:
            self._megatron.num_steps = position
            return float(self._megatron.get_lr({}))
        progress = min(1.0, (position - lengths.warmup) / (lengths.decay - lengths.warmup))
        return config.min_lr + self._decay(progress) * (config.lr - config.min_lr)
