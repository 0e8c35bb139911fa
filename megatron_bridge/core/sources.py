"""The sources of a split, as hooks and blending strategies see them."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Source:
    """One source of a split's samples."""

    name: str
    """As in the metrics."""
    size: int | None
    """In samples. A stream's is None."""
    samples: int = 0
    """How many it has given to training, with those that rollbacks skipped."""
    epochs: float = 0.0
    """How often training has been through it. For a stream, only whole passes count."""
