"""A recipe's settings as they may be shown to others."""

import re
from collections.abc import Mapping
from typing import Any

# Whole words at a key's end, since `tokenizer` and `train_tokens` are no secrets.
_SECRET_KEY = re.compile(
    r"(^|[\W_])(api_?key|key|token|secrets?|pass(word|wd|phrase)?|credentials?|auth(orization)?"
    r"|cookie|webhook(_url)?|dsn|headers)$",
    re.IGNORECASE,
)
_SECRET_TEXT = re.compile(
    r"(?<=://)[^/\s]+(?=@)"  # a user and password in an address
    r"|(?<=[?&])[^\s]*(token|key|secret|sig|password|credential)[^\s=&]*=[^\s&]*"
    r"|\bBearer\s+\S+|\b(hf_|ghp_|sk-|xox\w-)[A-Za-z0-9_-]{20,}",
    re.IGNORECASE,
)


def public_settings(values: Any, key: str = "") -> dict[str, Any]:
    """Flat, by dotted keys. Those named like secrets are left out, and addresses lose theirs."""
    if _SECRET_KEY.search(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", key)) or values is None:
        return {}
    if isinstance(values, Mapping) and values:
        parts = list(values.items())
    elif isinstance(values, list | tuple) and not all(isinstance(v, int | float) for v in values):
        parts = list(enumerate(values))
    else:
        return {key: _SECRET_TEXT.sub("***", values) if isinstance(values, str) else values}
    flat: dict[str, Any] = {}
    for name, value in parts:
        flat |= public_settings(value, f"{key}.{name}" if key else str(name))
    return flat
