"""The model's parameters in a function given to `ModuleOutput.add_loss`, such as a probe's."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from megatron_bridge.config.sections.moe import EXPERT
from megatron_bridge.config.sections.parallel import ParallelConfig
from megatron_bridge.engine.distributed.shards import Shard
from megatron_bridge.engine.engine import Engine
from megatron_bridge.engine.model.chunk import model_order
from megatron_bridge.engine.model.patching import is_in_split_module
from megatron_bridge.engine.optim.fsdp import FullySharded
from megatron_bridge.errors import InputError


class LossParameters:
    def __init__(self, engine: Engine, parallel: ParallelConfig) -> None:
        self._ranks, self._parallel = engine.world.ranks, parallel
        self._is_fully_sharded = isinstance(engine.optimizer.data_parallel, FullySharded)
        self._shards = {id(shard.parameter): shard for shard in engine.model.shards}

    def guarded(self, module: str) -> AbstractContextManager[Any]:
        """Refuses a weight that is not whole here before it is read: ZeRO-3 may have freed it."""
        if self._parallel.gathers_weights_late or self._ranks.tp_size * self._ranks.ep_size > 1:
            return _CheckedArguments(functools.partial(self._check_is_whole, module))
        return nullcontext()

    def check(self, name: str, module: str, leaf: Tensor) -> None:
        self._check_is_whole(module, leaf)
        if id(leaf) not in self._shards:
            raise InputError(
                f"the loss {name!r} depends on a tensor of shape {tuple(leaf.shape)} that requires "
                "grad, but is neither the function's argument nor a parameter of the model, so "
                "nothing would train it. Add it to the model with event.patch in on_model_built, "
                "or detach it."
            )

    def accumulate(self, parameter: Any, gradient: Tensor) -> None:
        """Not through autograd, since DDP would count the parameter as ready once too often."""
        # All these ranks have the whole gradient, and the reduction adds theirs up.
        is_summed_over_tp = getattr(parameter, "sequence_parallel", False)
        gradient = gradient / (self._ranks.cp_size * self._ranks.tp_size**is_summed_over_tp)
        if not self._is_fully_sharded:
            parameter.main_grad.add_(gradient)
        elif parameter.grad is None:  # FSDP collects it in the backward pass that follows
            parameter.grad = gradient.contiguous()
        else:
            parameter.grad.add_(gradient)

    def _check_is_whole(self, module: str, value: object) -> None:
        if (shard := self._shards.get(id(value))) and (problem := self._problem(module, shard)):
            raise InputError(f"the function of add_loss uses {shard.name}, but {problem}")

    def _problem(self, module: str, shard: Shard) -> str | None:
        if self._parallel.shard == "parameters":
            is_in_a_layer = module.startswith("decoder.layers.")
            if not (is_in_a_layer and model_order(module)[:2] == model_order(shard.name)[:2]):
                return (
                    "with parallel.shard=parameters a rank has only the weights of the layer that "
                    "is running. Put it inside the watched layer, or choose another parallel.shard."
                )
        elif self._parallel.gathers_weights_late:
            return "it may not have been gathered yet. Set parallel.overlap_param_gather=false."
        is_split = vars(shard.parameter).get("tensor_model_parallel")
        if self._ranks.tp_size > 1 and (is_split or is_in_split_module(shard.name)):
            return "tensor parallelism splits its layer. Set parallel.tp=1."
        if self._ranks.ep_size > 1 and EXPERT.search(shard.name):
            return "only some ranks have that expert. Set parallel.ep=1."
        return None


def leaves_of(tensor: Tensor) -> Iterator[Tensor]:
    """The tensors in which a backward pass from this one would accumulate gradients."""
    waiting, seen = [tensor.grad_fn], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += (each for each, _ in node.next_functions)
            if hasattr(node, "variable"):
                yield node.variable


class _CheckedArguments(TorchFunctionMode):
    def __init__(self, check: Callable[[object], None]) -> None:
        self._check = check

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for each in tree_leaves((args, kwargs)):
            self._check(each)
        return func(*args, **(kwargs or {}))
