"""Each parameter's learning-rate multiplier and weight decay: the recipe's, and hooks' changes."""

import math
from collections.abc import Container, Iterable, Mapping
from fnmatch import fnmatchcase

from megatron_bridge.core.optimizer_plan import ParameterSettings
from megatron_bridge.core.saved_state import StoredRate
from megatron_bridge.engine.optim.updaters.instance import Rate
from megatron_bridge.errors import InputError


class Rates:
    """It is the same on all ranks, since it changes only by requests that they have agreed on."""

    def __init__(self, settings: Mapping[str, ParameterSettings]) -> None:
        self._settings = settings
        self._matches: dict[str | None, list[str]] = {
            None: [name for name, each in settings.items() if each.has_default_decay]
        }
        self.in_force: list[StoredRate] = []
        """Oldest first."""

    def change(self, changes: Iterable[StoredRate]) -> None:
        """Each replaces its hook's earlier value for the same pattern."""
        for change in changes:
            self.in_force = [each for each in self.in_force if _subject(each) != _subject(change)]
            self.in_force.append(change)

    def load(self, saved: Iterable[StoredRate], hooks: Container[str | None]) -> None:
        """Replace the values of these hooks."""
        self.in_force = [each for each in self.in_force if each.hook not in hooks]
        self.in_force += [each for each in saved if each.hook in hooks]

    def lr_factors(self) -> dict[str, float]:
        """By pattern, the product of the hooks' factors. It always has `*`."""
        factors: dict[str, list[float]] = {"*": []}
        for each in self.in_force:
            if each.setting == "lr_scale":
                factors.setdefault(each.match or "*", []).append(each.value)
        # Sorted, since the order of requests differs after a resume, and a product rounds.
        return {
            pattern: math.prod(sorted(factors[pattern]), start=1.0) for pattern in sorted(factors)
        }

    def by_parameter(self) -> dict[str, Rate]:
        lr_mults = {name: each.lr_mult for name, each in self._settings.items()}
        for pattern, factor in self.lr_factors().items():
            for name in self._matching(pattern) if factor != 1 else []:
                lr_mults[name] *= factor
        decays = self._requested_decays()
        return {
            name: Rate(lr_mults[name], decays.get(name, each.weight_decay))
            for name, each in self._settings.items()
        }

    def _requested_decays(self) -> dict[str, float]:
        """Where a hook's own patterns overlap, its latest request counts."""
        by_hook: dict[str | None, dict[str, float]] = {}
        for each in self.in_force:
            if each.setting == "weight_decay":
                matched = dict.fromkeys(self._matching(each.match), each.value)
                by_hook.setdefault(each.hook, {}).update(matched)
        decays: dict[str, float] = {}
        askers: dict[str, str | None] = {}
        for hook, asked in by_hook.items():
            for name, value in asked.items():
                asker, choice = askers.setdefault(name, hook), self._settings[name].choice
                if decays.setdefault(name, value) != value:
                    raise InputError(
                        f"hooks {asker!r} and {hook!r} ask for the weight decays {decays[name]:g} "
                        f"and {value:g} of {name}. Give them patterns that do not overlap."
                    )
                if value and "weight_decay" not in choice.arguments:
                    raise InputError(
                        f"hook {hook!r} asks for a weight decay of {name}, but {choice.label} "
                        "takes none. Narrow the hook's pattern."
                    )
        return decays

    def _matching(self, pattern: str | None) -> list[str]:
        if pattern is not None and pattern not in self._matches:
            self._matches[pattern] = [name for name in self._settings if fnmatchcase(name, pattern)]
        return self._matches[pattern]


def _subject(rate: StoredRate) -> tuple[object, ...]:
    return rate.hook, rate.setting, rate.match
