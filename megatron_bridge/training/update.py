"""From reduced gradients to new weights: hooks' edits, the decision to skip, and clipping."""

import math
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Literal

import torch

from megatron_bridge.config.recipe import Recipe
from megatron_bridge.core.bus import Bus
from megatron_bridge.core.names import matching_trained
from megatron_bridge.engine.engine import Engine
from megatron_bridge.engine.optim.edits import Edit
from megatron_bridge.errors import InputError
from megatron_bridge.seeds import derive_seed
from megatron_bridge.training.agreement.exchange import Agreement
from megatron_bridge.training.agreement.requests import SetRate, Skip, with_author
from megatron_bridge.training.state.progress import RunProgress


@dataclass
class Gradients:
    """The results of the backward passes, which are the same on all ranks. Edits change them."""

    loss: float
    loss_scale: float
    fault: str | None
    """Why the gradients cannot be applied, or None."""
    norm: float = 0.0
    norms: dict[str, float] = field(default_factory=dict)


class Update:
    """One step's update. The edits, `decide` and `apply` are collectives."""

    def __init__(
        self,
        recipe: Recipe,
        engine: Engine,
        progress: RunProgress,
        agreement: Agreement,
        bus: Bus,
        gradients: Gradients,
        samples: int,
        must_agree: bool,
    ) -> None:
        """`must_agree` says whether some rank may have a request that bears on this update."""
        self._recipe, self._engine, self._optimizer = recipe, engine, engine.optimizer
        self._progress, self._agreement, self._bus = progress, agreement, bus
        self.gradients, self._samples, self._must_agree = gradients, samples, must_agree
        self._step, self._is_decided = progress.now.step, False
        self.is_over = False
        self._edits = Counter[str]()
        self.lr_metrics: dict[str, float] = {}
        """The rates that the update uses, once it is decided."""

    @property
    def lr(self) -> float:
        return self.lr_metrics["lr"]

    def figures(self) -> dict[str, float]:
        """The fields that `GradientsReady` and `StepEnd` share."""
        return {"step": self._step, "loss": self.gradients.loss, "grad_norm": self.gradients.norm}

    def controls(self) -> dict[str, object]:
        """What is behind the methods of `GradientsReady`."""
        norms = self.gradients.norms
        return {"_norms": norms, "_skip": self.request_skip, "_edit": self.edit_gradients}

    def record_norms(self, own_squares: torch.Tensor, squares: list[float]) -> None:
        """From each parameter's squared gradient norm: this rank's part, and the sum."""
        gradients, factor = self.gradients, self._optimizer.gradient_scale.unapplied
        self._measured = own_squares, factor
        gradients.norm = math.sqrt(sum(squares)) * factor
        norms = (math.sqrt(square) * factor for square in squares)
        gradients.norms.update(zip(self._engine.model.shapes, norms, strict=True))
        if not math.isfinite(gradients.norm):
            gradients.fault = gradients.fault or "the gradients are not finite"

    def request_skip(self, reason: str) -> None:
        if self._is_decided:
            raise InputError("this update is decided already. Call skip in on_gradients_ready.")
        self._agreement.ask(Skip(with_author(reason, self._bus.activity, self._engine.world.ranks)))

    def edit_gradients(self, pattern: str, edit: Edit) -> None:
        if self._is_decided:
            raise InputError(
                "this update is decided already. Call edit_gradients in on_gradients_ready."
            )
        names, call, seed = self._prepare_edit("edit_gradients", pattern, edit)
        self._agreement.exchange_requests(call)
        self._optimizer.edit_gradients(names, edit, seed)
        self._measure_again()

    def edit_weights(self, pattern: str, edit: Edit) -> None:
        if self.is_over:
            raise InputError("that update is over. Call edit_weights in on_weights_updated.")
        names, call, seed = self._prepare_edit("edit_weights", pattern, edit)
        self._agreement.exchange(call)
        self._optimizer.edit_weights(names, edit, seed)

    def decide(self) -> str | None:
        """The reason to skip the update, if the gradients are faulty or any rank gave one."""
        gradients, self._is_decided = self.gradients, True
        if self._must_agree and self._agreement.exchange_requests(flag=self._were_changed()):
            self._measure_again()
        skips = self._agreement.take(Skip)
        if changes := self._agreement.take(SetRate, lambda each: each.step < self._step):
            self._optimizer.updates.change_rates(each.as_stored() for each in changes)
        self.lr_metrics = self._optimizer.updates.lr_metrics()
        return skips[0].reason if skips else gradients.fault

    def apply(self) -> None:
        limit, now = self._recipe.optimizer.clip_grad, self._progress.now
        clipping = min(1.0, limit / (self.gradients.norm + 1e-6)) if limit else 1.0
        self._engine.states.check_weights_unchanged()
        self._optimizer.update(self._samples, clipping)
        self._engine.model.expert_biases.update()
        self._progress.now = replace(now, updates=now.updates + 1)

    def _prepare_edit(
        self, method: Literal["edit_gradients", "edit_weights"], pattern: str, edit: Edit
    ) -> tuple[list[str], str, int]:
        """The parameters, a description of the call for the ranks to compare, and its seed."""
        if not (isinstance(pattern, str) and callable(edit)):
            raise InputError(f'{method} takes a pattern and then a function: {method}("*", fn).')
        model = self._engine.model
        names = matching_trained(pattern, model.shapes, model.trainable_names)
        call = f"{method}({pattern!r}) of hook {self._bus.activity.hook!r}"
        self._edits[call] += 1
        return names, call, derive_seed(self._recipe.seed, call, self._edits[call], self._step)

    def _were_changed(self) -> bool:
        """Whether a hook that got this rank's shards of the gradients has changed their norms."""
        optimizer = self._optimizer
        if self.gradients.fault or not optimizer.hooks_have_gradients:
            return False
        squares, factor = self._measured
        now = optimizer.squared_gradient_norms() * optimizer.gradient_scale.unapplied**2
        return not torch.allclose(now, squares * factor**2, rtol=1e-4, atol=1e-24)

    def _measure_again(self) -> None:
        own_squares = self._optimizer.squared_gradient_norms()
        self.record_norms(own_squares, self._engine.world.sum(own_squares.clone()))
