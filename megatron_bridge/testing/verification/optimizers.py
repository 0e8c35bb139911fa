"""The optimizer's settings for the trials, with which rounding does not hide or fake a fault."""

import inspect
from typing import Any

from megatron_bridge.core.optimizer_plan import OptimizerChoice, OptimizerPlan

LEARNING_RATE = 1e-3
_SMALLEST_EPS = 1e-6


def optimizer_changes(plan: OptimizerPlan) -> dict[str, Any]:
    """Updates must stand well above rounding, and must not blow up a gradient of pure noise."""
    config = plan.config
    section = config.model_dump(mode="json")
    section.update(lr=LEARNING_RATE, min_lr=LEARNING_RATE / 2)
    defaults = [_default(choice, "eps") for choice in plan.choices]
    is_tiny = [isinstance(eps, float) and eps <= _SMALLEST_EPS for eps in defaults if eps]
    if "eps" in section or all(is_tiny):
        section["eps"] = max(config.eps, _SMALLEST_EPS)
    places = zip([section, *section["groups"]], [plan.default, *plan.of_groups], strict=True)
    for place, choice in places:
        if _default(choice, "ns_dtype") == "bf16":  # Muon's, which would magnify any rounding
            place["options"] = place.get("options", {}) | {"ns_dtype": "fp32"}
    return {"optimizer": section}


def _default(choice: OptimizerChoice, keyword: str) -> object:
    for base in getattr(choice.kind, "__mro__", ()):
        if found := inspect.signature(base.__init__).parameters.get(keyword):
            return found.default
    return None
