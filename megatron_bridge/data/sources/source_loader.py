"""Opens one source of a recipe, as a token store, a stream or a Python dataset."""

import functools
import sys
from collections.abc import Callable, Mapping, Sequence, Sized
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from megatron_bridge.config.recipe import Recipe
from megatron_bridge.config.references import import_reference
from megatron_bridge.config.sections.base import keys_given
from megatron_bridge.config.sections.sources import (
    CHATS,
    GIVEN,
    HUB,
    PREFERENCES,
    Format,
    SourceConfig,
)
from megatron_bridge.data import formats
from megatron_bridge.data.cache import Cache
from megatron_bridge.data.cache.objects import fetch
from megatron_bridge.data.formats.base import DataShard
from megatron_bridge.data.formats.built_in import read_preferences
from megatron_bridge.data.records.chat_template import load_chat_template
from megatron_bridge.data.records.encoding import RULES, Encoder, RecordEncoder
from megatron_bridge.data.records.parsing import RecordParser
from megatron_bridge.data.records.preferences import PairEncoder
from megatron_bridge.data.records.released.encoding import ReleasedEncoder
from megatron_bridge.data.records.released.parsing import ReleasedRecordParser
from megatron_bridge.data.remote_file import RemoteFile
from megatron_bridge.data.sampling.packing import PackingRules
from megatron_bridge.data.sampling.streams import Stream
from megatron_bridge.data.sources.checks import FindFiles
from megatron_bridge.data.sources.shards import (
    dataset_shards,
    file_shard,
    has_trl_masks,
    holds_documents,
    is_hugging_face,
    remote_shard,
)
from megatron_bridge.data.stores.arrays import NumpyTokens, ZarrTokens
from megatron_bridge.data.stores.base import TokenStore, join
from megatron_bridge.data.stores.prepare import Announcer, Preparer
from megatron_bridge.data.tokenizers import Tokenizer
from megatron_bridge.errors import InputError
from megatron_bridge.seeds import generators_restored, seed_generators
from megatron_bridge.storage.hub_datasets import open_dataset

_CHATS_FILE = Path(formats.__file__).with_name("chats.jsonl")
_TOKEN_FORMATS = ("megatron", "numpy", "zarr")
_FEW_FILES = 16


class Documents(NamedTuple):
    """A source whose records are to be tokenised."""

    shards: Callable[[RecordEncoder], list[DataShard]]
    is_stream: bool = False
    prefers_whole: bool = False


@dataclass
class SourceLoader:
    record_rules: ClassVar[int] = RULES

    recipe: Recipe
    tokenizer: Tokenizer
    cache: Cache
    find_files: FindFiles
    datasets: Mapping[str, Any]
    workers: int

    def __post_init__(self) -> None:
        model = self.recipe.model
        self._config = config = self.recipe.data
        self.vocab_size = model.vocab_size or self.tokenizer.vocab_size
        shift = 0 if model.is_encoder else 1
        self.rules = PackingRules(model.seq_length, config.packing, config.too_long, shift)
        self._template = load_chat_template(config.chat_template, self.tokenizer)
        self._announcer = Announcer()

    def open(self, source: SourceConfig, may_stream: bool) -> TokenStore | Stream | Sized:
        """A map-style dataset whose items are samples already is returned as it is.

        Without `may_stream`, a stream is cached whole, so that evaluations are repeatable.
        """
        if not self.recipe.model.reads_tokens:
            return self._array_dataset(source)
        if source.kind == "files":
            format, files = self.find_files(source.path, source.format)
            if format in _TOKEN_FORMATS:
                self._refuse_as_pairs(source)
                return self._token_files(source, format, files)
            if format == "text" and self.recipe.model.is_encoder:
                raise InputError(
                    f"{source.path} is read as plain text, which does not say where a sequence "
                    "ends. Give FASTA or a table, or name the file's format, as in format: fasta."
                )
            documents = Documents(
                functools.partial(self._file_shards, source, format, files),
                is_stream=source.streaming,
                prefers_whole=format == "fasta",
            )
        elif source.kind == "builtin":
            documents = Documents(functools.partial(_built_in_shards, source.path))
        else:
            dataset = self._dataset(source)
            if isinstance(dataset, Sized) and not self._holds_documents(source, dataset):
                self._refuse_as_pairs(source)
                return dataset
            shards = functools.partial(dataset_shards, dataset, source)
            documents = Documents(shards, is_stream=not isinstance(dataset, Sized))
        return self._tokenize(source, documents, may_stream)

    def notes(self) -> list[str]:
        """Warnings about all the sources that were opened."""
        return []

    def _tokenize(
        self, source: SourceConfig, documents: Documents, may_stream: bool
    ) -> TokenStore | Stream:
        encoder = self._encoder(source)
        shards, whole = documents.shards(encoder), documents.prefers_whole
        if documents.is_stream and may_stream and source.max_records is None:
            return self._stream(shards, encoder, whole or self.recipe.model.is_encoder)
        preparer = Preparer(encoder, self.vocab_size, self.cache, self.workers, self._announcer)
        released = self._released_encoder(source)
        store = preparer.tokens(source.path, shards, source.max_records, released)
        if not store.length:
            raise InputError(f"{source.path} holds no text. Give a file with text in it.")
        store.prefers_whole_documents |= whole
        return store

    def _holds_documents(self, source: SourceConfig, dataset: Any) -> bool:
        return holds_documents(dataset) or has_trl_masks(dataset)

    def _refuse_as_pairs(self, source: SourceConfig) -> None:
        if self._config.pairs:
            raise InputError(
                f"{source.path} holds token ids, but the run trains on preference pairs. Give "
                "records with prompt, chosen and rejected, as text or as chats."
            )

    def _array_dataset(self, source: SourceConfig) -> Sized:
        dataset = None if source.kind in ("files", "builtin") else self._dataset(source)
        if not isinstance(dataset, Sized):
            raise InputError(
                "a model without model.seq_length reads no tokens. Set that, or give a Python "
                "dataset with a length, as in file.py:build."
            )
        return dataset

    def _parser(self, source: SourceConfig) -> RecordParser:
        config = self._config
        inherits = not keys_given(source, "text_field", "prompt_field", "completion_field")
        return RecordParser(
            text_field=source.text_field or config.text_field,
            prompt_field=config.prompt_field if inherits else source.prompt_field,
            completion_field=config.completion_field if inherits else source.completion_field,
            vocab_size=self.vocab_size,
        )

    def _encoder(self, source: SourceConfig) -> RecordEncoder:
        parser = self._parser(source)
        if self._config.pairs:
            return PairEncoder(self.tokenizer, self._template, parser)
        return Encoder(self.tokenizer, self._template, parser)

    def _released_encoder(self, source: SourceConfig) -> ReleasedEncoder:
        parser = ReleasedRecordParser(**asdict(self._parser(source)))
        return ReleasedEncoder(self.tokenizer, self._template, parser)

    def _file_shards(
        self,
        source: SourceConfig,
        format: Format,
        files: Sequence[Path | RemoteFile],
        encoder: RecordEncoder,
    ) -> list[DataShard]:
        check_now = source.streaming and len(files) <= _FEW_FILES
        return [
            file_shard(file, format, encoder, check_now)
            if isinstance(file, Path)
            else remote_shard(file, format, encoder, self.cache, source.streaming)
            for file in files
        ]

    def _token_files(
        self, source: SourceConfig, format: Format, files: Sequence[Path | RemoteFile]
    ) -> TokenStore:
        if source.streaming or source.max_records:
            raise InputError(
                f"{source.path} holds tokens, which are read where they lie. "
                "Remove streaming and max_records."
            )
        copies = fetch(self.cache, [file for file in files if isinstance(file, RemoteFile)])
        paths = copies or [file for file in files if isinstance(file, Path)]
        return join([self._token_file(source, format, path) for path in paths])

    def _token_file(self, source: SourceConfig, format: Format, path: Path) -> TokenStore:
        end = self.tokenizer.document_end[0] if self.tokenizer.document_end else None
        if format == "numpy":
            return NumpyTokens(path, self.vocab_size, end)
        if format == "zarr":
            field = source.text_field or self._config.text_field
            return ZarrTokens(path, self.vocab_size, end, field)
        from megatron_bridge.data.stores.indexed import IndexedTokens  # Megatron takes seconds

        return IndexedTokens(path, self.vocab_size)

    def _dataset(self, source: SourceConfig) -> Any:
        if source.kind == "hub":
            return open_dataset(
                source.path.removeprefix(HUB),
                subset=source.subset,
                split=source.split or "train",
                revision=source.revision,
                streaming=source.streaming,
            )
        if source.kind == "given":
            dataset = self.datasets[source.path.removeprefix(GIVEN)]
        elif callable(dataset := import_reference(source.path)):
            with generators_restored():
                seed_generators(0)  # every rank, and every resume, must build the same one
                dataset = dataset()
        is_map = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
        if isinstance(dataset, str | Mapping) or not (is_map or is_hugging_face(dataset)):
            raise InputError(
                f"{source.path} is a {type(dataset).__name__}. Give a dataset with __len__ and "
                "__getitem__, or a Hugging Face IterableDataset (see its from_generator)."
            )
        if is_map and not len(dataset):
            raise InputError(f"{source.path} is empty. Give a dataset with items in it.")
        return dataset

    def _stream(self, shards: list[DataShard], encoder: RecordEncoder, whole: bool) -> Stream:
        config = self._config
        whole_documents = config.whole_documents
        if whole and whole_documents is None:
            whole_documents = True
        readers = min(config.readers, len(shards))
        return Stream(
            shards,
            encoder,
            readers,
            config.shuffle_buffer,
            self.rules,
            whole_documents,
            bool(config.pairs),
        )


def _built_in_shards(name: str, encoder: RecordEncoder) -> list[DataShard]:
    if name not in (CHATS, PREFERENCES):
        return [DataShard(formats.read_python_text, [name, sys.version])]
    chats = file_shard(_CHATS_FILE, "jsonl", encoder)
    if name == CHATS:
        return [chats]
    return [DataShard(lambda: read_preferences(chats), [name, chats.version])]
