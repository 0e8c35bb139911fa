"""The largest input that is accepted. Each limit is far above real use."""

from collections.abc import Mapping
from dataclasses import dataclass

from megatron_bridge.errors import RecipeError


@dataclass(frozen=True)
class Limit:
    most: int
    unit: str

    def __str__(self) -> str:
        return f"the limit of {self.most:,} {self.unit}"

    def check(self, amount: float, key: str) -> None:
        if amount > self.most:
            raise RecipeError(f"{key}: this is past {self}.")


DEPTH = Limit(32, "levels of nesting")
VALUES = Limit(2_000_000, "values")
BASES = Limit(32, "recipes in a chain of `base`")


def check_structure(values: object, origin: str = "the recipe") -> None:
    """Refuse nested values that are too deep or too many, before anything recurses into them."""
    level, count = [values], 0
    for _ in range(DEPTH.most + 1):
        below: list[object] = []
        for value in level:
            if isinstance(value, Mapping | list | tuple):
                count += len(value)
                VALUES.check(count, origin)
                below += value.values() if isinstance(value, Mapping) else value
        level = below
    DEPTH.check(DEPTH.most + len(level), origin)


def check_override(key: str, value: object) -> None:
    DEPTH.check(key.count(".") + 1, f"the override {key:.60}")
    check_structure(value, key)
