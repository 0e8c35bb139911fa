"""`RemoteFile`: one of a source's files that lies in an object store."""

from dataclasses import dataclass
from typing import Any

from megatron_bridge.storage.object_store import ObjectStore, StoredObject


@dataclass(frozen=True)
class RemoteFile:
    """The file as it was when it was listed. As text, it is its URL."""

    store: ObjectStore
    objects: tuple[StoredObject, ...]
    """The file, and then any that must lie beside it, as a .bin does beside its .idx."""

    def __str__(self) -> str:
        return f"{self.store.url}/{self.objects[0].key}"

    @property
    def name(self) -> str:
        return str(self).rpartition("/")[2]

    @property
    def version(self) -> list[Any]:
        return [[f"{self.store.url}/{each.key}", each.size, each.etag] for each in self.objects]
