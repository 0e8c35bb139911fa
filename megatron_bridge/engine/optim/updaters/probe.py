"""Tries an optimizer class on small tensors, to refuse it early and to learn how to split it."""

import functools
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from megatron_bridge.core.optimizer_plan import OptimizerChoice
from megatron_bridge.core.state_encoding import decode, encode
from megatron_bridge.engine.distributed.world import fork_rng
from megatron_bridge.engine.optim.updaters.instance import Instance, Rate, State
from megatron_bridge.errors import InputError, RecipeError, first_line

_STEPS, _LR = 4, 1e-2
_NAMES = ("first", "second")
_VISIBLE_CHANGE = 1e-5  # Prodigy and some RAdams move less at first, which shows nothing
_SHARED = ("group", "attributes")
_MOST_SCALAR_READS = 1000
_KERNEL_OPTIONS = ("fused", "foreach", "capturable")


@dataclass(frozen=True)
class Traits:
    is_random: bool = False
    couples_parameters: bool = False
    """Whether one parameter's update depends on the others in the same optimizer object."""
    hides_state: bool = False
    """Whether it keeps something that cannot be saved by a parameter's name."""
    keeps_gradients: bool = False
    """Whether it holds on to a gradient without copying it. DDP reuses that memory."""
    ignores_lr: bool = False
    """Whether a change of its groups' `lr` after the first step has no effect."""
    ignores_weight_decay: bool = False


class _Trial(NamedTuple):
    change: Tensor
    """Of all the weights, over a few steps."""
    instances: list[Instance]


def probe(choice: OptimizerChoice, axes: Iterable[int], device: torch.device) -> Traits:
    """Raises if the class cannot update parameters with these numbers of axes."""
    found = [_probe(choice, count, device) for count in sorted(set(axes))]
    traits = Traits(*(any(flags) for flags in zip(*map(_flags, found), strict=True)))
    # Some classes spare vectors the decay on purpose.
    return replace(traits, ignores_weight_decay=all(each.ignores_weight_decay for each in found))


def warnings_about(choice: OptimizerChoice, traits: Traits, world_size: int) -> Iterator[str]:
    if traits.couples_parameters and world_size > 1:
        yield (
            f"{choice.key}: {choice.label} couples its parameters, for example through a global "
            "norm, and each rank updates only some of them. The run differs from one rank's."
        )
    if traits.hides_state:
        yield (
            f"{choice.key}: {choice.label} keeps tensors or objects outside `self.state[parameter]`"
            ", so a resume will not be exact. Move them there."
        )
    if traits.ignores_lr and "lr" in choice.arguments:
        yield (
            f'{choice.key}: {choice.label} does not read group["lr"] in each step, so it follows '
            "no schedule and no request_lr_scale, whatever the metric `lr` shows."
        )
    if traits.ignores_weight_decay and choice.arguments.get("weight_decay"):
        yield (
            f'{choice.key}: {choice.label} does not read group["weight_decay"] in each step, so '
            "it decays all parameters alike, norms too, or else none of them."
        )


def _flags(traits: Traits) -> tuple[bool, ...]:
    return tuple(vars(traits).values())


def _probe(choice: OptimizerChoice, axes: int, device: torch.device) -> Traits:
    with _without_traces(device):
        train = functools.partial(_train, choice, _shapes(axes), device)
        try:
            apart = train(_apart)
            is_random = _differ(apart, train(_apart, seed=1))
            split, unbroken = (_apart, apart) if is_random else (_together, train(_together))
            couples = _counters_differ(apart) or _differ(apart, unbroken)
            resumed = train(split, resumed=_together if couples else _apart)
            hides_state = _differ(unbroken, resumed)
            keeps_gradients = _differ(apart, train(_apart, reuses_gradients=True))
            has_started = apart.change.abs().median().item() > _VISIBLE_CHANGE
            ignores_lr, ignores_decay = (
                has_started and apart.change.equal(train(_apart, later=rate).change)
                for rate in (Rate(lr_mult=0.5), Rate(weight_decay=1.0))
            )
            is_splittable = not choice.is_elementwise or not _differ(apart, train(_in_flat_halves))
        except InputError as error:
            raise RecipeError(f"{choice.key}: {error}") from None
        except Exception as error:
            raise _failure(choice, axes, device, error) from error
    if not is_splittable:
        raise RecipeError(
            f"{choice.key}.elementwise: {choice.label} gives another result on a flat shard than "
            "on a whole parameter. Set it to false."
        )
    return Traits(is_random, couples, hides_state, keeps_gradients, ignores_lr, ignores_decay)


def _failure(
    choice: OptimizerChoice, axes: int, device: torch.device, error: Exception
) -> RecipeError:
    start, cause = (
        f"{choice.key}: {choice.label} fails",
        f"{type(error).__name__}: {first_line(error)}",
    )
    try:
        _train(choice, _shapes(1 if axes == 2 else 2), device, _apart)
    except Exception:
        return RecipeError(
            f"{start} on a list of dense parameters ({cause}). Mend the class or its options."
        )
    return RecipeError(
        f"{start} on a dense parameter with {axes} {'axis' if axes == 1 else 'axes'} ({cause}). "
        "Mend the class or its options, or give such parameters a group with name: adamw."
    )


@contextmanager
def _without_traces(device: torch.device) -> Iterator[None]:
    """A function that `torch.compile` meets here would be specialised, or never compiled again."""
    with (
        fork_rng(device),
        warnings.catch_warnings(action="ignore"),
        torch.compiler.set_stance("force_eager"),
    ):
        yield


def _shapes(axes: int) -> list[tuple[int, ...]]:
    return [(first, 32, *[2] * axes)[:axes] for first in (64, 16)]


_Split = Callable[[Sequence[Tensor]], list[dict[str, Tensor]]]
"""Divides tensors among optimizer objects."""


def _together(tensors: Sequence[Tensor]) -> list[dict[str, Tensor]]:
    return [dict(zip(_NAMES, tensors, strict=True))]


def _apart(tensors: Sequence[Tensor]) -> list[dict[str, Tensor]]:
    return [{name: tensor} for name, tensor in zip(_NAMES, tensors, strict=True)]


def _in_flat_halves(tensors: Sequence[Tensor]) -> list[dict[str, Tensor]]:
    return [{_NAMES[0]: half} for tensor in tensors for half in tensor.view(-1).chunk(2)]


def _train(
    choice: OptimizerChoice,
    shapes: Sequence[tuple[int, ...]],
    device: torch.device,
    split: _Split,
    *,
    resumed: _Split | None = None,
    seed: int = 0,
    reuses_gradients: bool = False,
    later: Rate | None = None,
) -> _Trial:
    """Halfway, `resumed` takes over from `split`, and all parameters get the rate `later`."""
    generator = torch.Generator().manual_seed(0)

    def draw() -> list[Tensor]:
        return [torch.randn(shape, generator=generator).to(device) for shape in shapes]

    weights, trends = draw(), draw()
    start = torch.cat([each.flatten() for each in weights])

    def instances_for(split: _Split) -> list[Instance]:
        return [
            Instance(choice, {name: torch.nn.Parameter(each) for name, each in share.items()})
            for share in split(weights)
        ]

    instances = instances_for(split)
    for step in range(_STEPS):
        if resumed is not None and step == _STEPS // 2:
            states = {name: s for each in instances for name, s in each.states().items()}
            split, instances = resumed, instances_for(resumed)
            for each in instances:
                each.load({name: _copy(choice, states[name], device) for name in each.parameters})
        if later is not None and step == _STEPS // 2:
            for each in instances:
                each.set_rates(dict.fromkeys(_NAMES, later))
        gradients = [trend + noise for trend, noise in zip(trends, draw(), strict=True)]
        for instance, own, share in zip(instances, split(weights), split(gradients), strict=True):
            for name, parameter in instance.parameters.items():
                parameter.data, parameter.grad = own[name], share[name]
            torch.default_generator.manual_seed(seed + step)
            if device.type == "cuda":
                torch.cuda.manual_seed(seed + step)
            instance.step(_LR)
            for name, parameter in instance.parameters.items():
                own[name].copy_(parameter.detach())
                if reuses_gradients:
                    share[name].zero_()
    return _Trial(torch.cat([each.flatten() for each in weights]) - start, instances)


def _copy(choice: OptimizerChoice, state: State, device: torch.device) -> Any:
    encoded, tensors = encode(state, "", device, f"{choice.label}'s saved state")
    return decode(encoded, lambda key: tensors[key].clone(), device)


def _differ(one: _Trial, other: _Trial) -> bool:
    return bool((one.change - other.change).norm() > 1e-3 * one.change.norm())


def _counters_differ(apart: _Trial) -> bool:
    """A shared number that depends on the data, as Prodigy's does, may act only after long."""
    states = [state for each in apart.instances for state in each.states().values()]
    first, second = (
        {(part, k): repr(float(v)) for part in _SHARED for k, v in state.get(part, {}).items()}
        for state in states
    )
    return first != second


@functools.lru_cache(maxsize=4096)
def state_bytes(choice: OptimizerChoice, shape: tuple[int, ...]) -> int:
    """The size of the state that a step leaves for a parameter, measured without allocating it."""
    meta = torch.device("meta")
    parameter = torch.nn.Parameter(torch.empty(shape, device=meta))
    parameter.grad = torch.empty_like(parameter)
    arguments = {k: v for k, v in choice.arguments.items() if k not in _KERNEL_OPTIONS}
    instance, has_finished = Instance(replace(choice, arguments=arguments), {"": parameter}), False
    leaves = []
    # A step that needs real values stops early, but has usually made its state by then.
    with suppress(Exception), _without_traces(meta), meta, _AnswersScalars():
        optimizer = instance.optimizer
        with suppress(Exception):
            instance.step(_LR)
            has_finished = True
        leaves = tree_leaves(dict(optimizer.state))  # stands if `state_dict` needs real values
        leaves = tree_leaves(instance.states()[""].get("state"))  # a wrapper's may have more
    size = sum(each.nbytes for each in leaves if isinstance(each, Tensor))
    return size if size or has_finished else 2 * parameter.nbytes  # as much as AdamW's


class _AnswersScalars(TorchDispatchMode):
    """A meta tensor has no value to read, so `item()` gives 1, until a loop seems to be endless."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._reads = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten._local_scalar_dense.default and self._reads < _MOST_SCALAR_READS:
            self._reads += 1
            return torch.ones((), dtype=args[0].dtype, device="cpu").item()
        return func(*args, **(kwargs or {}))
