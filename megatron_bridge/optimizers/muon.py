"""Muon: momentum that is orthogonalised by a Newton-Schulz iteration (Jordan et al., 2024)."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

_DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}
_LR_FACTORS: dict[str, Callable[[int, int], float]] = {
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
    "original": lambda rows, columns: math.sqrt(max(1, rows / columns)),
}
_SMALLEST_NORM = 1e-7


class Muon(torch.optim.Optimizer):
    """`torch.optim.Muon`, but matrices of one shape are orthogonalised in a batch.

    `adjust_lr_fn="match_rms_adamw"` gives the update the size of AdamW's (Liu et al., 2025), so
    that one learning rate and weight decay suit both. `ns_dtype` is the iteration's precision.
    """

    hidden_matrices_only = True
    """Makes the trainer leave embeddings, the output layer, norms and biases to AdamW."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: Sequence[float] = (3.4445, -4.775, 2.0315),
        ns_steps: int = 5,
        ns_dtype: Literal["bf16", "fp32"] = "bf16",
        adjust_lr_fn: Literal["match_rms_adamw", "original"] = "match_rms_adamw",
    ) -> None:
        requirements = {
            "momentum must be at least 0 and below 1": 0 <= momentum < 1,
            "nesterov must be true or false": isinstance(nesterov, bool),
            "ns_coefficients must be three numbers": len(ns_coefficients) == 3,
            "ns_steps must be from 1 to 99": ns_steps in range(1, 100),
            f"ns_dtype must be {' or '.join(_DTYPES)}": ns_dtype in _DTYPES,
            f"adjust_lr_fn must be {' or '.join(_LR_FACTORS)}": adjust_lr_fn in _LR_FACTORS,
        }
        if unmet := [text for text, is_met in requirements.items() if not is_met]:
            raise ValueError("; ".join(unmet))
        defaults = {
            "lr": lr,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "nesterov": nesterov,
            "ns_coefficients": tuple(ns_coefficients),
            "ns_steps": ns_steps,
            "ns_dtype": ns_dtype,
            "adjust_lr_fn": adjust_lr_fn,
        }
        super().__init__(params, defaults)
        if any(each.dim() != 2 for group in self.param_groups for each in group["params"]):
            raise ValueError("Muon updates only matrices")

    def orthogonalize(self, matrices: Tensor, group: dict[str, Any]) -> Tensor:
        """Bring the singular values of `[batch, rows, columns]` near 1, where rows <= columns."""
        a, b, c = group["ns_coefficients"]
        matrices = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=_SMALLEST_NORM)
        # Many CPUs emulate bf16 GEMMs, 30 times slower than fp32. Rounding fp32's gives the same.
        dtype = matrices.dtype
        operand_dtype = torch.float32 if matrices.is_cpu else dtype

        def rounded(result: Tensor) -> Tensor:
            return result.to(dtype).to(operand_dtype)

        matrices = rounded(matrices)
        for _ in range(group["ns_steps"]):
            gram = rounded(matrices @ matrices.mT)
            polynomial = rounded(torch.baddbmm(gram, gram, gram, beta=b, alpha=c))
            matrices = rounded(torch.baddbmm(matrices, polynomial, matrices, beta=a))
        return matrices.to(dtype)

    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        """Update the matrices that have a gradient."""
        loss = None if closure is None else closure()
        for group in self.param_groups:
            batches = defaultdict(list)
            for weight in group["params"]:
                if weight.grad is not None:
                    batches[_wide(weight).shape, weight.device].append(weight)
            for weights in batches.values():
                self._update(weights, group)
        return loss

    @torch.no_grad()
    def _update(self, weights: list[Tensor], group: dict[str, Any]) -> None:
        shape, dtype = _wide(weights[0]).shape, _DTYPES[group["ns_dtype"]]
        batch = weights[0].new_empty((len(weights), *shape), dtype=dtype)
        for weight, place in zip(weights, batch, strict=True):
            place.copy_(_wide(self._advance_momentum(weight, group)))
        lr, factor = group["lr"], _LR_FACTORS[group["adjust_lr_fn"]]
        for weight, update in zip(weights, self.orthogonalize(batch, group), strict=True):
            weight.mul_(1 - lr * group["weight_decay"])
            _wide(weight).add_(update, alpha=-lr * factor(*weight.shape))

    def _advance_momentum(self, weight: Tensor, group: dict[str, Any]) -> Tensor:
        """Returns the direction to orthogonalise."""
        state, gradient, momentum = self.state[weight], weight.grad, group["momentum"]
        assert gradient is not None
        if "momentum_buffer" not in state:
            state["momentum_buffer"] = torch.zeros_like(weight)
        average: Tensor = state["momentum_buffer"].lerp_(gradient, 1 - momentum)
        return gradient.lerp(average, momentum) if group["nesterov"] else average


def _wide(matrix: Tensor) -> Tensor:
    """A view with no more rows than columns, which has the smaller Gram matrix."""
    return matrix.T if matrix.shape[0] > matrix.shape[1] else matrix
