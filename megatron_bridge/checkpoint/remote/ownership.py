"""Takes a remote run over, and changes its journal for as long as no other job has done so."""

import secrets
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from megatron_bridge.checkpoint.ownership import Ownership
from megatron_bridge.errors import InputError
from megatron_bridge.storage import journal
from megatron_bridge.storage.journal import CHECKPOINTS, Entry
from megatron_bridge.storage.locations import RemotePath, folder_of
from megatron_bridge.storage.object_store import ObjectStore

JOBS = "jobs"
_MOST_TRIES = 20
_MOST_OUSTED = 512


def job_folder(job: int) -> str:
    return f"{JOBS}/{job:010d}"


class RemoteOwnership(Ownership):
    """No lock in a store ends with its process, so the newest job wins.

    `change` takes effect in this process at once, and `publish` makes it count. Only `publish`,
    `confirm` and `take_over` send requests. The local scratch folder is locked as any run's is.
    """

    def __init__(self, scratch: Path, home: RemotePath) -> None:
        super().__init__(scratch)
        self._home, self._view, self.store = home, folder_of(home), folder_of(home).store
        self.published = Entry()
        self._unconfirmed: Entry | None = None
        self._is_taken = False
        self._changing, self._publishing = threading.Lock(), threading.Lock()

    @property
    def entry(self) -> Entry:
        entry = self._view.entry
        assert entry is not None
        return entry

    @property
    def prefix(self) -> str:
        """Where this job writes. No other does."""
        return job_folder(self.entry.job)

    def take_over(self, launchers: Sequence[str]) -> None:
        """On the main rank, which then hands `entry` to the others for `follow`."""
        mark = (self.mark or b"").decode().strip() or secrets.token_hex(16)
        for _ in range(_MOST_TRIES):
            last = journal.newest_entry(self.store) or _of_a_copied_run(self.store)
            claim = replace(last, number=last.number + 1, job=last.number + 1, mark=mark)
            claim = self._with_launchers(claim, launchers)
            # The number is also free if the owner has since used it, moved on, and deleted it.
            if journal.append(self.store, claim) and self._is_newest(claim):
                if not journal.is_guarded(self.store, claim):
                    raise InputError(
                        f"the store of {self._home} ignores conditional creates (If-None-Match), "
                        "so a second job could damage the run. Upgrade it, or use a shared run_dir."
                    )
                self.published = claim
                return self.follow(claim)
        raise InputError(f"other jobs keep taking {self._home} over. End them, and start again.")

    def follow(self, entry: Entry) -> None:
        self._view.entry = entry

    def change(self, edit: Callable[[Entry], Entry]) -> None:
        with self._changing:
            self.follow(edit(self.entry))

    def publish(self) -> None:
        with self._publishing:
            self.check()
            if self._unconfirmed is not None:  # the store may have it, so it is not to be changed
                self._append(self._unconfirmed)
            last = self.published
            if (entry := replace(self.entry, number=last.number)) != last:
                self._append(replace(entry, number=last.number + 1))

    def confirm(self) -> None:
        """Publish any changes, and ask the store whether the run is still this job's."""
        self.publish()
        with self._publishing:
            if self._unconfirmed is None and not self._is_newest(self.published):
                self._is_taken = True
        self.check()

    def is_lost(self) -> bool:
        return self._is_taken or super().is_lost()

    def loss(self) -> InputError:
        if not self._is_taken:
            return super().loss()
        return InputError(
            f"{self._home} is not this job's run any more: another job has taken it over, or it "
            "was deleted. This job ends without changing it."
        )

    def _with_launchers(self, claim: Entry, launchers: Sequence[str]) -> Entry:
        if set(launchers) & set(claim.launchers):  # a restart, perhaps on other nodes
            return replace(claim, launchers=tuple(dict.fromkeys((*claim.launchers, *launchers))))
        if set(launchers) & set(claim.ousted):
            raise InputError(
                f"another job has taken {self._home} over, so this one is not restarted. "
                "To take the run back, launch it anew."
            )
        ousted = (*claim.ousted, *claim.launchers)[-max(_MOST_OUSTED, len(claim.launchers)) :]
        return replace(claim, launchers=tuple(launchers), ousted=ousted)

    def _is_newest(self, entry: Entry) -> bool:
        return journal.newest_number(self.store) == entry.number

    def _append(self, entry: Entry) -> None:
        self._unconfirmed = entry
        if not journal.append(self.store, entry):
            self._is_taken = True
            raise self.loss()
        last, self.published, self._unconfirmed = self.published, entry, None
        if last.number != last.job:  # a claim stays: it is what stops the job before
            self.store.try_to_delete([journal.entry_key(last.number)])


def _of_a_copied_run(store: ObjectStore) -> Entry:
    """A local run's folder may have been copied here, to go on in the store."""
    names = store.names(CHECKPOINTS)[1]
    return Entry(checkpoints={n: f"{CHECKPOINTS}/{n}" for n in names if journal.is_key(n)})
