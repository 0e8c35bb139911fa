"""Objects under one URL of S3, GCS or Azure, through obstore, which also finds the credentials."""

import errno
import functools
import logging
import math
import operator
import os
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any
from urllib.parse import quote

from megatron_bridge.errors import InputError, RestartableError, install_command
from megatron_bridge.threads import in_thread

RETRY_SECONDS = "MEGATRON_HOOKS_RETRY_SECONDS"
_DEFAULT_RETRY_SECONDS = 180.0

_AWS_CREDENTIALS = (
    *("AWS_ACCESS_KEY_ID", "AWS_WEB_IDENTITY_TOKEN_FILE"),
    *("AWS_CONTAINER_CREDENTIALS_", "AWS_SKIP_SIGNATURE"),
)

_RANGE_BYTES = 32 << 20
_PART_BYTES = 8 << 20
_MOST_PARTS = 9000  # S3 allows 10,000
_PARTS_AT_ONCE = 4

_SILENT_SECONDS = 15.0

_log = logging.getLogger(__name__)
_first_user: int | None = None


class Unreachable(InputError):
    """A store cannot be used. That says nothing about its objects."""


class StoreError(Unreachable, RestartableError):
    """A request failed, after any retries."""


class Replaced(StoreError):
    """An object changed between two requests for its parts."""


@dataclass(frozen=True)
class StoredObject:
    key: str
    size: int
    etag: str | None


class ObjectStore:
    """Keys are relative to the URL. A missing object raises `FileNotFoundError`.

    A request that fails is retried for up to `patience` seconds, and then raises `StoreError`.
    """

    def __init__(self, url: str, patience: float | None = None) -> None:
        self.url = url
        self.patience = min(patience or math.inf, _retry_seconds())
        self._opened: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        """Without the client, which holds credentials."""
        return ObjectStore, (self.url, self.patience)

    def read(self, key: str) -> bytes:
        return bytes(self._request("read", key, lambda client: client.get(key).bytes()))

    def read_range(self, key: str, start: int, length: int) -> bytearray:
        return bytearray(self._range(key, start, start + length) if length else b"")

    def stream(self, key: str, etag: str | None = None) -> Iterator[memoryview]:
        """The object in pieces. Raises `Replaced` if it changes, or no longer has `etag`."""
        found = self.describe(key)
        for start in range(0, found.size, _RANGE_BYTES):  # one request would outlast its timeout
            stop = min(start + _RANGE_BYTES, found.size)
            yield memoryview(self._range(key, start, stop, etag or found.etag))

    def describe(self, key: str) -> StoredObject:
        return _described(self._request("read", key, lambda client: client.head(key)))

    def objects(self, folder: str = "") -> list[StoredObject]:
        """All the objects below a folder, at any depth, in the order of their keys."""
        found = self._request("list", folder, lambda client: client.list(folder or None).collect())
        return sorted(map(_described, found), key=lambda each: each.key)

    def names(self, folder: str = "") -> tuple[list[str], list[str]]:
        """The names of the objects directly in a folder, and those of its subfolders."""
        found = self._request("list", folder, lambda c: c.list_with_delimiter(folder or None))
        keys = [each["path"] for each in found["objects"]], found["common_prefixes"]
        files, folders = (sorted(key.rpartition("/")[2] for key in each) for each in keys)
        return files, folders

    def write(self, key: str, content: bytes | Path) -> None:
        size = len(content) if isinstance(content, bytes) else content.stat().st_size
        options = {"chunk_size": _part_bytes(size), "max_concurrency": _PARTS_AT_ONCE}
        self._request("write", key, lambda client: client.put(key, content, **options))

    def write_pieces(self, key: str, pieces: Iterable[Any], size: int) -> None:
        """Upload buffers of about `size` bytes in all, with only a few parts in memory at once."""

        def upload(client: Any) -> None:
            writer = _library(self.url).open_writer(
                client, key, buffer_size=_part_bytes(size), max_concurrency=_PARTS_AT_ONCE
            )
            for piece in pieces:
                for start in range(0, len(piece), _PART_BYTES):
                    writer.write(piece[start : start + _PART_BYTES])
            writer.close()

        self._request("write", key, upload)

    def create(self, key: str, content: bytes) -> bool:
        """Write only if there is no such object. Returns whether it now holds this content.

        The content must be unique to the caller: after a lost answer, it tells who came first.
        obstore cannot know that, and so does not repeat a create that timed out.
        """
        exists = _library(self.url).exceptions.AlreadyExistsError
        deadline = time.monotonic() + self.patience
        while True:
            try:
                self._request("write", key, lambda client: client.put(key, content, mode="create"))
                return True
            except StoreError as error:
                if isinstance(error.__cause__, exists):
                    with suppress(FileNotFoundError):  # S3 says so too of a create under way
                        return self.read(key) == content
                elif "status code" in str(error.__cause__):  # a refusal, and no timeout
                    raise
                if time.monotonic() > deadline:
                    raise
            time.sleep(self.patience / 1000)

    def delete(self, keys: Iterable[str]) -> None:
        """A missing object is no error."""
        for key in keys:
            with suppress(FileNotFoundError):
                self._request("delete", key, operator.methodcaller("delete", key))

    def try_to_delete(self, keys: list[str]) -> None:
        """In bulk, for objects that do no harm if they stay."""
        with suppress(FileNotFoundError, StoreError):
            self._request("delete", "", lambda client: client.delete(keys))

    def _range(self, key: str, start: int, stop: int, etag: str | None = None) -> Any:
        options = {"range": (start, stop)} | ({"if_match": etag} if etag else {})
        return self._request("read", key, lambda client: client.get(key, options=options).bytes())

    def _request(self, verb: str, key: str, send: Callable[[Any], Any]) -> Any:
        where = f"{self.url}/{key}".rstrip("/")
        obstore = _library(self.url)
        try:
            if self._opened is None:
                self._opened = self._open(obstore)
            return _interruptibly(functools.partial(send, self._opened), where)
        except InputError:
            raise
        except FileNotFoundError as error:
            if verb == "write" or "NoSuchBucket" in str(error):
                raise StoreError(_failure(verb, where, error)) from error
            raise FileNotFoundError(errno.ENOENT, "No such object", where) from None
        except obstore.exceptions.PreconditionError as error:
            raise Replaced(f"{where} was replaced while it was being read. Start again.") from error
        except (obstore.exceptions.BaseError, OSError, ValueError) as error:
            raise StoreError(_failure(verb, where, error)) from error

    def _open(self, obstore: Any) -> Any:
        if self.url.startswith("s3:") and _lacks_credentials_without_metadata():
            raise Unreachable(
                f"there are no credentials for {self.url}, and AWS_EC2_METADATA_DISABLED is set. "
                "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
            )
        patience = timedelta(seconds=self.patience)
        retries = {
            "max_retries": 1000,  # the time is the bound
            "retry_timeout": patience,
            "backoff": {"init_backoff": patience / 1000, "max_backoff": patience / 12},
        }
        # No `client_options`: they would replace those from the environment, such as a proxy.
        scheme, _, bucket, *path = self.url.split("/")
        url = "/".join([f"{scheme}//{bucket}", *map(quote, path)])  # or a # would end the path
        return obstore.store.from_url(url, retry_config=retries)


def _interruptibly(request: Callable[[], Any], where: str) -> Any:
    """obstore does not return for Ctrl-C, so the main thread only waits for it."""
    if threading.current_thread() is not threading.main_thread():
        return request()
    answer = in_thread("request", request)
    if not wait([answer], _SILENT_SECONDS).done:
        _log.warning("Still waiting for %s after %g s.", where, _SILENT_SECONDS)
    return answer.result()


@contextmanager
def suppress_unless_outage(*kinds: type[Exception]) -> Iterator[None]:
    """As `suppress`. But a store that does not answer says nothing about what it holds."""
    try:
        yield
    except Unreachable:
        raise
    except kinds:
        pass


def _library(url: str) -> Any:
    global _first_user
    try:
        import obstore.exceptions
        import obstore.store
    except ImportError:
        raise Unreachable(f"{url} needs obstore. Run: {install_command('remote')}") from None
    if _first_user not in (None, os.getpid()):  # its threads are gone, so a request would hang
        raise Unreachable(
            f"cannot reach {url} from a fork of a process that has used an object store. "
            "Start this process with multiprocessing's spawn or forkserver."
        )
    _first_user = os.getpid()
    return obstore


def _lacks_credentials_without_metadata() -> bool:
    """obstore does not know this variable of AWS's own tools."""
    is_disabled = os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true"
    return is_disabled and not any(name.startswith(_AWS_CREDENTIALS) for name in os.environ)


def _retry_seconds() -> float:
    written = os.environ.get(RETRY_SECONDS) or _DEFAULT_RETRY_SECONDS
    try:
        if 0 < (seconds := float(written)) <= 86400:
            return seconds
    except ValueError:
        pass
    raise Unreachable(f"{RETRY_SECONDS} is {written!r}. Give a number of seconds, up to 86400.")


def _part_bytes(size: int) -> int:
    return max(_PART_BYTES, math.ceil(size / _MOST_PARTS))


def _described(found: Any) -> StoredObject:
    return StoredObject(found["path"], found["size"], found["e_tag"])


def _failure(verb: str, where: str, error: Exception) -> str:
    """Of a server's answer only the code is quoted, since the rest may repeat a key's id."""
    text = str(error).partition("\n\nDebug source")[0]
    code = re.search(r"<Code>(\w+)</Code>", text)
    reason = re.sub(r"\?\S*", "", text.partition("<")[0].partition("\n")[0]).rstrip(": ")
    return (
        f"cannot {verb} {where}: {reason}{f' ({code[1]})' if code else ''}. "
        "Check the URL, the credentials and the network."
    )
