"""Whether a recipe's data can be opened at once: on this machine, and prepared or small."""

from contextlib import suppress

from megatron_bridge.config.errors import InputError
from megatron_bridge.config.recipe import Recipe
from megatron_bridge.config.sections import Split
from megatron_bridge.config.sources import SourceConfig
from megatron_bridge.data.cache import Cache, Entry, Job
from megatron_bridge.data.corpus import Cutter
from megatron_bridge.data.formats import find_files
from megatron_bridge.data.sources import Opener
from megatron_bridge.data.tokenizers import Tokenizer

SMALL_BYTES = 1 << 24

_KINDS = {
    "hub": "may have to be downloaded",
    "given": "is given in Python",
    "code": "is built by your code",
}


class _NotPrepared(Exception):
    pass


class _ReadOnlyCache(Cache):
    def _make(self, job: Job, patience: float) -> Entry:
        raise _NotPrepared


def obstacles(recipe: Recipe, tokenizer: Tokenizer) -> list[str]:
    """A sentence for each source that is not at hand. Tokenises nothing, and writes nothing."""
    config, found = recipe.data, []
    in_run_folder = Cache(config.cache_dir).folder.is_relative_to(recipe.run_dir)
    allowance = 0 if in_run_folder else SMALL_BYTES
    for split, sources in config.sources.items():
        for index, source in enumerate(sources):
            key = config.key_of(split, index)
            if source.kind in _KINDS:
                found.append(f"{key}: {source.path} {_KINDS[source.kind]}.")
                continue
            try:
                size = _bytes_of(source)
            except InputError as error:
                found.append(f"{key}: {error}")
                continue
            if size <= allowance:
                allowance -= size
            elif not _is_prepared(recipe, tokenizer, split, source):
                found.append(f"{key}: {source.path} is not prepared (megatron-hooks prepare).")
    return found


def _bytes_of(source: SourceConfig) -> int:
    if source.kind == "builtin":
        return 1
    format, files = find_files(source.path, source.format)
    if format == "megatron":
        raise InputError(f"{source.path} is read by Megatron, which takes a while to import.")
    # An array of Zarr's is a folder, of any size.
    return sum(SMALL_BYTES + 1 if file.is_dir() else file.stat().st_size for file in files)


def _is_prepared(recipe: Recipe, tokenizer: Tokenizer, split: Split, source: SourceConfig) -> bool:
    vocab_size = recipe.model.vocab_size or tokenizer.vocab_size
    opener = Opener(
        recipe.data,
        tokenizer,
        seq_length=recipe.model.seq_length,
        vocab_size=vocab_size,
        datasets={},
        workers=1,
        masks=recipe.model.is_encoder,
    )
    opener.cache = _ReadOnlyCache(recipe.data.cache_dir)
    shares: dict[Split, float] = recipe.data.shares if split == "train" else {split: 1.0}
    try:
        with suppress(InputError):  # opening the corpus reports it, under its key
            list(Cutter(recipe, opener, vocab_size, source, "", shares, []).parts(split == "train"))
    except _NotPrepared:
        return False
    return True
