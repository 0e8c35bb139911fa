"""Recognises passwords and tokens, and removes them from what is printed, tracked or reported."""

import re
from collections.abc import Mapping
from typing import Any

_SECRET_NAME = re.compile(
    r"secret|passw(or)?d|passphrase|credential|(api|access|private)_?key|(access|auth)_?token\b"
    # These count only as a name's last word: `tokenizer` and `train_tokens` are not secrets.
    r"|(^|_)(key|token|pass|pwd|auth(orization)?|cookies?|webhook(_url)?|dsn|headers"
    r"|sig(nature)?|pat|jwt|bearer)(_\d+|_value)?$"
)
_HARMLESS_NAME = re.compile(
    r"(^|_)((bos|eos|eod|pad|unk|sep|cls|mask|per)_token|(text|label|sort|metric)_key)$"
)
_SECRET_TEXT = re.compile(
    r"(?<=://)([^/\s:@]*+:(?!\d+/)\S{0,4096}|[^/\s]+)(?=@)"  # an address's user and password
    r"|(?<=hooks\.slack\.com/)\S+|(?<=/api/webhooks/)\S+"
    r"|(?<=-u )[^\s:]+:\S+|\b(Bearer\s+\S+|Basic\s+[\w+/]{12,}=*)"
    r"|\b(hf_|gh[pousr]_|github_pat_|glpat-|sk-|xox\w-|wandb_v1_)[\w-]{20,}",
    re.IGNORECASE,
)
# `name=value` in a query, a connection string, a header or a command. The value is matched apart,
# since it may contain further assignments.
_ASSIGNMENT = re.compile(r"""(?<![\w-])(--[\w-]+[= ]|[\w-]+["']?(?: ?= ?|: ))(?=[^\s&;])""")
_VALUE = re.compile(r"""'[^']*'|"[^"]*"|[^\s&;]+""")
_references_by_value: dict[str, str] = {}


def public_settings(values: Any, key: str = "") -> dict[str, Any]:
    """Flatten to dotted keys, dropping keys named like secrets and redacting the strings."""
    if values is None:
        return {}
    if isinstance(values, Mapping) and values:
        parts = [
            (str(name), value) for name, value in values.items() if not is_secret_name(str(name))
        ]
    elif isinstance(values, list | tuple) and not all(isinstance(v, int | float) for v in values):
        parts = [
            (str(index), value)
            for index, (before, value) in enumerate(zip(["", *values], values, strict=False))
            if not (isinstance(before, str) and before.startswith("--") and is_secret_name(before))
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
        if match.start() >= end and is_secret_name(match[1].rstrip("\"'=: ")):
            public += f"{text[end : match.end()]}***"
            end = next(_VALUE.finditer(text, match.end())).end()
    return masked(public + text[end:])


def mask_from_now_on(value: str, reference: str) -> None:
    """A value of a few characters is left alone: it would match numbers and words everywhere."""
    if len(value) >= 4 and value not in reference:
        for form in (value, repr(value)[1:-1]):
            _references_by_value[form] = reference


def masked(text: str) -> str:
    """Replace the value of each secret that this process has resolved with its reference."""
    known = dict(_references_by_value)
    values = sorted((value for value in known if value in text), key=len, reverse=True)
    if not values:
        return text
    return re.sub("|".join(map(re.escape, values)), lambda found: known[found[0]], text)


def is_secret_name(name: str) -> bool:
    words = re.sub(r"\W|(?<=[a-z])(?=[A-Z])", "_", name).lower()
    return bool(_SECRET_NAME.search(words)) and not _HARMLESS_NAME.search(words)
