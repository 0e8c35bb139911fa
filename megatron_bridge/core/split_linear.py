"""The API for adapters: tensor-parallel linear layers, and the formulas that merge an adapter."""

import ast
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from megatron_bridge.errors import InputError, suggest

Merge = dict[str, str]
"""One `declare_merge` call: the formulas for `weight` and `bias`, where they change."""
Merges = dict[str, tuple[Merge, ...]]
"""By the name of the layer, in the order of their declaration."""

WHOLE_GRADIENT = "has_whole_gradient"
"""Marks an unsplit parameter inside a split layer whose maker sees to its gradient."""

_MERGES = "declared_merges"
_OPERATORS: dict[type, Callable[[Tensor, Tensor], Tensor]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.MatMult: operator.matmul,
}
_METHODS = ("unsqueeze", "norm", "exp", "sigmoid", "tanh")


class SplitLinear:
    """A view of one of Megatron's linear layers, or of a `torch.nn.Linear`.

    Tensor parallelism gives a rank some of the layer's output features (`linear_qkv`,
    `linear_fc1`) or some of its input features (`linear_proj`, `linear_fc2`). Each method does
    nothing where its side is whole, so an adapter is written once for all three cases.
    """

    def __init__(self, module: torch.nn.Module) -> None:
        is_megatrons = all(hasattr(module, each) for each in ("weight", "input_size", "tp_group"))
        if not (is_megatrons or isinstance(module, torch.nn.Linear)):
            raise InputError(
                f"expected a linear layer, not a {type(module).__name__}. "
                "Narrow the pattern, as in '*.linear_qkv'."
            )
        self.module: Any = module
        weight: Any = module.weight
        self._group: Any = getattr(module, "_tp_group", getattr(module, "tp_group", None))
        self._ranks = dist.get_world_size(self._group) if is_megatrons else 1
        self._splits_outputs = self._ranks > 1 and weight.partition_dim == 0
        self._splits_inputs = self._ranks > 1 and weight.partition_dim == 1
        if self._ranks > 1 and getattr(module, "is_expert", False):
            raise InputError(
                "an expert's layers cannot be adapted under tensor parallelism. Choose other "
                "targets, or spread the experts with parallel.ep and set parallel.tp=1."
            )
        self._splits_sequence = self._ranks > 1 and module.sequence_parallel
        self.out_features: int = weight.shape[0] * (self._ranks if self._splits_outputs else 1)
        """Of the whole layer, like `in_features`."""
        self.in_features: int = weight.shape[1] * (self._ranks if self._splits_inputs else 1)

    def parameter(
        self, whole: Tensor, *, out_axis: int | None = None, in_axis: int | None = None
    ) -> torch.nn.Parameter:
        """This rank's part of `whole`, as a parameter that is saved whole and resharded.

        `out_axis` runs along the layer's output features, and `in_axis` along its input features.
        """
        for axis, size in (out_axis, self.out_features), (in_axis, self.in_features):
            if axis is not None and whole.shape[axis] != size:
                raise InputError(
                    f"axis {axis} of a tensor shaped {tuple(whole.shape)} must have the whole "
                    f"layer's {size} features. Size it by out_features and in_features."
                )
        axis = out_axis if self._splits_outputs else in_axis if self._splits_inputs else None
        marks: dict[str, Any] = {WHOLE_GRADIENT: True}
        if axis is not None:
            axis %= whole.dim()
            stride = self.module.weight.partition_stride
            parts = whole.chunk(stride * self._ranks, axis)
            whole = torch.cat(parts[self._group.rank() :: self._ranks], axis)
            marks = {
                "tensor_model_parallel": True,
                "partition_dim": axis,
                "partition_stride": stride,
            }
        values = whole.detach().to(self.module.weight, copy=True).contiguous()
        parameter = torch.nn.Parameter(values)
        vars(parameter).update(marks)
        return parameter

    def adapt(self, change: Callable[[Tensor, Tensor], Tensor]) -> None:
        """Have the layer return `change(input, output)`. The output includes any bias.

        Both have the whole sequence, also where sequence parallelism leaves a rank only a part.
        """

        def on_whole_sequence(inputs: Tensor, output: Tensor) -> Tensor:
            if not self._splits_sequence:
                return change(inputs, output)
            if self._splits_outputs:
                return change(_resize(inputs, self._group, True), output)
            return _resize(change(inputs, _resize(output, self._group, True)), self._group, False)

        def after_forward(module: torch.nn.Module, inputs: tuple[Any, ...], output: Any) -> Any:
            if isinstance(output, Tensor):
                return on_whole_sequence(inputs[0], output)
            product, bias = output  # Megatron may leave it to the caller to add the bias
            return on_whole_sequence(inputs[0], product if bias is None else product + bias), None

        self.module.register_forward_hook(after_forward)

    def declare_merge(self, *, weight: str = "weight", bias: str = "bias") -> None:
        """Declare how the adapter merges into the layer, so that it can be exported.

        Each argument is a formula for the merged tensor, written as in torch over the layer's
        unsharded parameters and buffers: `weight="weight + scale * (up @ down)"`.
        """
        merge = {key: text for key, text in {"weight": weight, "bias": bias}.items() if text != key}
        tensors = self._whole_meta_tensors()
        apply_merges([merge], tensors)  # a faulty formula is reported before training
        earlier = vars(self.module).get(_MERGES, ())
        if twice := adapter_tensors(earlier) & adapter_tensors([merge]):
            raise InputError(f"{min(twice)} is merged already. Declare each adapter's merge once.")
        vars(self.module)[_MERGES] = (*earlier, merge)

    def sum_over_inputs(self, partial: Tensor) -> Tensor:
        """Complete a sum over the input features, of which this rank may have only some."""
        return _sum(partial, self._group) if self._splits_inputs else partial

    def share_with_outputs(self, whole: Tensor) -> Tensor:
        """Pass a value that all ranks have through this, before it meets output features."""
        return _share(whole, self._group) if self._splits_outputs else whole

    def share_with_inputs(self, whole: Tensor) -> Tensor:
        """Pass a value that all ranks have through this, before it meets input features."""
        return _share(whole, self._group) if self._splits_inputs else whole

    def dropout(self, inputs: Tensor, probability: float) -> Tensor:
        """Dropout on the layer's input, in training only."""
        if not (probability and self.module.training):
            return inputs
        if self._splits_sequence and self._splits_outputs:
            # Each rank has a random stream of its own then, and all need one mask.
            mask = F.dropout(torch.ones_like(inputs), probability).contiguous()
            dist.broadcast(mask, group=self._group, group_src=0)
            return inputs * mask
        if not self._splits_inputs:
            return F.dropout(inputs, probability)
        # The ranks share one random stream, so masks of their own slices would all be alike.
        mask = F.dropout(inputs.new_ones(*inputs.shape[:-1], self.in_features), probability)
        mine: Tensor = mask.chunk(self._ranks, -1)[self._group.rank()]
        return inputs * mine.contiguous()  # a view would keep the whole mask alive

    def _whole_meta_tensors(self) -> dict[str, Tensor]:
        """The layer's tensors as a checkpoint stores them, without their values."""
        tensors = {}
        for key, buffer in self.module.named_buffers(recurse=False):
            if key not in self.module._non_persistent_buffers_set:
                tensors[key] = torch.empty(buffer.shape, device="meta")
        for key, parameter in self.module.named_parameters(recurse=False):
            shape = list(parameter.shape)
            if getattr(parameter, "tensor_model_parallel", False):
                shape[parameter.partition_dim] *= self._ranks
            tensors[key] = torch.empty(shape, device="meta")
        return tensors


def declared_merges(modules: Iterable[tuple[str, torch.nn.Module]]) -> Merges:
    return {name: vars(module)[_MERGES] for name, module in modules if _MERGES in vars(module)}


def adapter_tensors(merges: Iterable[Merge]) -> set[str]:
    """The names that the formulas read, apart from the layer's own weight and bias."""
    trees = [ast.parse(formula.strip()) for merge in merges for formula in merge.values()]
    names = {node.id for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Name)}
    return names - {"weight", "bias"}


def apply_merges(merges: Iterable[Merge], layer: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A layer's tensors after the merges, in order. A missing bias counts as zero."""
    tensors = {"bias": layer["weight"].new_zeros(len(layer["weight"])), **layer}
    for merge in merges:
        before = dict(tensors)
        for key, formula in merge.items():
            try:
                tensors[key] = _evaluate(ast.parse(formula.strip(), mode="eval").body, before)
                if tensors[key].shape != before[key].shape:
                    shapes = tuple(tensors[key].shape), tuple(before[key].shape)
                    raise ValueError("its result has the shape {}, not {}".format(*shapes))
            except Exception as error:  # ast and torch raise many kinds
                raise InputError(f"cannot merge by {key}={formula!r}: {error}") from None
    return tensors


def _evaluate(node: ast.expr, tensors: Mapping[str, Tensor]) -> Tensor:
    """Formulas come from checkpoints too, so anything but this arithmetic is refused."""
    match node:
        case ast.Name(name) if name in tensors:
            return tensors[name]
        case ast.Name(name):
            raise ValueError(f"the layer has no tensor {name}. {suggest(name, tensors)}")
        case ast.Constant(int() | float() as number):
            return torch.tensor(float(number))
        case ast.UnaryOp(ast.USub(), operand):
            return -_evaluate(operand, tensors)
        case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
            return _OPERATORS[type(sign)](_evaluate(left, tensors), _evaluate(right, tensors))
        case ast.Attribute(matrix, "T"):
            return _evaluate(matrix, tensors).T
        case ast.Call(ast.Attribute(tensor, method), arguments, keywords) if method in _METHODS:
            options = {str(each.arg): ast.literal_eval(each.value) for each in keywords}
            call: Callable[..., Tensor] = getattr(_evaluate(tensor, tensors), method)
            return call(*map(ast.literal_eval, arguments), **options)
    raise ValueError(
        f"{ast.unparse(node)} is not allowed. Use the layer's tensors, numbers, + - * / @, .T "
        f"and the methods {', '.join(_METHODS)}."
    )


def _all_reduced(tensor: Tensor, group: Any) -> Tensor:
    total = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, partial: Tensor, group: Any) -> Tensor:
        return _all_reduced(partial, group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


class _Share(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: Tensor, group: Any) -> Tensor:
        ctx.group = group
        return whole.view_as(whole)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _all_reduced(gradient, ctx.group), None


def _joined_or_split(tensor: Tensor, group: Any, joins: bool) -> Tensor:
    if not joins:
        mine: Tensor = tensor.chunk(group.size())[group.rank()]
        return mine.clone()
    parts = tensor.new_empty(group.size(), *tensor.shape)
    dist.all_gather(list(parts), tensor.contiguous(), group=group)
    return parts.flatten(0, 1).detach()


class _Resize(torch.autograd.Function):
    """Between a rank's part of the sequence and the whole, which all ranks treat alike."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Any, joins: bool) -> Tensor:
        ctx.group, ctx.joins = group, joins
        return _joined_or_split(tensor, group, joins)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _joined_or_split(gradient, ctx.group, not ctx.joins), None, None


_resize: Callable[[Tensor, Any, bool], Tensor] = _Resize.apply
_sum: Callable[[Tensor, Any], Tensor] = _Sum.apply
_share: Callable[[Tensor, Any], Tensor] = _Share.apply
