"""The events of a run. A hook receives `StepEnd` by defining `on_step_end`.

Only the trainer makes the built-in ones, so a release may give them more fields.
"""

from megatron_bridge.core.events import *  # noqa: F403
from megatron_bridge.core.events import __all__ as __all__
