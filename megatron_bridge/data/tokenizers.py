"""Text to token ids: plain bytes, or a Hugging Face tokenizer."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike

from megatron_bridge.config.errors import RecipeError


class Tokenizer(Protocol):
    vocab_size: int
    document_start: Sequence[int]
    document_end: Sequence[int]
    fingerprint: str
    """Changes whenever the ids of some text would."""

    def encode(self, texts: list[str]) -> Sequence[ArrayLike]:
        """The ids of each text, with no special token added."""


class ByteTokenizer:
    """UTF-8 bytes are ids 0 to 255, and 256 ends a document."""

    vocab_size = 257
    document_start: Sequence[int] = ()
    document_end: Sequence[int] = (256,)
    fingerprint = "bytes"

    def encode(self, texts: list[str]) -> Sequence[ArrayLike]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]


class HuggingFaceTokenizer:
    def __init__(self, name: str) -> None:
        self._tokenizer = tokenizer = _load_pretrained(name)
        vocabulary = tokenizer.get_vocab()
        self.vocab_size: int = max(vocabulary.values()) + 1
        first = tokenizer("a")["input_ids"][:1]
        starts = first[0] in (tokenizer.bos_token_id, tokenizer.cls_token_id) if first else False
        ends = [tokenizer.eos_token_id, tokenizer.sep_token_id]
        self.document_start: Sequence[int] = first if starts else []
        self.document_end: Sequence[int] = [end for end in ends if end is not None][:1]
        backend = getattr(tokenizer, "backend_tokenizer", None)
        rules = json.loads(backend.to_str()) if backend is not None else vocabulary
        described = json.dumps([rules, self.document_start, self.document_end], sort_keys=True)
        self.fingerprint = hashlib.sha256(described.encode()).hexdigest()

    def encode(self, texts: list[str]) -> Sequence[ArrayLike]:
        encoded = self._tokenizer(
            texts, add_special_tokens=False, return_attention_mask=False, verbose=False
        )
        ids: list[list[int]] = encoded["input_ids"]
        return ids


def _load_pretrained(name: str) -> Any:
    advice = "Give bytes, a Hugging Face id, or a folder that `save_pretrained` wrote."
    if Path(name).is_absolute() and not Path(name).is_dir():
        raise RecipeError(f"data.tokenizer: there is no folder {name}. {advice}")
    from transformers import AutoTokenizer  # takes seconds, so not before it is needed

    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # the hub, the files and the Rust core each raise their own kinds
        cause = str(error).strip().partition("\n")[0]
        raise RecipeError(f"data.tokenizer: cannot load {name} ({cause}). {advice}") from None
    if len(tokenizer.get_vocab()) <= len(tokenizer.all_special_ids):
        raise RecipeError(f"data.tokenizer: {name} holds no vocabulary. {advice}")
    return tokenizer


def load_tokenizer(name: str) -> Tokenizer:
    return ByteTokenizer() if name == "bytes" else HuggingFaceTokenizer(name)
