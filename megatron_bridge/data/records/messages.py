"""Chat messages as data sets spell them, brought to the form that templates read."""

import json
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from megatron_bridge.errors import InputError, suggest

Message = dict[str, Any]

_SHAPE = 'Give a list such as [{"role": "user", "content": "..."}, {"role": "assistant", ...}].'
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"} | {
    role: role for role in ("system", "user", "assistant", "tool")
}
_SURROGATE = re.compile("[\ud800-\udfff]")


def mend_text(text: str) -> str:
    """Scraped text has emoji that were cut in half, which no tokenizer accepts."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def is_list(value: object) -> bool:
    return isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim > 0)


def read_list(value: Any, field: str, advice: str) -> Any:
    """A field's list, which a table's cell holds as JSON. An empty cell is an empty list."""
    if isinstance(value, str):
        try:
            value = json.loads(value, strict=False) if value.strip() else None
        except (RecursionError, ValueError) as error:
            raise InputError(
                f"the field {field!r} holds text that is not JSON ({error}). {advice}"
            ) from None
    if value is None:
        return []
    if not is_list(value):
        raise InputError(f"the field {field!r} holds {type(value).__name__}, not a list. {advice}")
    return value


def read_messages(value: Any, field: str) -> list[Message]:
    return [
        _read_message(message, f"message {number} of {field!r}")
        for number, message in enumerate(read_list(value, field, _SHAPE), 1)
    ]


def read_tools(value: Any) -> list[dict[str, Any]] | None:
    advice = "Give a list of JSON schemas."
    tools = _plain(read_list(value, "tools", advice))
    if not all(isinstance(tool, dict) for tool in tools):
        raise InputError(f"the field 'tools' holds something other than objects. {advice}")
    return tools or None


def _read_message(given: object, name: str) -> Message:
    if not isinstance(given, Mapping):
        raise InputError(f"{name} is {type(given).__name__}, not an object. {_SHAPE}")
    # A table gives every message the keys of all the others, as nulls.
    message = {key: _plain(value) for key, value in given.items() if value is not None}
    if "role" not in message and "from" in message:
        speaker = str(message.pop("from"))
        if speaker not in _SHAREGPT_ROLES:
            raise InputError(f"{name} is from {speaker!r}. {suggest(speaker, _SHAREGPT_ROLES)}")
        message["role"] = speaker
        if "value" in message:
            message["content"] = message.pop("value")
    if not isinstance(message.get("role"), str):
        raise InputError(f"{name} has no role. {_SHAPE}")
    message["role"] = _SHAREGPT_ROLES.get(message["role"], message["role"])
    if not message.get("tool_calls"):
        message.pop("tool_calls", None)  # some templates ask only whether the key is there
    if "content" in message:
        message["content"] = _text_of(message["content"], name)
    elif "tool_calls" not in message:
        raise InputError(f"{name} has no content. {_SHAPE}")
    return message


def _text_of(content: Any, name: str) -> str:
    texts = []
    for part in content if isinstance(content, list) else [content]:
        is_text_part = isinstance(part, dict) and part.get("type") in ("text", None)
        text = part.get("text") if is_text_part else part
        if not isinstance(text, str):
            raise InputError(
                f"{name} has content that is not text. "
                'Give a string, or parts such as {"type": "text", "text": "..."}.'
            )
        texts.append(text)
    return "".join(texts)


def _plain(value: Any) -> Any:
    if isinstance(value, str):
        return mend_text(value)
    if isinstance(value, Mapping):
        return {_plain(key): _plain(each) for key, each in value.items()}
    return [_plain(each) for each in value] if is_list(value) else value
