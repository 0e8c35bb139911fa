"""ZeRO-2 (`shard: gradients`) and ZeRO-3 (`shard: parameters`), on Megatron-FSDP.

Both reduce-scatter the gradients of every microbatch. ZeRO-3 also all-gathers each layer's weights
when the layer runs, and frees them afterwards.
"""

from collections.abc import Iterator
from typing import Any

import torch
from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.distributed.fsdp.mcore_fsdp_adapter import FullyShardedDataParallel
from megatron.core.transformer.transformer_layer import TransformerLayer

from megatron_bridge.engine.compat import versions
from megatron_bridge.engine.compat.fsdp_rows import whole_rows_in_shards
from megatron_bridge.engine.distributed.shards import Shard
from megatron_bridge.engine.model.custom_chunk import TransformersChunk
from megatron_bridge.engine.optim import ddp
from megatron_bridge.engine.optim.ddp import DataParallel, OptimizerSlice, ParamSlice
from megatron_bridge.errors import RecipeError


class _Root(torch.nn.Module):
    """FSDP skips the hooks of the module that it wraps. With this parent, the chunk's hooks run."""

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, *arguments: Any) -> Any:
        return self.module(*arguments)


class FullySharded(DataParallel):
    """Between passes, FSDP replaces the parameters with DTensors of this rank's slices."""

    def shard_of(self, parameter: Any) -> Shard:
        return super().shard_of(parameter.orig_param)

    def slots(self, part: Any) -> Iterator[OptimizerSlice]:
        # Plain tensors, since neither fused Adam nor the loss scaler takes uneven DTensors.
        self._masters = ddp.flat_parameters(part.optimizer, lambda each: each._local_tensor)
        for parameter, master in self._masters:
            param_slice = self._slice_of(self.shard_of(parameter))
            yield OptimizerSlice(**vars(param_slice), master=master)

    def frozen(self) -> Iterator[ParamSlice]:
        return (each for each in map(self._slice_of, self._frozen_shards()) if len(each.live))

    def prepare_gradients(self, megatron: Any) -> None:
        for parameter, master in self._masters:
            master.grad = parameter.grad._local_tensor.view(-1)
        megatron.prepare_grads()

    def finish_gathering(self) -> None:
        self._fsdp.synchronize_param_gather()

    def publish(self) -> None:
        if self._parallel.shard == "gradients":  # otherwise each layer gathers for itself
            super().publish()

    def close(self) -> None:
        """Each parameter holds FSDP, through hooks that the collector cannot see."""
        for handle in self._fsdp.grad_acc_hooks.values():
            handle.remove()

    def _wrap(self) -> list[Any]:
        (chunk,), parallel = self._model.chunks, self._parallel
        frees_layers = parallel.shard == "parameters"
        self._refuse_scalars()
        layers = self._model.layers()
        prefixes = tuple(f"{name}." for name in layers)
        in_layers = (name for name in self._model.shapes if name.startswith(prefixes))
        layer = max(1, self._size_on_a_rank(in_layers) // max(1, len(layers)))
        units = [TransformerLayer]
        if isinstance(chunk, TransformersChunk):
            units = list(dict.fromkeys(map(type, layers.values())))
        config = DistributedDataParallelConfig(
            use_megatron_fsdp=True,
            use_distributed_optimizer=True,
            data_parallel_sharding_strategy="optim_grads_params" if frees_layers else "optim_grads",
            overlap_grad_reduce=True,
            overlap_param_gather=parallel.gathers_weights_late,
            # FSDP's defaults keep a billion elements in flight, which is most models whole.
            bucket_size=layer,
            suggested_communication_unit_size=2 * layer,
            **versions.fsdp_gradient_options(parallel.grad_reduce_in_fp32),
        )
        for parameter in self._model.maybe_unused():
            # FSDP then reduces its gradient at the end of the pass, in one order on all ranks.
            vars(parameter)["_is_shared"] = True
        with (
            versions.frozen_parameters_ignore_hooks(chunk),
            versions.mesh_for_experts(chunk, self._model.config),
            whole_rows_in_shards(),
        ):
            replica = FullyShardedDataParallel(
                self._model.config,
                config,
                _Root(chunk),
                fsdp_unit_modules=units if frees_layers else [],
                device=self._world.device,
            )
        self._fsdp = replica.module
        versions.mend_lone_gradient_buffers(self._fsdp)
        return [replica]

    def _refuse_scalars(self) -> None:
        """Megatron-FSDP fails on a parameter without an axis, in most places of a bucket."""
        model = self._model
        is_module = isinstance(model.chunks[0], TransformersChunk)
        for name, shape in model.shapes.items():
            if not shape and (is_module or model.is_inside_a_part(name)):
                raise RecipeError(
                    f"parallel.shard: {self._parallel.shard} cannot shard {name}, which has no "
                    "axis. Give it the shape [1], or set shard to optimizer."
                )

    def _slice_of(self, shard: Shard) -> ParamSlice:
        buffers = self._fsdp.param_and_grad_buffer
        group = buffers.parameter_groups[buffers.param_to_param_group[shard.parameter]]
        weights = group.model_weight_buffer
        item = weights.param_idx[shard.parameter]
        start, _ = weights._get_item_slice_in_shard(item)
        return ParamSlice(shard, start, weights.get_item(item, only_shard=True), shard.is_copy)
