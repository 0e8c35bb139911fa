"""Removes passwords and tokens from a recipe's settings before they go to a tracker or report."""

import re
from collections.abc import Mapping
from typing import Any

_SECRET_NAME = re.compile(
    r"secret|passw(or)?d|passphrase|credential|(api|access|private)_?key|(access|auth)_?token\b"
    # These count only as a name's last word: `tokenizer` and `train_tokens` are not secrets.
    r"|(^|_)(key|token|pass|pwd|auth(orization)?|cookies?|webhook(_url)?|dsn|headers"
    r"|sig(nature)?)(_\d+|_value)?$"
)
_HARMLESS_NAME = re.compile(
    r"(^|_)((bos|eos|eod|pad|unk|sep|cls|mask|per)_token|(text|label|sort|metric)_key)$"
)
_SECRET_TEXT = re.compile(
    r"(?<=://)([^/\s:@]*:(?!\d+/)\S*|[^/\s]+)(?=@)"  # a user and password in an address
    r"|(?<=hooks\.slack\.com/)\S+|(?<=/api/webhooks/)\S+"
    r"|(?<=-u )[^\s:]+:\S+|\b(Bearer\s+\S+|Basic\s+[\w+/]{12,}=*)"
    r"|\b(hf_|gh[pousr]_|github_pat_|glpat-|sk-|xox\w-|wandb_v1_)[\w-]{20,}",
    re.IGNORECASE,
)
# `name=value` in a query, a connection string, a header or a command. The value is matched by a
# lookahead, since it may contain further assignments.
_ASSIGNMENT = re.compile(
    r"""(?<![\w-])(--[\w-]+[= ]|[\w-]+["']?(?: ?= ?|: ))(?=("[^"]*"|'[^']*'|[^\s&;]+))""",
)


def public_settings(values: Any, key: str = "") -> dict[str, Any]:
    """Flatten to dotted keys, dropping keys named like secrets and redacting the strings."""
    if values is None:
        return {}
    if isinstance(values, Mapping) and values:
        parts = [(str(name), value) for name, value in values.items() if not _is_secret(str(name))]
    elif isinstance(values, list | tuple) and not all(isinstance(v, int | float) for v in values):
        parts = [
            (str(index), value)
            for index, (before, value) in enumerate(zip(["", *values], values, strict=False))
            if not (isinstance(before, str) and before.startswith("--") and _is_secret(before))
        ]
    else:
        return {key: without_secrets(values) if isinstance(values, str) else values}
    flat: dict[str, Any] = {}
    for name, value in parts:
        flat |= public_settings(value, f"{key}.{without_secrets(name)}".removeprefix("."))
    return flat


def without_secrets(text: str) -> str:
    """Replace whatever looks like a password or a token with `***`."""
    text = _SECRET_TEXT.sub("***", text)
    public, end = "", 0
    for match in _ASSIGNMENT.finditer(text):
        if match.start() >= end and _is_secret(match[1].rstrip("\"'=: ")):
            public += f"{text[end : match.end()]}***"
            end = match.end(2)
    return public + text[end:]


def _is_secret(name: str) -> bool:
    words = re.sub(r"\W|(?<=[a-z])(?=[A-Z])", "_", name).lower()
    return bool(_SECRET_NAME.search(words)) and not _HARMLESS_NAME.search(words)
