"""Checks that the checkpoints in an `init_from` list can be averaged."""

from collections import Counter
from collections.abc import Sequence

from megatron_bridge.checkpoint import listing
from megatron_bridge.checkpoint.index import open_index
from megatron_bridge.checkpoint.manifest import Manifest
from megatron_bridge.core.saved_state import WEIGHTS, stored_weights
from megatron_bridge.core.shapes import Shapes
from megatron_bridge.errors import InputError
from megatron_bridge.storage.locations import Location


def check_can_average(checkpoints: Sequence[tuple[Location, Manifest]]) -> None:
    places = [path.resolve() for path, _ in checkpoints]
    for place in places:
        if places.count(place) > 1:
            raise InputError(
                f"the list names {place} twice. A run's folder stands for its newest checkpoint "
                "alone, so list each checkpoints/step_* folder once."
            )
    first, first_manifest = checkpoints[0]
    expected = _shapes(first, first_manifest)
    for path, manifest in checkpoints:
        shapes = _shapes(path, manifest)
        # The first release declared no merges, and marked LoRA by this buffer.
        if manifest.merges or any(name.endswith(".lora_scale") for name in shapes):
            raise InputError(
                f"{path} has adapters, and the average of their factors is not the average of "
                "the weights that they stand for. Start from a single checkpoint."
            )
        if odd := [name for name in shapes | expected if shapes.get(name) != expected.get(name)]:
            was, now = (each.get(odd[0], "absent") for each in (expected, shapes))
            raise InputError(
                f"{odd[0]} is {was} in {first}, and {now} in {path}. List checkpoints of one model."
            )
        if Counter(manifest.patches) != Counter(first_manifest.patches):
            raise InputError(
                f"hooks patched other modules in {path} than in {first}. "
                "List checkpoints of one model."
            )


def _shapes(path: Location, manifest: Manifest) -> Shapes:
    with listing.damage_as_input_error(path):
        index = open_index(path, manifest, check_all=False)
    return {name: tuple(index[WEIGHTS + name].shape) for name in sorted(stored_weights(index))}
