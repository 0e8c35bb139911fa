"""Gives a new model the weights of a checkpoint, and nothing else of it."""

from collections.abc import Callable, Container, Iterable
from pathlib import Path

from megatron_bridge.checkpoint import folder, hook_state, layout
from megatron_bridge.checkpoint.manifest import Manifest
from megatron_bridge.checkpoint.pieces import Span
from megatron_bridge.checkpoint.reading import StoredTensors
from megatron_bridge.config.errors import InputError
from megatron_bridge.training.restoring import check_patches, load_parameter_state, on_all_ranks
from megatron_bridge.training.run import RunState


class WeightSource:
    """Each method is a collective."""

    def __init__(self, run: RunState, path: Path, manifest: Manifest) -> None:
        self._run, self.path, self.manifest = run, path, manifest
        self._loaded: set[str] = set()
        self._together(self._open)

    def load_new_weights(self) -> None:
        """Once for the plain model, and again for what hooks have patched into it."""
        spans = self._fitting(layout.live_spans(self._run.engine.model))
        # A patch that the checkpoint had too may have made a weight anew under its old name.
        again = set(self.manifest.patches) & set(self._run.engine.model.patches)
        patched = tuple(f"{layout.WEIGHTS}{name}." for name in again)
        new = [s for s in spans if s.key not in self._loaded or s.key.startswith(patched)]
        self._together(lambda: self._stored.fill(new))
        self._loaded.update(span.key for span in new)

    def finish(self) -> None:
        """Once there is an optimizer."""
        loaded = set[str]().union(*self._run.world.gather_objects(self._loaded))
        for name in sorted(layout.stored_weights(self._stored.index)):
            if layout.WEIGHTS + name not in loaded:
                raise InputError(
                    f"{self.path} holds {name}, for which this model has no place. "
                    "Add the hook that patched it in, with the options that it had."
                )
        optimizer = self._run.engine.optimizer
        if optimizer.precision.dtype != "fp32":  # the masters were made from rounded weights
            self._together(lambda: self._stored.fill(self._fitting(layout.master_spans(optimizer))))
            optimizer.adopt_edits(optimizer.slots)

    @property
    def names_with_states(self) -> set[str]:
        """The parameters that have a value in any parameter state. Not a collective."""
        return {
            name
            for name in layout.stored_weights(self._stored.index)
            for state in self.manifest.parameter_states
            if layout.state_key(state, name) in self._stored.index
        }

    def load_states(self, names: Container[str]) -> None:
        """For an evaluation: these parameter states, and all that belongs to the run's hooks."""
        run, manifest = self._run, self.manifest
        check_patches(run, self.path, manifest)

        def load() -> None:
            for name, described in manifest.parameter_states.items():
                if name in names or described.owner in run.plan.hooks:
                    load_parameter_state(run, self._stored, manifest, name)
            for name, hook in run.plan.hooks.items():
                if encoded := manifest.hooks.get(name):
                    state = hook_state.decode(encoded, self._stored.whole, run.world.device)
                    run.bus.call(name, hook.load_state_dict, state)

        self._together(load)

    def _open(self) -> None:
        self._stored = StoredTensors(self.path, self.manifest)

    def _fitting(self, spans: Iterable[Span]) -> list[Span]:
        index = self._stored.index
        return [s for s in spans if s.key in index and index[s.key].shape == s.whole_shape]

    def _together(self, read: Callable[[], None]) -> None:
        if damage := on_all_ranks(self._run, read):
            raise folder.unusable(self.path, damage)
