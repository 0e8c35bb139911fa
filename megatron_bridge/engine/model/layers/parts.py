"""Runs the classes of `model.layers`, which are written for one process, in any layout.

A part gets its samples first, as in transformers. Attention and its core get whole documents, so
under context parallelism each rank computes the whole sequence, and keeps its own slices.
"""

import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from megatron.core import tensor_parallel
from megatron.core.tensor_parallel.random import get_data_parallel_rng_tracker_name
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from megatron_bridge.config.sections.model import ModelConfig
from megatron_bridge.core.layer_context import build_part
from megatron_bridge.core.split_linear import WHOLE_GRADIENT
from megatron_bridge.engine.distributed.context_parallel import all_gather_slices, my_slices
from megatron_bridge.engine.kernels import eager
from megatron_bridge.engine.model.deferred_init import OWN_VALUES, keeping_storage
from megatron_bridge.engine.model.layers.attention import own_table
from megatron_bridge.engine.model.layers.linear import ColumnParallelLinear, RowParallelLinear
from megatron_bridge.errors import InputError
from megatron_bridge.seeds import derive_seed, generators_restored, seed_generators

FEEDS_THE_RESIDUAL = "feeds_the_residual"
"""Marks the weight of a `row_linear`, which starts smaller."""


@dataclass(frozen=True)
class PartPlace:
    """Where in which model a part is. Not a dict, so that a layer spec passes it on untouched."""

    model: ModelConfig
    seed: int
    groups: Any
    layer: int | None
    name: str
    table: int | None = None
    """Which of the model's RoPE tables its layer uses."""

    @contextmanager
    def own_randomness(self) -> Iterator[None]:
        """For the part's constructor: the same numbers on every rank, in every layout."""
        with generators_restored():
            seed_generators(derive_seed(self.seed, "layers", str(self.layer), self.name))
            yield


class _OutputOnly:
    def forward(self, inputs: Tensor) -> Any:
        return super().forward(inputs)[0]  # type: ignore[misc]


class PartColumnLinear(_OutputOnly, ColumnParallelLinear):
    pass


class PartRowLinear(_OutputOnly, RowParallelLinear):
    pass


class LayerPart(torch.nn.Module):
    """Shares the children of the user's module, and is not its parent: no name gains a prefix.

    Its own attributes start with `part_`, since they would hide children of the same name.
    """

    part_kind: ClassVar[str]
    part_module: torch.nn.Module

    def __init__(self, config: TransformerConfig, place: PartPlace, size: int) -> None:
        super().__init__()
        self.part_config, self.part_place, self.part_size = config, place, size
        tp = place.groups.tp
        share = place.model.num_attention_heads // tp.size()
        self.part_heads = range(tp.rank() * share, (tp.rank() + 1) * share)
        with place.own_randomness(), keeping_storage():
            own = build_part(
                place.model, self.part_kind, place.layer, size, self.part_heads, self._linear
            )
        shared = ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set")
        vars(self).update({name: vars(own)[name] for name in shared}, part_module=own)
        linears = [each for each in own.modules() if isinstance(each, _OutputOnly)]
        self.part_is_split = bool(linears)
        drawn = {id(parameter) for each in linears for parameter in each.parameters()}
        for parameter in own.parameters():
            vars(parameter)[OWN_VALUES] = id(parameter) not in drawn
            # `models.part_checks` adds the reductions that tensor parallelism needs.
            vars(parameter)[WHOLE_GRADIENT] = self.part_kind != "norm"

    def train(self, mode: bool = True) -> Self:
        self.training = self.part_module.train(mode).training
        return self

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Non-persistent buffers, such as frequencies, are constants that keep their dtype."""
        constants = [
            (module, name, buffer)
            for module in self.modules()
            for name, buffer in module.named_buffers(recurse=False)
            if name in module._non_persistent_buffers_set
        ]
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        for module, name, buffer in constants:
            setattr(module, name, buffer.to(module.get_buffer(name).device))
        return self

    def for_one_process(self, own: Any, *inputs: Tensor) -> Tensor:
        """Call a user's module on inputs that are `[tokens, samples, ...]`, like the result."""
        raise NotImplementedError

    def _call(self, *inputs: Tensor) -> Tensor:
        return self.for_one_process(self.part_module, *inputs)

    def _checked(self, output: object, shape: Sequence[int]) -> Tensor:
        if not (isinstance(output, Tensor) and output.shape == tuple(shape)):
            got = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
            raise InputError(
                f"model.layers.{self.part_kind}: forward must return a tensor of the shape "
                f"{tuple(shape)}, not {got}."
            )
        return output

    def _linear(self, inputs: int, outputs: int, bias: bool, axis: int, blocks: int) -> Any:
        if self.part_kind in ("norm", "core_attention"):
            raise InputError("only an mlp or an attention has split layers. Use torch.nn.Linear.")
        tp, split = self.part_place.groups.tp, (outputs, inputs)[axis]
        if split % (blocks * tp.size()):
            raise InputError(
                f"{split} features do not divide into {blocks} block(s) on parallel.tp "
                f"({tp.size()}) ranks. Change that size, or parallel.tp."
            )
        config = copy.copy(self.part_config)
        config.sequence_parallel = False  # the part as a whole gathers the sequence
        options = {"config": config, "init_method": config.init_method, "bias": bias}
        options |= {"skip_bias_add": False, "tp_group": tp}
        if axis == 0:
            return PartColumnLinear(inputs, outputs, stride=blocks, **options)
        linear: Any = PartRowLinear(inputs, outputs, input_is_parallel=True, **options)
        setattr(linear.weight, FEEDS_THE_RESIDUAL, True)
        return linear

    def _on_gathered_sequence(self, compute: Callable[[Tensor], Tensor], hidden: Tensor) -> Any:
        if not self.part_config.sequence_parallel:
            return compute(hidden)
        group = self.part_place.groups.tp
        whole = tensor_parallel.gather_from_sequence_parallel_region(hidden, False, group=group)
        # The layer runs on each rank's own RNG stream, but here all must draw one dropout mask.
        with tensor_parallel.get_cuda_rng_tracker().fork(get_data_parallel_rng_tracker_name()):
            output = compute(whole)
        return tensor_parallel.scatter_to_sequence_parallel_region(output, group=group)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _by_documents(self, inputs: Sequence[Tensor], lengths: Tensor | None) -> Tensor:
        group = self.part_place.groups.cp
        inputs = [all_gather_slices(each, group, axis=0) for each in inputs]
        documents = [] if lengths is None else [row[row > 0].tolist() for row in lengths.numpy()]
        whole = on_each_document(self._call, inputs, documents)
        return my_slices(whole.transpose(0, 1), group).transpose(0, 1).contiguous()


def on_each_document(
    compute: Callable[..., Tensor], inputs: Sequence[Tensor], documents: list[list[int]]
) -> Tensor:
    """`inputs` are `[tokens, samples, ...]`, and `documents` has each sample's lengths."""
    if all(len(row) == 1 for row in documents):
        return compute(*inputs)
    rows = zip(*(each.split(1, dim=1) for each in inputs), strict=True)
    outputs = []
    for row, lengths in zip(rows, documents, strict=True):
        pieces = zip(*(each.split(lengths) for each in row), strict=True)
        outputs.append(torch.cat([compute(*piece) for piece in pieces]))
    return torch.cat(outputs, dim=1)


class NormPart(LayerPart):
    part_kind = "norm"

    def __init__(
        self, config: TransformerConfig, place: PartPlace, hidden_size: int, **_: Any
    ) -> None:
        super().__init__(config, place, hidden_size)

    def forward(self, values: Tensor) -> Tensor:
        return self._call(values)

    def for_one_process(self, own: Any, *inputs: Tensor) -> Tensor:
        return self._checked(own(inputs[0]), inputs[0].shape)


class MLPPart(LayerPart):
    part_kind = "mlp"

    def __init__(self, config: TransformerConfig, place: PartPlace, **_: Any) -> None:
        super().__init__(config, place, config.hidden_size)

    def forward(self, hidden: Tensor, **_: Any) -> tuple[Tensor, None]:
        if self.part_is_split:
            return self._on_gathered_sequence(self._call, hidden), None
        return self._call(hidden), None

    def for_one_process(self, own: Any, *inputs: Tensor) -> Tensor:
        hidden = inputs[0].transpose(0, 1).contiguous()
        return self._checked(own(hidden), hidden.shape).transpose(0, 1).contiguous()


class CorePart(LayerPart):
    part_kind = "core_attention"

    def __init__(self, config: TransformerConfig, place: PartPlace, **_: Any) -> None:
        super().__init__(config, place, place.model.head_size)
        self.gathering_calls = [0]

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, document_lengths: Tensor | None, **_: Any
    ) -> Tensor:
        context: Tensor = self._by_documents((query, key, value), document_lengths)
        return context.flatten(2)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _by_documents(self, inputs: Sequence[Tensor], lengths: Tensor | None) -> Any:
        self.gathering_calls[0] += 1
        return super()._by_documents(inputs, lengths)

    def for_one_process(self, own: Any, *inputs: Tensor) -> Tensor:
        query, key, value = (each.permute(1, 2, 0, 3) for each in inputs)
        if (copies := query.size(1) // key.size(1)) > 1:
            key, value = (each.repeat_interleave(copies, dim=1) for each in (key, value))
        return self._checked(own(query, key, value), value.shape).permute(2, 0, 1, 3)


class AttentionPart(LayerPart):
    part_kind = "attention"

    def __init__(self, config: TransformerConfig, place: PartPlace, **_: Any) -> None:
        super().__init__(config, place, config.hidden_size)

    def forward(
        self, hidden: Tensor, attention_mask: Any, rotary_pos_emb: Tensor | None = None, **_: Any
    ) -> tuple[Tensor, None]:
        table = own_table(rotary_pos_emb, self.part_place.table)
        tables = () if table is None else table.unbind()

        def attend(whole: Tensor) -> Any:
            return self._by_documents((whole, *tables), attention_mask)

        return self._on_gathered_sequence(attend, hidden), None

    def for_one_process(self, own: Any, *inputs: Tensor) -> Tensor:
        hidden, table = inputs[0].transpose(0, 1).contiguous(), inputs[1:]
        rotate = functools.partial(_rotate, torch.stack(table) if table else None)
        return self._checked(own(hidden, rotate), hidden.shape).transpose(0, 1)


def _rotate(table: Tensor | None, heads: Tensor) -> Tensor:
    """RoPE on `[samples, heads, tokens, head size]`."""
    if table is None:
        return heads
    return eager.rotate(heads.permute(2, 0, 1, 3), table).permute(1, 2, 0, 3)


PARTS = {each.part_kind: each for each in (NormPart, MLPPart, CorePart, AttentionPart)}
