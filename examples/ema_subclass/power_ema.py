"""A subclass of EMA, whose memory grows with the run, so that one setting suits any duration."""

from pydantic import Field

from megatron_bridge.hooks import EMA


class PowerEMA(EMA):
    """Weigh update `t` in proportion to `t ** power`, until the decay has risen to `decay`."""

    power: float = Field(default=7.0, ge=0)
    """0 gives the plain mean of all the weights so far. The larger, the more recent ones count."""

    def decay_at(self, updates: int) -> float:
        return min((updates / (updates + 1)) ** (self.power + 1), super().decay_at(updates))
