"""Tells a URL from a local path, since `pathlib` takes `s3://bucket` for a folder named `s3:`."""

import re
from pathlib import Path

from megatron_bridge.errors import InputError

# One slash is enough, because `Path` collapses the two. `::` chains fsspec's protocols.
_SCHEME = re.compile(r"\s*([a-z][\w+.-]+(?:::[\w+.-]+)*):/+", re.IGNORECASE)


def refuse_urls(*paths: str | Path | None, error: type[InputError] = InputError) -> None:
    for path in paths:
        if scheme := _SCHEME.match(str(path)):
            # The rest is not quoted, since it may hold a password.
            raise error(
                f"expected a local path, not a URL ({scheme[1]}://...). Give a path on this "
                "machine's file system. Remote storage must be mounted or copied first."
            )
