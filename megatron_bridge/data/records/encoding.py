"""Tokenises records, and computes their loss masks."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import astuple
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from megatron_bridge.data.formats.base import DataRecord
from megatron_bridge.data.records.assistant_mask import AssistantMasker, Rendered
from megatron_bridge.data.records.chat_template import ChatTemplate, load_chat_template
from megatron_bridge.data.records.parsing import (
    ParsedRecord,
    PromptCompletion,
    RecordParser,
    TokenIds,
)
from megatron_bridge.data.tokenizers import ByteTokenizer, LocatedTokens, Tokenizer
from megatron_bridge.errors import InputError

RULES = 2
"""Raise this when a change of the code changes some record's token ids or loss mask."""


class Encoded(NamedTuple):
    ids: NDArray[np.uint32]
    trained: NDArray[np.bool_] | None
    """For each token, whether it counts towards the loss as a label. None if all do."""
    ends_document: bool
    where: str


class _Text(NamedTuple):
    text: str
    starts_document: bool
    ends_document: bool
    where: str


class _Conversation(NamedTuple):
    rendered: Rendered
    templated: bool
    where: str


class Encoder:
    def __init__(
        self, tokenizer: Tokenizer, template: ChatTemplate | None, parser: RecordParser
    ) -> None:
        self._tokenizer = tokenizer
        self._parser = parser
        self._start = np.array(tokenizer.document_start, np.uint32)
        self._end = np.array(tokenizer.document_end, np.uint32)
        self._pairs_are_chats = template is not None
        if template is None and isinstance(tokenizer, ByteTokenizer):
            template = load_chat_template("chatml", tokenizer)
        self._masker = AssistantMasker(template, tokenizer.added_tokens) if template else None
        self.wanted = parser.wanted
        """The fields that may be read, in order of preference."""
        chats = [self._pairs_are_chats, astuple(template) if template else None]
        rules = [RULES, tokenizer.fingerprint, astuple(parser), chats]
        self.fingerprint = hashlib.sha256(json.dumps(rules, sort_keys=True).encode()).hexdigest()
        """Changes whenever some record's token ids or loss mask could."""

    def encode(self, records: Sequence[DataRecord], continues: bool = False) -> list[Encoded]:
        """Empty documents are left out. With `continues`, the first record starts mid-document."""
        prepared = []
        for record in records:
            try:
                each = self._prepare(self._parser.read(record.content), record, continues)
            except InputError as error:
                raise InputError(f"{record.where}: {error}") from None
            if each is not None:
                prepared.append(each)
            continues = not record.ends_document
        texts = [each.text for each in prepared if isinstance(each, _Text)]
        ids = iter(self._tokenizer.encode(texts) if texts else ())
        located = iter(self._locate([each for each in prepared if isinstance(each, _Conversation)]))
        encoded = []
        for each in prepared:
            if isinstance(each, _Text):
                each = self._finish_text(each, next(ids))
            elif isinstance(each, _Conversation):
                each = self._finish_conversation(each, next(located))
            encoded.append(each)
        return encoded

    def _prepare(
        self, shape: ParsedRecord, record: DataRecord, continues: bool
    ) -> _Text | _Conversation | Encoded | None:
        if isinstance(shape, str):
            if record.ends_document and not continues and (not shape or shape.isspace()):
                return None
            return _Text(shape, not continues, record.ends_document, record.where)
        if isinstance(shape, TokenIds):
            return Encoded(shape.ids, shape.trained, record.ends_document, record.where)
        if isinstance(shape, PromptCompletion) and not self._pairs_are_chats:
            text = shape.prompt + shape.completion
            joined = Rendered(text, [(len(shape.prompt), len(text))], left_open=True)
            return _Conversation(joined, False, record.where)
        if self._masker is None:
            raise InputError(
                "these are chat messages, but there is no chat template. Set data.chat_template "
                "to plain, chatml, a Jinja file, or a tokenizer that has one."
            )
        chat = shape.as_chat() if isinstance(shape, PromptCompletion) else shape
        return _Conversation(self._masker.render(chat), True, record.where)

    def _locate(self, conversations: list[_Conversation]) -> list[LocatedTokens]:
        texts = [each.rendered.text for each in conversations]
        try:
            return self._tokenizer.locate(texts) if texts else []
        except InputError as error:
            raise InputError(f"{conversations[0].where}: {error}") from None

    def _finish_text(self, text: _Text, ids: ArrayLike) -> Encoded:
        start = self._start if text.starts_document else self._start[:0]
        end = self._end if text.ends_document else self._end[:0]
        whole = np.concatenate([start, np.asarray(ids, np.uint32), end])
        return Encoded(whole, None, text.ends_document, text.where)

    def _finish_conversation(self, conversation: _Conversation, tokens: LocatedTokens) -> Encoded:
        text, answers, left_open = conversation.rendered
        trained = np.zeros(len(tokens.ids), np.bool_)
        for first, last in answers:
            if first < last:
                trained |= (tokens.ends > first) & (tokens.starts < last)
        start, end = self._start, self._end
        if conversation.templated:
            start = start[:0]  # the template writes its own
            visible = tokens.ids[tokens.starts < len(text.rstrip())]
            if np.array_equal(visible[-1:], end):
                end = end[:0]
        ids = np.concatenate([start, tokens.ids, end])
        before, after = np.zeros(len(start), np.bool_), np.full(len(end), left_open)
        return Encoded(ids, np.concatenate([before, trained, after]), True, conversation.where)
