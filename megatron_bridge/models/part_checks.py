"""Compares each class of `model.layers`, in the run's layout, with itself in one process.

A part that computes something else there is refused. The comparison also shows which of its own
parameters get only a share of their gradient on a tensor-parallel rank, and so need an all-reduce.
"""

import functools
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_bridge.config.recipe import Recipe
from megatron_bridge.core.layer_context import build_part
from megatron_bridge.core.split_linear import sum_gradient_over
from megatron_bridge.engine.distributed.context_parallel import my_slices
from megatron_bridge.engine.distributed.shards import describe
from megatron_bridge.engine.distributed.world import World
from megatron_bridge.engine.kernels.eager import rotary_table
from megatron_bridge.engine.model.deferred_init import OWN_VALUES
from megatron_bridge.engine.model.layers.parts import LayerPart, on_each_document
from megatron_bridge.errors import InputError, RecipeError, first_line

_SAMPLES, _TOKENS_PER_SLICE = 2, 4
# Of the error's norm, relative to the result's. A GPU may multiply fp32 as TF32.
_TOLERANCES = {"cpu": 1e-3, "cuda": 1e-2, "16 bits": 0.1}
_ADVICE = {
    "norm": "It must treat each vector alone.",
    "mlp": "It must treat each token alone, and each feature between its split layers.",
    "core_attention": "It must treat each head alone, and index by context.heads.",
    "attention": "Between its split layers, it must treat each head alone.",
}


def adapt_parts_to_layout(chunks: Iterable[torch.nn.Module], recipe: Recipe, world: World) -> None:
    """A collective."""
    parallel = recipe.parallel
    in_use = {
        f"parallel.tp={parallel.tp}": parallel.tp > 1,
        f"parallel.cp={parallel.cp}": parallel.cp > 1,
        "data.packing": recipe.data.packing or recipe.model.is_encoder,
    }
    if not (layout := " and ".join(setting for setting, is_on in in_use.items() if is_on)):
        return
    problem = None
    parts = (each for chunk in chunks for each in chunk.modules() if isinstance(each, LayerPart))
    for part in parts:
        try:
            with world.private_randomness():
                shared = _Comparison(part, world, in_use["data.packing"]).run()
        except Exception as error:  # a user's class raises any kind
            name, why = type(part.part_module).__name__, first_line(error) or type(error).__name__
            problem = (
                f"model.layers.{part.part_kind}: {name} cannot run with {layout}: {why:.300}. "
                f"{_ADVICE[part.part_kind]} Change it, or the layout."
            )
            break
        for name in shared:
            sum_gradient_over(part.get_parameter(name), world.groups.tp)
    if problem := world.first(problem):
        raise RecipeError(problem)


class _Comparison:
    """Works on new copies of the part, with random weights and inputs that all ranks share."""

    def __init__(self, part: LayerPart, world: World, is_packed: bool) -> None:
        self._world, self._groups, place = world, world.groups, part.part_place
        self._generator = torch.Generator(world.device).manual_seed(0)
        kind: Any = type(part)
        with world.constructing():
            self._ours = kind(config=part.part_config, place=place, hidden_size=part.part_size)
        with place.own_randomness():
            self._whole = build_part(
                place.model, part.part_kind, place.layer, part.part_size, None, self._linear
            )
        length = 2 * _TOKENS_PER_SLICE * self._groups.cp.size() * self._groups.tp.size()
        self._length = length = min(length, place.model.seq_length)
        self._documents = [[length]] * _SAMPLES
        if is_packed and length > 1:
            self._documents = [[length - 1, 1], [length // 2, length - length // 2]]

    def run(self) -> list[str]:
        """The names of the parameters whose gradient must be summed. Raises at a difference."""
        dtype, self._tolerance = torch.float32, _TOLERANCES[self._world.device.type]
        try:
            inputs, expected = self._in_one_process(dtype)
        except RuntimeError:  # a GPU's kernel may take only 16 bits
            dtype, self._tolerance = self._ours.part_config.params_dtype, _TOLERANCES["16 bits"]
            inputs, expected = self._in_one_process(dtype)
        upstream = self._normal(*expected.shape).to(dtype)
        if expected.requires_grad:
            expected.backward(upstream)
        self._copy_weights(dtype)
        count = 3 if self._ours.part_kind == "core_attention" else 1
        mine = [self._mine(each.detach()).requires_grad_() for each in inputs[:count]]
        output = self._in_the_layout(mine, inputs[count:])
        if expected.requires_grad:
            output.backward(self._mine(upstream).view_as(output))
        pairs = [(output, expected)]
        pairs += [
            (a.grad, b.grad) for a, b in zip(mine, inputs, strict=False) if b.grad is not None
        ]
        errors = [_error(got, self._mine(wanted)) for got, wanted in pairs]
        if (error := self._worst(errors)) > self._tolerance:
            raise InputError(f"it differs from itself in one process by {error:.1%}")
        return [] if self._ours.part_kind == "norm" else self._with_shared_gradients()

    def _in_one_process(self, dtype: torch.dtype) -> tuple[list[Tensor], Tensor]:
        self._whole.to(self._world.device, dtype)
        for name, parameter in self._whole.named_parameters():
            # Noise, since a parameter that starts at zero would hide those behind it.
            noise = self._normal(*parameter.shape).to(dtype)
            if vars(self._own(name)).get(OWN_VALUES):
                parameter.detach().add_(noise, alpha=0.02 if parameter.dim() > 1 else 0.1)
            else:
                parameter.detach().copy_(noise * parameter.size(-1) ** -0.5)
        inputs = [each.to(dtype) for each in self._inputs()]
        for each in inputs[: 3 if self._ours.part_kind == "core_attention" else 1]:
            each.requires_grad_()
        compute = functools.partial(self._ours.for_one_process, self._whole)
        documents = (
            [[1] * self._length] * _SAMPLES if self._ours.part_kind == "norm" else self._documents
        )
        first, second = (on_each_document(compute, inputs, documents) for _ in range(2))
        if self._worst([_error(first, second)]) <= self._tolerance:
            return inputs, second
        # It draws random numbers in training, as dropout does, so it is compared in evaluation.
        self._whole.eval()
        self._ours.eval()
        return inputs, on_each_document(compute, inputs, documents)

    def _inputs(self) -> list[Tensor]:
        part, rows = self._ours, (self._length, _SAMPLES)
        model = part.part_place.model
        if part.part_kind == "core_attention":
            latent, groups = model.multi_latent_attention, model.query_groups
            query = self._normal(*rows, model.num_attention_heads, part.part_size)
            value = self._normal(*rows, groups, latent.v_head_dim if latent else part.part_size)
            return [query, self._normal(*rows, groups, part.part_size), value]
        hidden = self._normal(*rows, part.part_size)
        if part.part_kind != "attention" or part.part_place.table is None:
            return [hidden]
        positions = torch.arange(self._length, device=hidden.device).expand(_SAMPLES, -1)
        return [hidden, *rotary_table(positions, self._normal(model.head_size // 2), hidden.dtype)]

    def _in_the_layout(self, inputs: list[Tensor], table: list[Tensor]) -> Any:
        part, lengths = self._ours, torch.tensor(self._documents)
        if part.part_kind == "core_attention":
            return part(*inputs, lengths)
        if part.part_kind == "attention":
            rows = [self._my_context(each) for each in table] * 2  # for either of the two tables
            return part(*inputs, lengths, torch.stack(rows) if rows else None)[0]
        return part(*inputs) if part.part_kind == "norm" else part(*inputs)[0]

    def _copy_weights(self, dtype: torch.dtype) -> None:
        self._ours.to(self._world.device, dtype)
        for name, whole in self._whole.named_parameters():
            shard = describe(name, self._own(name), self._world.ranks, None)
            if shard.shape != whole.shape:
                raise InputError(f"the shape of its {name} depends on the layout")
            for offset, view in shard.views(shard.parameter.detach()):
                box = tuple(slice(at, at + n) for at, n in zip(offset, view.shape, strict=True))
                view.copy_(whole.detach()[box])

    def _with_shared_gradients(self) -> list[str]:
        wanted = {n: p.grad for n, p in self._whole.named_parameters() if p.grad is not None}
        # A gradient that is zero in theory is rounding noise, so it is compared with the others.
        floor = 1e-2 * max((float(each.norm()) for each in wanted.values()), default=0)
        names = []
        for name, gradient in wanted.items():
            parameter = self._own(name)
            if self._groups.tp.size() == 1 or getattr(parameter, "tensor_model_parallel", False):
                continue
            mine = torch.zeros_like(gradient) if parameter.grad is None else parameter.grad
            dist.all_reduce(mine := mine.contiguous(), group=self._groups.cp)
            dist.all_reduce(total := mine.clone(), group=self._groups.tp)
            alone, summed = (self._worst([_error(each, gradient, floor)]) for each in (mine, total))
            if min(alone, summed) > self._tolerance:
                raise InputError(f"its {name} gets a wrong gradient")
            if summed <= alone:
                names.append(name)
        return names

    def _mine(self, whole: Tensor) -> Any:
        """This rank's share of an input or an output."""
        tp, mine = self._groups.tp, self._my_context(whole)
        if self._ours.part_kind == "core_attention":
            return mine.chunk(tp.size(), 2)[tp.rank()].contiguous()
        if self._ours.part_config.sequence_parallel:
            return mine.chunk(tp.size())[tp.rank()].contiguous()
        return mine.contiguous()

    def _my_context(self, whole: Tensor) -> Tensor:
        return my_slices(whole.transpose(0, 1), self._groups.cp).transpose(0, 1)

    def _worst(self, errors: list[Tensor]) -> float:
        """The same on the ranks that share the part, so that they all go on or all stop."""
        worst = torch.stack(errors).nan_to_num(torch.inf).max()
        dist.all_reduce(worst, dist.ReduceOp.MAX, group=self._groups.tp_cp)
        return float(worst)

    def _own(self, name: str) -> torch.nn.Parameter:
        parameters: dict[str, torch.nn.Parameter] = dict(self._ours.named_parameters())
        if name not in parameters:
            raise InputError(f"whether it has {name} depends on the layout")
        return parameters[name]

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, device=self._world.device)

    def _linear(self, inputs: int, outputs: int, bias: bool, axis: int, blocks: int) -> Any:
        device = self._world.device
        return torch.nn.utils.skip_init(torch.nn.Linear, inputs, outputs, bias, device=device)


def _error(got: Tensor | None, wanted: Tensor, floor: float = 0.0) -> Tensor:
    wanted = wanted.detach().float().flatten()
    difference = wanted if got is None else got.detach().float().flatten() - wanted
    error: Tensor = difference.norm() / (wanted.norm() + floor + 1e-30)
    return error
