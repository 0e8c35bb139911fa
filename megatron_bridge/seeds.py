"""Random streams are derived, never shared, so that nothing one of them does can move another."""

import hashlib


def derive_seed(*parts: int | str) -> int:
    """A 62-bit seed that depends only on `parts`, on every machine and in every release."""
    digest = hashlib.blake2b("/".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 2
