"""Fills in `${}` and finds `???`, within the limits."""

from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from megatron_bridge.config.options import Unresolved
from megatron_bridge.errors import RecipeError, first_line

Keys = tuple[Any, ...]


class Interpolator:
    """Resolves the strings of one recipe. `values` holds plain strings, lists and dicts."""

    def __init__(self, values: dict[str, Any]) -> None:
        try:
            self._config = OmegaConf.create(values, flags={"allow_objects": True})
        except OmegaConfBaseException as error:
            raise RecipeError(f"{error.full_key}: {first_line(error)}.") from None

    def fill(self, text: str, keys: Keys) -> Any:
        """The plain value of `text`, which was written at `keys`, or else an `Unresolved`."""
        value: Any = self._config
        try:
            for key in keys:
                value = value[key]
            if OmegaConf.is_config(value):
                return OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
        except MissingMandatoryValue:
            return Unresolved(f"needs a value. Add {'.'.join(map(str, keys))}=... to the command.")
        except OmegaConfBaseException as error:
            return Unresolved(f"cannot fill in {text}: {first_line(error)}.")
        return value
