"""Keeps copies of a remote run's status, metrics and other records in the object store."""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from megatron_bridge.checkpoint.remote.ownership import JOBS, RemoteOwnership, job_folder
from megatron_bridge.checkpoint.run_folder import STATUS
from megatron_bridge.errors import InputError
from megatron_bridge.storage.journal import CHECKPOINTS, Entry
from megatron_bridge.storage.locations import RemotePath, key_of
from megatron_bridge.storage.object_store import Replaced
from megatron_bridge.storage.scratch import scratch_beside
from megatron_bridge.threads import in_thread

FILES = "files"
_RECORDS = (
    *("recipe.yaml", "parent.json", "rollbacks.json", "retention.json", "tracking_id"),
    *("metrics.jsonl", "metrics.discarded.jsonl", "texts.jsonl", "texts.discarded.jsonl"),
    *("history.jsonl", STATUS),  # the status last: it may say that all the rest is there
)
_INTERVAL_SECONDS = 15.0
_BYTES_PER_SECOND = 1e6  # a file is sent whole, so a long run's metrics go less often

_log = logging.getLogger(__name__)


class Records:
    """On the main rank. Hooks write these files in `run_dir`, as in any run."""

    def __init__(self, scratch: Path, home: RemotePath, ownership: RemoteOwnership) -> None:
        self._scratch, self._home, self._ownership = scratch, home, ownership
        self.names = list(_RECORDS)
        self._sent: dict[str, tuple[int, int, int]] = {}
        self._next_upload = 0.0
        self._sending, self._has_ended = threading.Lock(), threading.Event()

    def fetch(self) -> None:
        """Make the scratch folder's records those of the run, whatever it held before.

        But not the status: a batch script would take it for this job's, and requeue it for ever.
        """
        stored = {path.name for path in self._home.iterdir()} - {STATUS}
        for name in self.names:
            if name in stored:
                self._download(name)
            else:
                (self._scratch / name).unlink(missing_ok=True)

    def send(self) -> None:
        """Upload those that have changed."""
        ownership = self._ownership
        folder = f"{ownership.prefix}/{FILES}"
        with self._sending:
            changed = {}
            for name in self.names:
                with suppress(FileNotFoundError):
                    found = (self._scratch / name).stat()
                    version = found.st_ino, found.st_size, found.st_mtime_ns
                    if version != self._sent.get(name):
                        changed[name] = version, (self._scratch / name).read_bytes()
            # A rollback drops checkpoints before their metrics, and so must the store.
            ownership.confirm()
            for name, (version, content) in changed.items():
                if name in self.names:
                    ownership.store.write(f"{folder}/{name}", content)
                    self._sent[name] = version
            ownership.change(lambda entry: replace(entry, files=folder))
            ownership.publish()
            size = sum(len(content) for _, content in changed.values())
            self._next_upload = time.monotonic() + size / _BYTES_PER_SECOND

    def send_within(self, seconds: float) -> None:
        """Give up with a warning after this long."""
        if not wait([in_thread("records", self._try, self.send)], seconds).done:
            self._warn(f"{self._home} does not answer.")

    def keep_sending(self) -> None:
        in_thread("records", self._repeat, self._ownership.published)

    def stop_sending(self) -> None:
        self._has_ended.set()

    def _download(self, name: str) -> None:
        while True:  # the job before may end an upload meanwhile, but begins no further one
            with suppress(Replaced), scratch_beside(self._scratch / name) as partial:
                with partial.open("wb") as file:
                    file.writelines(self._ownership.store.stream(key_of(self._home / name)))
                partial.replace(self._scratch / name)
                return

    def _repeat(self, claim: Entry) -> None:
        is_tidy = False
        while not (self._has_ended.is_set() or self._ownership.is_lost()):
            is_due = time.monotonic() >= self._next_upload
            if self._try(self.send if is_due else self._ownership.confirm) and not is_tidy:
                with suppress(InputError):
                    self._remove_leftovers(claim)
                    is_tidy = True
            self._has_ended.wait(_INTERVAL_SECONDS)

    def _try(self, work: Callable[[], None]) -> bool:
        try:
            work()
        except (InputError, OSError) as error:
            if not self._ownership.is_lost():
                self._warn(error)
            return False
        return True

    def _warn(self, problem: object) -> None:
        _log.warning("The newest metrics and status are only in %s: %s", self._scratch, problem)

    def _remove_leftovers(self, claim: Entry) -> None:
        """Earlier jobs' unfinished saves and old records. A later job's are never touched."""
        store, ours = self._ownership.store, job_folder(claim.job)
        in_use = set(claim.checkpoints.values())
        leftovers = []
        for key in (each.key for each in store.objects(JOBS) if each.key < ours):
            parts = key.split("/")
            if parts[2:3] in ([FILES], [CHECKPOINTS]) and "/".join(parts[:4]) not in in_use:
                leftovers.append(key)
        store.try_to_delete(leftovers)
