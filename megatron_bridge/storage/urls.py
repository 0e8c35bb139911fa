"""Tells a URL from a local path, since `pathlib` takes `s3://bucket` for a folder named `s3:`."""

import re
from pathlib import Path

from megatron_bridge.errors import InputError

# One slash is enough, because `Path` collapses the two. `::` chains fsspec's protocols.
_SCHEME = re.compile(r"\s*([a-z][\w+.-]+(?:::[\w+.-]+)*):/+", re.IGNORECASE)
_STORES = "s3", "gs", "az"


def is_url(given: object) -> bool:
    return bool(_SCHEME.match(str(given)))


def store_url(given: object) -> str:
    """In its usual spelling. It names a bucket and never a host, since it may be someone else's."""
    scheme = _SCHEME.match(str(given))
    assert scheme is not None
    name, rest = scheme[1].lower(), str(given)[scheme.end() :].strip().rstrip("/")
    if name not in _STORES:
        raise InputError(
            f"expected a local path, not a URL ({name}://...), unless it is s3://, gs:// or az://."
        )
    bucket, *parts = rest.split("/")
    if ":" in bucket or "@" in bucket or re.search(r"\?.*=", rest):
        raise InputError(
            f"this {name}:// URL holds credentials, a port or options. Give only the bucket and "
            "the path, and set the rest in environment variables, such as AWS_ENDPOINT_URL."
        )
    if not re.fullmatch(r"\w[\w.-]*", bucket, re.ASCII) or {"", ".", ".."} & set(parts):
        raise InputError(f"expected a URL such as {name}://bucket/folder, not {str(given)!r}.")
    return f"{name}://{rest}"


def refuse_urls(*paths: str | Path | None, error: type[InputError] = InputError) -> None:
    for path in paths:
        if scheme := _SCHEME.match(str(path)):
            # The rest is not quoted, since it may hold a password.
            raise error(
                f"expected a local path, not a URL ({scheme[1]}://...). Give a path on this "
                "machine's file system. Remote storage must be mounted or copied first."
            )
