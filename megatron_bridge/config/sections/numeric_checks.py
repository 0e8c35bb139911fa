"""The recipe's `numeric_checks` section."""

from megatron_bridge.config.sections.base import Section
from megatron_bridge.config.units import PositiveCount


class NumericChecksConfig(Section):
    """Whatever these say, a loss or gradient that is not finite skips the update on all ranks."""

    num_zeros: bool = False
    """Log how many elements of the gradient are zero. Rounding can change it between layouts."""
    params_norm: bool = False
    """Log the norm of the trained weights, after the update."""
    replica_hash_every: PositiveCount | None = None
    """Every so many steps, fail if two ranks' copies of a weight differ."""
