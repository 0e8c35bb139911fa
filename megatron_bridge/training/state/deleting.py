"""Takes checkpoints out of a run. Hooks decide which."""

from collections.abc import Iterable
from concurrent.futures import Future, wait

from megatron_bridge.checkpoint import listing
from megatron_bridge.checkpoint.manifest import Manifest
from megatron_bridge.checkpoint.run_folder import RunFolder
from megatron_bridge.threads import in_thread
from megatron_bridge.training.agreement.requests import Delete
from megatron_bridge.training.state.progress import RunProgress


def is_pruning(request: Delete) -> bool:
    return request.event in ("CheckpointSaved", "CheckpointLoaded", "TrainStart")


class Deleter:
    """All ranks make the same calls, and the main rank changes the folder.

    The pruning after an async save counts from the end of the next step, however long the write
    takes, and also if a stop made it synchronous. So a rollback always has the same choice.
    """

    def __init__(self, folder: RunFolder, progress: RunProgress, is_main: bool) -> None:
        self._folder, self._progress, self._is_main = folder, progress, is_main
        self._async_step: int | None = None
        self._removals: list[Future[None]] = []

    def follow(self, newest: Manifest) -> None:
        """Call when a checkpoint has been committed or loaded."""
        self._async_step = newest.progress.step if newest.background else None

    def must_wait(self, request: Delete) -> bool:
        progress = self._progress
        is_too_soon = self._async_step == progress.now.step and not progress.is_over
        return is_too_soon and is_pruning(request)

    def prune_before_rollback(self, requests: Iterable[Delete]) -> None:
        if self._async_step != self._progress.now.step - 1:
            self.delete(each.step for each in requests if is_pruning(each))

    def delete(self, steps: Iterable[int]) -> None:
        for step in steps:
            self._take_out(step, listing.DELETED)

    def abandon_after(self, step: int) -> None:
        """Take the later checkpoints out of the run. Those with a tag are renamed, not deleted."""
        for later in [each for each in self._progress.checkpoints if each.step > step]:
            self._take_out(later.step, listing.ABANDONED if later.tags else listing.DELETED)

    def wait(self) -> None:
        wait(self._removals)

    def _take_out(self, step: int, suffix: str) -> None:
        checkpoints, stored = self._progress.checkpoints, self._folder.checkpoints
        for checkpoint in [each for each in checkpoints if each.step == step]:
            checkpoints.remove(checkpoint)
            if self._is_main:
                self._folder.ownership.check()
                # Renamed first, so that a kill cannot leave half a checkpoint under a good name.
                renamed = stored.set_aside(checkpoint.path, suffix)
                if renamed and suffix == listing.DELETED:
                    self._removals = [each for each in self._removals if not each.done()]
                    self._removals.append(in_thread("checkpoint", stored.remove, renamed))
