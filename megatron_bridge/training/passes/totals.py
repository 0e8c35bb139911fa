"""The figures of a step's passes, which all ranks add up along with the gradients' norms."""

import math
import zlib
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_bridge.engine.distributed.world import World
from megatron_bridge.errors import InputError
from megatron_bridge.training.agreement.metrics import MetricBuffer
from megatron_bridge.training.passes.batch_edits import BatchEditor
from megatron_bridge.training.passes.untrained import AddedLoss, UntrainedLosses

_TOLERANCE = 1e-5
_UNEQUAL = "context- or tensor-parallel ranks computed different losses."


class ModuleTerm(NamedTuple):
    """What one call of `ModuleOutput.add_loss` came to."""

    loss: AddedLoss
    where: tuple[str, int, int]
    """The module, the number of its call, and the microbatch's index in the global batch."""
    total: Tensor
    weight: float | Tensor

    @property
    def values(self) -> Tensor:
        """The total, and the weighted total."""
        return torch.stack([self.total, (self.total * self.weight).sum()]).double()


class _Sums(NamedTuple):
    """A mismatch adds up to zero if the ranks that share a microbatch agree."""

    loss: float
    tokens: float
    loss_mismatch: float
    module_loss: float
    module_magnitude: float
    module_mismatch: float
    module_calls: float
    calls_mismatch: float
    edits_mismatch: float
    ranks_with_untrained_losses: float


class StepTotals:
    def __init__(
        self, world: World, untrained: UntrainedLosses, editor: BatchEditor, metrics: MetricBuffer
    ) -> None:
        self._world, self._editor, self._metrics = world, editor, metrics
        self.untrained, self.edits_checksum = untrained, 0
        self._microbatches: list[Tensor] = []
        self._plain: list[tuple[Tensor, Tensor]] = []
        self._terms: list[ModuleTerm] = []
        ranks = world.ranks
        self._counts = ranks.tp_rank == ranks.cp_rank == 0
        self._mismatch_factor = ranks.tp_size * ranks.cp_size - 1 if self._counts else -1
        self._zero = torch.zeros((), dtype=torch.float64, device=world.device)

    def add_microbatch(self, loss: Tensor, mask: Tensor, is_plain: bool) -> None:
        sums = loss.detach(), mask.sum(dtype=loss.dtype)
        self._microbatches += sums
        if is_plain:
            self._plain.append(sums)

    def add_module_term(self, term: ModuleTerm) -> None:
        self._terms.append(term)

    def mine(self) -> Tensor:
        """This rank's part of the sums."""
        parts: dict[str, Tensor | int] = {}
        factor = self._mismatch_factor
        if self._microbatches:
            loss, tokens = torch.stack(self._microbatches).view(-1, 2).sum(0, dtype=torch.float64)
            parts["loss_mismatch"] = loss * factor
            if self._counts:
                parts |= {"loss": loss, "tokens": tokens}
        if self._terms:
            values = torch.stack([each.values for each in self._terms])
            calls = sum(zlib.crc32(repr((each.loss, each.where)).encode()) for each in self._terms)
            parts |= {
                "module_loss": values[:, 1].sum() * self._counts,
                "module_magnitude": values.abs().sum(),
                "module_mismatch": values.sum() * factor,
                "module_calls": len(self._terms),
                "calls_mismatch": calls % 2**24 * factor,
            }
        if self.edits_checksum:
            parts["edits_mismatch"] = self.edits_checksum
        if self.untrained.has_suspects:
            parts["ranks_with_untrained_losses"] = 1
        row = (parts.get(name, self._zero) for name in _Sums._fields)
        return torch.stack(
            [each if isinstance(each, Tensor) else self._zero + each for each in row]
        )

    def settle(self, row: Sequence[float]) -> tuple[float, float]:
        """The step's loss sum and token count, from all ranks' `mine`. Call it on every rank."""
        sums = _Sums(*row)
        if sums.edits_mismatch:
            raise self._editor.unequal_edits()
        if sums.calls_mismatch or abs(sums.module_mismatch) > _TOLERANCE * sums.module_magnitude:
            raise self._unequal_module_losses()
        if abs(sums.loss_mismatch) > _TOLERANCE * abs(sums.loss):
            raise InputError(
                f"{_UNEQUAL} A hook that edits a batch or adds a loss must do the same on all of "
                "them."
            )
        if sums.ranks_with_untrained_losses:
            self.untrained.warn(self._world)
        if sums.module_calls and sums.tokens and self._counts:
            self._log_terms(sums.tokens)
        self._microbatches, self._plain, self._terms = [], [], []
        return sums.loss + sums.module_loss, sums.tokens

    def _log_terms(self, tokens: float) -> None:
        for total, count in self._plain:
            self._metrics.add("loss/cross_entropy", total / count, "mean", count)
        for term in self._terms:
            self._metrics.add(f"loss/{term.loss.name}", term.total.double() / tokens, "sum", 1.0)
            self._metrics.add(f"loss_weight/{term.loss.name}", term.weight, "max", 1.0)

    def _unequal_module_losses(self) -> InputError:
        """Names the loss. A collective."""
        ranks = self._world.ranks
        mine = [(each.loss, each.where, float(each.values.sum())) for each in self._terms]
        totals: dict[tuple[AddedLoss, tuple[str, int, int]], dict[int, float]] = defaultdict(dict)
        for rank, terms in enumerate(self._world.gather_objects(mine)):
            for loss, where, total in terms:
                totals[loss, where][rank] = totals[loss, where].get(rank, 0.0) + total

        def spread(by_rank: dict[int, float]) -> float:
            is_on_all = len(by_rank) == ranks.tp_size * ranks.cp_size
            return max(by_rank.values()) - min(by_rank.values()) if is_on_all else math.inf

        loss, (module, *_) = max(totals, key=lambda key: spread(totals[key]))
        return InputError(
            f"{loss.author}, in on_module_output: {_UNEQUAL} Add the loss {loss.name!r} on "
            f"{module} on all of them alike, and draw any random numbers inside its function."
        )
