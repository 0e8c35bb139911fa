"""A run's order of samples: the recipe's, as branches, rollbacks and hooks' requests change it."""

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from megatron_bridge.core.saved_state import StoredBlend, StoredBranch, StoredOrder
from megatron_bridge.data.order import Skipped, position_of
from megatron_bridge.data.sampling.blend import Anchor, Blend, exact_shares, proportions
from megatron_bridge.data.sampling.sampler import Draw, Sampler

# Every manifest holds the history, and a resume reads every manifest.
_HISTORY_CHARACTERS = 1 << 20


@dataclass(frozen=True)
class RunOrder:
    """Each change makes a new one, so that the prefetch thread sees none of it.

    It holds only the latest change, and so a seek costs the same after any number of them.
    """

    recipe_blend: Blend
    sampler: Sampler
    stored: StoredOrder
    branch: StoredBranch | None = None

    @property
    def keys(self) -> list[int]:
        return [each.key for each in self.sampler.shuffles]

    def position(self, samples: int, skipped: Skipped) -> int:
        """The position in the order, which also counts the samples that were skipped."""
        return position_of(samples + self.stored.skipped, self._with_the_trunks(skipped))

    def draw(self, samples: int, count: int, skipped: Skipped) -> Draw:
        samples += self.stored.skipped
        return self.sampler.draw(samples, count, self._with_the_trunks(skipped))

    def anchor(self, samples: int, skipped: Skipped) -> Anchor:
        return self.sampler.blend.anchor_at(self.position(samples, skipped))

    def following(self, stored: StoredOrder) -> Self:
        blend = self.recipe_blend
        if stored.blend:
            blend = blend.continued(read_blend(stored.blend, self.keys))
        return replace(self, sampler=self.sampler.with_blend(blend), stored=stored)

    def skipping(self, samples: int, count: int) -> Self:
        return self._changed(samples, skipped=self.stored.skipped + count)

    def blending(self, samples: int, skipped: Skipped, weights: Sequence[float]) -> Self:
        """The shares in force change nothing, so a hook may ask for them again in every job."""
        anchor, shares = self.anchor(samples, skipped), exact_shares(weights)
        in_force = anchor.shares or self.recipe_blend.scheduled(anchor.start)
        if proportions(shares) == proportions(in_force):
            return self
        return self._changed(samples, blend=stored_blend(anchor._replace(shares=shares), self.keys))

    def standing_at(self, samples: int, other: Anchor) -> Self:
        """With the sources where `other` has them, and with this order's own shares."""
        own = self.sampler.blend.anchor_at(other.start)
        if np.array_equal(own.counts, other.counts):
            return self
        anchor = other._replace(shares=own.shares)
        return self._changed(samples, blend=stored_blend(anchor, self.keys))

    def _changed(self, samples: int, **changes: Any) -> Self:
        return self.following(self.stored.model_copy(update={"samples": samples, **changes}))

    def _with_the_trunks(self, skipped: Skipped) -> Skipped:
        return [*self.branch.skipped, *skipped] if self.branch else skipped


class OrderHistory:
    """The orders that a run has followed before its present one, as many as fit."""

    def __init__(self, stored: Iterable[str] = ()) -> None:
        self._texts = deque(stored)
        self._characters = sum(map(len, self._texts))

    def add(self, order: StoredOrder) -> None:
        self._texts.append(order.model_dump_json(exclude_defaults=True))
        self._characters += len(self._texts[-1])
        while self._characters > _HISTORY_CHARACTERS:
            self._characters -= len(self._texts.popleft())

    def at(self, samples: int, present: StoredOrder) -> StoredOrder | None:
        if present.samples <= samples:
            return present
        newest_first = map(StoredOrder.model_validate_json, reversed(self._texts))
        return next((each for each in newest_first if each.samples <= samples), None)

    def stored(self) -> tuple[str, ...]:
        return tuple(self._texts)


def stored_blend(anchor: Anchor, keys: Sequence[int]) -> StoredBlend:
    return StoredBlend(
        position=anchor.start,
        samples=_by_key(anchor.counts.tolist(), keys),
        owed=_by_key(anchor.owed.tolist(), keys),
        requested=_by_key(map(float, anchor.shares), keys) if anchor.shares else None,
    )


def read_blend(stored: StoredBlend, keys: Sequence[int | None]) -> Anchor:
    """A source whose key is None has no past."""

    def listed(values: dict[Any, Any]) -> list[Any]:
        return [values.get(key, 0) for key in keys]

    shares = exact_shares(listed(stored.requested)) if stored.requested else None
    counts, owed = np.array(listed(stored.samples), np.int64), np.array(listed(stored.owed), float)
    return Anchor(stored.position, counts, owed, shares)


def recipe_shares(blend: Blend, position: int, keys: Sequence[int]) -> dict[int, float]:
    return _by_key(proportions(blend.scheduled(position)), keys)


def _by_key(values: Iterable[Any], keys: Sequence[int]) -> dict[int, Any]:
    return {key: value for key, value in zip(keys, values, strict=True) if value}
