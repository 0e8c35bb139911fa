"""The on-disk cache of tokens and packed samples."""

from megatron_bridge.data.cache.checksums import EntryFiles
from megatron_bridge.data.cache.entries import Cache, CacheEntry, CacheJob, CacheWriteError

__all__ = ["Cache", "CacheEntry", "CacheJob", "CacheWriteError", "EntryFiles"]
