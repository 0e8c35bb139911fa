"""The folder of a run with a `remote_dir`: local scratch, whose records are kept in the store."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from megatron_bridge.checkpoint.listing import HOME
from megatron_bridge.checkpoint.ownership import MARK
from megatron_bridge.checkpoint.remote.checkpoints import RemoteCheckpoints
from megatron_bridge.checkpoint.remote.ownership import RemoteOwnership, job_folder
from megatron_bridge.checkpoint.remote.records import FILES, Records
from megatron_bridge.checkpoint.run_folder import STATUS, RunFolder, read_status, status_text
from megatron_bridge.config.recipe import Recipe, home_of
from megatron_bridge.config.secrets import masked
from megatron_bridge.core.run import Ranks, State
from megatron_bridge.errors import LOST_CONNECTION, InputError, final_state_after
from megatron_bridge.storage import journal
from megatron_bridge.storage.locations import Location, RemotePath
from megatron_bridge.storage.object_store import ObjectStore

# A failed job may have failed of an outage, and must not wait long for the store.
_SECONDS_AFTER_A_FAILURE = 5.0


def open_run_folder(recipe: Recipe) -> RunFolder:
    home = home_of(recipe)
    return RunFolder(home) if isinstance(home, Path) else RemoteRunFolder(recipe.run_dir, home)


class RemoteRunFolder(RunFolder):
    ownership: RemoteOwnership

    def __init__(self, scratch: Path, home: RemotePath) -> None:
        super().__init__(scratch)
        self.home, self.ownership = home, RemoteOwnership(scratch, home)
        self._records = Records(scratch, home, self.ownership)
        self.checkpoints = RemoteCheckpoints(home, self.ownership, self._records.send)
        self._patience = 2 * self.ownership.store.patience

    def take_over(self, launchers: Sequence[str]) -> None:
        """On the main rank, once it has claimed the scratch folder."""
        self.ownership.take_over(launchers)
        self._write(HOME, f"{self.home}\n")
        self._records.fetch()

    def join(self, claim: journal.Entry) -> bool:
        """On the other ranks. Returns whether this rank finds the main one's claim in the store."""
        self.path.mkdir(parents=True, exist_ok=True)
        self.ownership.follow(claim)
        return journal.read_entry(self.ownership.store, claim.number) == claim

    def begin(self, recipe_file: str, step: int) -> None:
        super().begin(recipe_file, step)
        if self._is_claimed:
            self._records.keep_sending()

    def write_status(self, state: State, step: int, reason: str) -> None:
        super().write_status(state, step, reason)
        if (state, reason) == final_state_after(KeyboardInterrupt()):
            self._patience = _SECONDS_AFTER_A_FAILURE

    def end(self, state: State, step: int, reason: str, ranks: Ranks) -> None:
        """Each node's scratch gets the status, since a batch script reads it on one of them."""
        if ranks.is_main or ranks.local_rank == 0:
            self.write_status(state, step, reason)
        if ranks.is_main:
            self._records.send_within(self._patience)

    def record_failure(self, job: str, step: int, reason: str, details: str) -> bool:
        """The first rank to fail, on any node, writes the status in the store."""
        is_first_here = super().record_failure(job, step, reason, details)
        self._patience = _SECONDS_AFTER_A_FAILURE
        self._records.names = [name for name in self._records.names if name != STATUS]
        if is_first_here and self.has_begun and not self.ownership.is_lost():
            store = ObjectStore(str(self.home), _SECONDS_AFTER_A_FAILURE)
            prefix, report = self.ownership.prefix, masked(details).encode(errors="replace")
            with suppress(InputError):
                if store.create(f"{prefix}/failure.txt", report):
                    store.write(f"{prefix}/{FILES}/{STATUS}", _failed(step, reason))
        return is_first_here

    def keep(self, folder: Path, moved: Callable[[], None]) -> Location | str:
        if not folder.is_relative_to(self.path):
            return folder
        key = f"{self.ownership.prefix}/exports/{folder.relative_to(self.path)}"
        for file in filter(Path.is_file, sorted(folder.rglob("[!.]*"))):
            self.ownership.store.write(f"{key}/{file.relative_to(folder)}", file)
            moved()
        return f"{self.home}/{key}"

    def close(self) -> None:
        self._records.stop_sending()
        if self.has_begun and self._is_claimed and not self.ownership.is_lost():
            self._records.send_within(self._patience)
        super().close()


def note_lost_remote_rank(recipe: Recipe, reason: str) -> None:
    """As `note_lost_rank`, in the store, if the run's owner is the job that this launcher ran."""
    store = ObjectStore(str(recipe.remote_dir), _SECONDS_AFTER_A_FAILURE)
    with suppress(OSError, InputError):
        mark, entry = (recipe.run_dir / MARK).read_text().strip(), journal.newest_entry(store)
        if entry and entry.mark == mark:
            status = read_status(home_of(recipe))
            if status.get("state") == "running" or status.get("reason") == LOST_CONNECTION:
                key = f"{job_folder(entry.job)}/{FILES}/{STATUS}"
                store.write(key, _failed(status["step"], reason))


def _failed(step: int, reason: str) -> bytes:
    return status_text("failed", step, reason).encode()
