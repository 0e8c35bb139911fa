"""The transformer layer: residual connections, and selective activation checkpointing."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.extensions import transformer_engine
from megatron.core.transformer.spec_utils import build_module
from megatron.core.transformer.transformer_layer import TransformerLayer
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from megatron_bridge.engine.kernels import recompute
from megatron_bridge.engine.model.layers import norms

Branch = Callable[[Tensor], Tensor]

# The arguments that Megatron's layer passes to attention, which a patched module may expect.
_FOR_ATTENTION = (
    "attention_mask", "inference_context", "attention_bias", "packed_seq_params", "rotary_pos_emb",
    "rotary_pos_cos", "rotary_pos_sin", "rotary_pos_cos_sin", "sequence_len_offset",
)  # fmt: skip


class Layer(TransformerLayer):  # type: ignore[misc]
    """Unlike Megatron's, `forward` ignores the layer number, so layers share a compiled graph."""

    def __init__(self, *args: Any, post_norms: Sequence[Any] = (), **kwargs: Any) -> None:
        """`post_norms` has the specs of the norms after attention and after the MLP, if any."""
        super().__init__(*args, **kwargs)
        size, eps = self.config.hidden_size, self.config.layernorm_epsilon
        self._has_post_norms = bool(post_norms)
        if post_norms:
            self.post_attention_layernorm, self.post_mlp_layernorm = (
                build_module(each, config=self.config, hidden_size=size, eps=eps)
                for each in post_norms
            )
            # DDP expects the parameters in the order of their use.
            for name in "pre_mlp_layernorm", "mlp", "post_mlp_layernorm":
                self._modules[name] = self._modules.pop(name)
        is_selective = self.config.recompute_granularity == "selective"
        self._recomputed = tuple(self.config.recompute_modules) if is_selective else ()

    def forward(self, hidden_states: Tensor, **given: Any) -> tuple[Tensor, None]:
        options = {name: given.get(name) for name in _FOR_ATTENTION}

        def attention(normed: Tensor) -> Any:
            output = _with_bias(*self.self_attention(normed, **options))
            return self.post_attention_layernorm(output) if self._has_post_norms else output

        def mlp(normed: Tensor) -> Any:
            output = self._mlp(normed)
            return self.post_mlp_layernorm(output) if self._has_post_norms else output

        residual, attended = self._block(self.input_layernorm, attention, hidden_states, None)
        residual, mixed = self._block(self.pre_mlp_layernorm, mlp, residual, attended)
        return residual + mixed, None

    def _block(
        self, norm: torch.nn.Module, branch: Branch, residual: Tensor, pending: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Add `pending` to the residual stream. Return the sum, and the branch's output for it."""
        is_traced = torch.compiler.is_compiling()
        recomputes = "layernorm" in self._recomputed
        fuses = self.config.kernels.norm == "compiled" and not is_traced and not recomputes
        if fuses and norms.can_fuse(norm):
            residual, normed = norms.add_and_norm(norm, residual, pending)
            output = branch(normed)
        else:
            residual = residual if pending is None else residual + pending
            if recomputes and torch.is_grad_enabled():
                output = _recomputing(norm, branch, residual)
            else:
                output = branch(norm(residual))
        return residual, F.dropout(output, self.hidden_dropout, self.training)

    def _mlp(self, normed: Tensor) -> Any:
        def mlp(normed: Tensor) -> Tensor:
            # A checkpoint that returned the bias would become that parameter's `grad_fn`.
            return _with_bias(*self.mlp(normed, padding_mask=None))

        if "mlp" not in self._recomputed or not self.training:
            return mlp(normed)
        if self.config.fp8 or self.config.fp4:  # this checkpoint restores the forward pass's scales
            tracker = tensor_parallel.get_cuda_rng_tracker
            return transformer_engine.te_checkpoint(mlp, False, tracker, self.tp_group, normed)
        return tensor_parallel.checkpoint(mlp, False, normed)


def _with_bias(output: Tensor, bias: Tensor | None) -> Tensor:
    return output if bias is None else output + bias


def _recomputing(norm: torch.nn.Module, branch: Branch, residual: Tensor) -> Tensor:
    """`branch(norm(residual))`, with the norm's output recomputed in the backward pass."""
    if torch.compiler.is_compiling():  # when compiled, a checkpoint recomputes its output too
        return branch(checkpoint(norm, residual, use_reentrant=False))
    normed = norm(residual)
    with recompute.instead_of_saving(normed, norm, residual):
        return branch(normed)
