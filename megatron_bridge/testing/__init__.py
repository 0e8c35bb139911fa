"""Tools for testing your hooks: `verify`, a tiny recipe, local ranks and an event recorder."""

from megatron_bridge.testing.ranks import Outcome, fit_on_ranks
from megatron_bridge.testing.recorder import EventRecorder, Interrupt, RecordedEvent
from megatron_bridge.testing.tiny import tiny_recipe
from megatron_bridge.testing.verdict import Difference, Verdict
from megatron_bridge.testing.verification.verifying import assert_verified, verify

__all__ = [
    "Difference",
    "EventRecorder",
    "Interrupt",
    "Outcome",
    "RecordedEvent",
    "Verdict",
    "assert_verified",
    "fit_on_ranks",
    "tiny_recipe",
    "verify",
]
