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

LORA_FORMULA = "weight + lora_scale * (lora_b @ lora_a)"
LORA_TENSORS = {"weight", "lora_a", "lora_b", "lora_scale"}

WHOLE_GRADIENT = "has_whole_gradient"
"""Marks a replicated parameter of a tensor-parallel layer whose gradient needs no reduction."""

_MERGES = "declared_merges"
_SUMMED_OVER = "gradient_is_summed_over"
_OPERATORS: dict[type, Callable[[Tensor, Tensor], Tensor]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.MatMult: operator.matmul,
}
_METHODS = ("unsqueeze", "norm", "exp", "sigmoid", "tanh")


class SplitLinear:
    """Helps to write an adapter for a tensor-parallel linear layer, or for a `torch.nn.Linear`.

    A column-parallel layer (`linear_qkv`, `linear_fc1`) shards its output features, and a
    row-parallel layer (`linear_proj`, `linear_fc2`) its input features. A method communicates only
    if its dimension is sharded, so the same adapter code works in all three cases.
    """

    def __init__(self, module: torch.nn.Module) -> None:
        is_megatrons = self._is_megatrons = not isinstance(module, torch.nn.Linear)
        if not is_linear(module):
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
        """Of the unsharded layer, like `in_features`."""
        self.in_features: int = weight.shape[1] * (self._ranks if self._splits_inputs else 1)

    def parameter(
        self, whole: Tensor, *, out_axis: int | None = None, in_axis: int | None = None
    ) -> torch.nn.Parameter:
        """This rank's shard of the tensor `whole`, as a parameter that checkpoints can reshard.

        `out_axis` is its axis of output features, and `in_axis` its axis of input features.
        """
        for axis, size in (out_axis, self.out_features), (in_axis, self.in_features):
            if axis is not None and whole.shape[axis] != size:
                raise InputError(
                    f"axis {axis} of a tensor shaped {tuple(whole.shape)} must have the whole "
                    f"layer's {size} features. Size it by out_features and in_features."
                )
        axis = None
        if self._splits_outputs:
            axis = out_axis
        elif self._splits_inputs:
            axis = in_axis
        # A plain linear layer is replicated, and its adapter's gradient is as whole as its own.
        of_weight = vars(self.module.weight)
        marks: dict[str, Any] = {
            WHOLE_GRADIENT: self._is_megatrons or of_weight.get(WHOLE_GRADIENT)
        }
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
        if _SUMMED_OVER in of_weight:
            sum_gradient_over(parameter, of_weight[_SUMMED_OVER])
        return parameter

    def adapt(self, change: Callable[[Tensor, Tensor], Tensor]) -> None:
        """Make the layer return `change(input, output)`. The output includes any bias.

        Both tensors cover the whole sequence, even with sequence parallelism.
        """

        def on_whole_sequence(inputs: Tensor, output: Tensor) -> Tensor:
            if not self._splits_sequence:
                return change(inputs, output)
            if self._splits_outputs:
                return change(_gather_sequence(inputs, self._group), output)
            changed = change(inputs, _gather_sequence(output, self._group))
            return _split_sequence(changed, self._group)

        def after_forward(module: torch.nn.Module, inputs: tuple[Any, ...], output: Any) -> Any:
            if isinstance(output, Tensor):
                return on_whole_sequence(inputs[0], output)
            if not self._is_megatrons:
                raise InputError(
                    f"a {type(module).__name__} returns more than its product, so it cannot take "
                    "an adapter. Choose other targets."
                )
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
        vars(self.module)[_MERGES] = (*earlier, merge) if merge else earlier

    def sum_over_inputs(self, partial: Tensor) -> Tensor:
        """Complete a partial sum over the input features: an all-reduce in a row-parallel layer."""
        return _sum(partial, self._group) if self._splits_inputs else partial

    def share_with_outputs(self, whole: Tensor) -> Tensor:
        """Wrap a replicated value before combining it with output features.

        In a column-parallel layer, this all-reduces the value's gradient.
        """
        return _share(whole, self._group) if self._splits_outputs else whole

    def share_with_inputs(self, whole: Tensor) -> Tensor:
        """Wrap a replicated value before combining it with input features.

        In a row-parallel layer, this all-reduces the value's gradient.
        """
        return _share(whole, self._group) if self._splits_inputs else whole

    def dropout(self, inputs: Tensor, probability: float) -> Tensor:
        """Dropout on the layer's input, in training only."""
        if not (probability and self.module.training):
            return inputs
        if self._splits_sequence and self._splits_outputs:
            # With sequence parallelism each rank has its own RNG, but all need the same mask.
            mask = F.dropout(torch.ones_like(inputs), probability).contiguous()
            dist.broadcast(mask, group=self._group, group_src=0)
            return inputs * mask
        if not self._splits_inputs:
            return F.dropout(inputs, probability)
        # The ranks share one RNG state, so masks drawn for their own shards would be identical.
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


def is_linear(module: torch.nn.Module) -> bool:
    is_megatrons = all(hasattr(module, each) for each in ("weight", "input_size", "tp_group"))
    return is_megatrons or isinstance(module, torch.nn.Linear)


def sum_gradient_over(parameter: Tensor, group: Any) -> None:
    """All-reduce each microbatch's gradient of a replicated parameter, before it is accumulated."""
    if parameter.requires_grad:
        vars(parameter)[_SUMMED_OVER] = group
        parameter.register_hook(lambda gradient: _all_reduced(gradient, group))


def declared_merges(modules: Iterable[tuple[str, torch.nn.Module]]) -> Merges:
    """A layer that declares nothing, and has tensors of LoRA's names, merges as LoRA does."""
    merges: Merges = {}
    for name, module in modules:
        if _MERGES in vars(module):
            merges[name] = vars(module)[_MERGES]
        elif is_lora(name, _stored_names(module)):
            merges[name] = ({"weight": LORA_FORMULA},)
    return {name: each for name, each in merges.items() if each}


def is_lora(layer: str, tensors: Iterable[str]) -> bool:
    """Whether this is a block's linear layer, and LoRA's tensors are among those that it stores."""
    is_linear = layer.endswith(("linear_qkv", "linear_proj", "linear_fc1", "linear_fc2"))
    return is_linear and LORA_TENSORS.issubset(tensors)


def _stored_names(module: torch.nn.Module) -> set[str]:
    return {*module._parameters, *module._buffers} - module._non_persistent_buffers_set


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


def _unchanged(tensor: Tensor, group: Any) -> Tensor:
    return tensor.view_as(tensor)


def _all_gathered(tensor: Tensor, group: Any) -> Tensor:
    parts = tensor.new_empty(group.size(), *tensor.shape)
    dist.all_gather(list(parts), tensor.contiguous(), group=group)
    return parts.flatten(0, 1).detach()


def _own_shard(tensor: Tensor, group: Any) -> Tensor:
    shard: Tensor = tensor.chunk(group.size())[group.rank()]
    return shard.clone()


class _Collective(torch.autograd.Function):
    """Applies `on_value` in the forward pass, and `on_gradient` in the backward pass."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Any, on_value: Any, on_gradient: Any) -> Any:
        ctx.group, ctx.on_gradient = group, on_gradient
        return on_value(tensor, group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.on_gradient(gradient, ctx.group), None, None, None


def _collective(on_value: Any, on_gradient: Any) -> Callable[[Tensor, Any], Tensor]:
    apply: Callable[..., Tensor] = _Collective.apply
    return lambda tensor, group: apply(tensor, group, on_value, on_gradient)


_sum = _collective(_all_reduced, _unchanged)
_share = _collective(_unchanged, _all_reduced)
_gather_sequence = _collective(_all_gathered, _own_shard)
_split_sequence = _collective(_own_shard, _all_gathered)
