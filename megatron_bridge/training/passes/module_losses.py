"""`ModuleOutput.add_loss`: a loss on a module's output, on any stage and under recomputation.

The hook's function runs once, on a copy of the whole output, and is differentiated at once. This
rank's part of that gradient then waits for the backward pass. So recomputation does not call the
function again, and the backward pass needs no further collective.
"""

import functools
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from datetime import timedelta
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from megatron_bridge.core.batch import Batch
from megatron_bridge.core.bus import Bus
from megatron_bridge.engine.engine import Engine
from megatron_bridge.engine.model.chunk import Chunk, model_order
from megatron_bridge.engine.model.cross_entropy import masked_sum
from megatron_bridge.engine.model.output_layouts import OutputLayout, all_ranks_arrive
from megatron_bridge.errors import InputError
from megatron_bridge.planning.plan import Plan
from megatron_bridge.seeds import derive_seed
from megatron_bridge.training.passes.loss_parameters import LossParameters, leaves_of
from megatron_bridge.training.passes.objective import attach_loss
from megatron_bridge.training.passes.randomness import seeded
from megatron_bridge.training.passes.totals import ModuleTerm, StepTotals
from megatron_bridge.training.passes.untrained import AddedLoss

# Tensor-parallel ranks run in lockstep, so one that is this late is not coming.
_MOST_SECONDS_APART = 60


@dataclass
class WaitingGradient:
    values: Tensor
    on_use: Callable[[], None] | None


@dataclass
class WatchedPass:
    """One microbatch on one chunk, with the gradients that wait for its backward pass."""

    batch: Batch
    step: int
    place: int
    """The microbatch's index in the global batch."""
    calls: Counter[str] = field(default_factory=Counter)
    triggers: list[Tensor] = field(default_factory=list)
    """Scalars whose backward pass sends a gradient into a module's output."""
    to_recompute: dict[str, list[WaitingGradient]] = field(default_factory=dict)
    """For the modules that ran outside the graph."""

    def attach_to(self, chunk_output: Tensor) -> Tensor:
        """At the chunk's end, so that it also works for an output that the model does not use."""
        triggers, self.triggers = self.triggers, []
        return _carrying(chunk_output, triggers) if triggers else chunk_output

    def recomputed(self, name: str, layout: OutputLayout, result: Any) -> Any:
        """What the module must return in place of `result`, or None."""
        if name not in self.to_recompute or not torch.is_grad_enabled():
            return None
        if self.calls[name] > 1:
            raise InputError(
                f"{name} runs several times in a forward pass and is recomputed, so its calls "
                "cannot be told apart. Add the loss on a module that runs once, or do not "
                "recompute this one."
            )
        part = layout.tensor_in(result)
        triggers = [_inject(part, each) for each in self.to_recompute.pop(name)]
        if not isinstance(result, tuple):
            return _carrying(result, triggers)
        return getattr(result, "_make", tuple)([_carrying(result[0], triggers), *result[1:]])


@dataclass
class ModuleCall:
    """One call of a watched module."""

    name: str
    layout: OutputLayout
    within: WatchedPass
    part: Tensor | None
    """This rank's part of the output, in the graph. None once the event is over."""
    output: Tensor
    """Detached, and with all tokens."""
    is_in_graph: bool
    is_gathered: bool = False


class ModuleLosses:
    def __init__(self, plan: Plan, engine: Engine, totals: StepTotals, bus: Bus) -> None:
        self._plan, self._engine, self._totals, self._activity = plan, engine, totals, bus.activity
        self._gathered: set[str] = set()

    def prepare(self, call: ModuleCall) -> None:
        """Once a split module has had a loss, all ranks gather it, whether or not a hook asks."""
        if call.name in self._gathered:
            call.output, call.is_gathered = call.layout.with_all_features(call.output), True

    def add(
        self, call: ModuleCall, name: str, fn: Callable[[Tensor], Tensor], weight: float
    ) -> None:
        self._check_arguments(name, fn, weight)
        if (part := call.part) is None:
            raise InputError("this module's forward pass is over. Call add_loss in its own event.")
        within, loss = call.within, AddedLoss.of_hook(self._activity.hook, name)
        whole, mask = self._whole_output(call).requires_grad_(), within.batch.loss_mask
        where = call.name, within.calls[call.name], within.place
        seed = derive_seed(self._plan.recipe.seed, "module loss", name, within.step, *where)
        with torch.enable_grad(), _saving_as_usual():
            with seeded(self._engine.world, seed), self._parameters.guarded(call.name):
                per_token = fn(whole.clone(memory_format=torch.contiguous_format))
            total = masked_sum(_checked(name, per_token, mask), mask)
            scaled = self._engine.model.config.grad_scale_func(total * weight).sum()
        kept = weight.detach().clone() if isinstance(weight, Tensor) else weight
        self._totals.add_module_term(ModuleTerm(loss, where, total.detach(), kept))
        self._totals.untrained.note(loss, weight)
        if scaled.requires_grad and not (isinstance(weight, Real) and weight == 0):
            self._differentiate(call, part, whole, scaled, loss)

    def _differentiate(
        self, call: ModuleCall, part: Tensor, whole: Tensor, scaled: Tensor, loss: AddedLoss
    ) -> None:
        leaves = list(leaves_of(scaled))
        for leaf in leaves:
            if leaf is not whole:
                self._parameters.check(loss.name, call.name, leaf)
        clear = functools.partial(self._totals.untrained.clear, loss)
        # The graph may begin outside the function, where the model's backward pass still needs it.
        gradients = torch.autograd.grad(scaled, leaves, retain_graph=True, materialize_grads=True)
        whole.register_hook(functools.partial(_refuse_later_use, loss))
        for leaf, gradient in zip(leaves, gradients, strict=True):
            if leaf is not whole:
                self._parameters.accumulate(leaf, gradient)
                clear()
                continue
            on_use = clear if self._follows_trained_weights(call.name) else None
            waiting = WaitingGradient(call.layout.part_of(gradient, part.shape), on_use)
            if call.is_in_graph:
                call.within.triggers.append(_inject(part, waiting))
            else:
                call.within.to_recompute.setdefault(call.name, []).append(waiting)

    def _whole_output(self, call: ModuleCall) -> Tensor:
        refusal = f"a loss cannot be added on {call.name}"
        if call.layout.problem:
            raise InputError(f"{refusal}: {call.layout.problem}")
        if call.layout.feature_blocks and not call.is_gathered:
            self._agree_to_gather(call)
            self.prepare(call)
        output, shape = call.output, call.within.batch.loss_mask.shape
        if output.dim() == 3:
            output = output.movedim(call.layout.sample_axis, 0)
        elif output.dim() == 2 and shape[1] == 1:  # a model without sequences
            output = output[:, None]
        if output.shape[:-1] != shape or not output.is_floating_point():
            raise InputError(
                f"{refusal}: its output, {output.dtype} of shape {tuple(call.output.shape)}, is "
                f"not a row of floats for each of {shape[0]} samples and {shape[1]} tokens. Watch "
                "another module."
            )
        return output.detach()

    def _agree_to_gather(self, call: ModuleCall) -> None:
        """A rank that began the first gather alone would wait for the others forever."""
        minutes = self._plan.recipe.parallel.distributed_timeout_minutes
        patience = timedelta(seconds=min(_MOST_SECONDS_APART, 30 * minutes))
        place = f"add_loss/{call.name}/{call.within.step}/{call.within.place}"
        if not all_ranks_arrive(call.layout.groups.tp, place, patience):
            raise InputError(
                f"only some tensor-parallel ranks add a loss on {call.name}. Call add_loss on all."
            )
        self._gathered.add(call.name)

    def _check_arguments(self, name: object, fn: object, weight: object) -> None:
        if not (isinstance(name, str) and name):
            raise InputError(f"add_loss takes a name and then a function, not {name!r:.40}.")
        if name in self._plan.loss.terms:
            raise InputError(f"the loss has a term {name!r} already. Give this one another name.")
        if not callable(fn):
            raise InputError(
                f"the loss {name!r} must be a function of the output, not a {type(fn).__name__}: "
                "event.output is detached. Write add_loss(name, lambda output: ...)."
            )
        if not (isinstance(weight, Real) or (isinstance(weight, Tensor) and weight.numel() == 1)):
            raise InputError(f"the weight of {name!r} must be one number, not {weight!r:.40}.")

    def _follows_trained_weights(self, module: str) -> bool:
        """A pipeline and recomputation make frozen layers' outputs require gradients too."""
        is_built_in = isinstance(self._engine.model.chunks[0], Chunk)
        return not is_built_in or self._first_trained <= model_order(module)[:2]

    @functools.cached_property
    def _first_trained(self) -> tuple[int, int]:
        return min(model_order(name)[:2] for name in self._engine.model.trainable_names)

    @functools.cached_property
    def _parameters(self) -> LossParameters:
        return LossParameters(self._engine, self._plan.recipe.parallel)


def _checked(name: str, per_token: object, mask: Tensor) -> Tensor:
    if not isinstance(per_token, Tensor):
        got = f"{per_token!r:.40}"
    elif per_token.shape != mask.shape or per_token.device != mask.device or per_token.is_complex():
        got = f"{per_token.dtype} of shape {tuple(per_token.shape)} on {per_token.device}"
    else:
        return per_token.float()
    raise InputError(
        f"the function of the loss {name!r} must return a number for each token, as a tensor of "
        f"shape {tuple(mask.shape)} on {mask.device}, not {got}. Reduce over the features alone."
    )


def _saving_as_usual() -> AbstractContextManager[Any]:
    """A checkpoint around the module must not take the function's tensors for its own."""
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)


def _refuse_later_use(loss: AddedLoss, gradient: Tensor) -> None:
    raise InputError(
        f"{loss.author} kept the argument of the function of {loss.name!r}, and used it in another "
        "loss, whose gradient cannot reach the model that way. Detach what you keep."
    )


def _carrying(activation: Tensor, triggers: list[Tensor]) -> Tensor:
    total = torch.stack(triggers).sum()
    return attach_loss(activation, total, torch.ones_like(total), None)


class _Inject(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, waiting: WaitingGradient) -> Tensor:
        ctx.waiting = waiting
        return output.new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None]:
        waiting, ctx.waiting = ctx.waiting, None
        if waiting.on_use:
            waiting.on_use()
        return waiting.values, None


_inject: Callable[[Tensor | None, WaitingGradient], Tensor] = _Inject.apply
