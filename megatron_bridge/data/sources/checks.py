"""Finds the problems with a recipe's sources that show without reading their data."""

from collections.abc import Callable, Container, Iterator

from megatron_bridge.config.sections.data import DataConfig
from megatron_bridge.config.sections.model import ModelConfig
from megatron_bridge.config.sections.sources import GIVEN, Format
from megatron_bridge.data import formats
from megatron_bridge.errors import InputError

FindFiles = Callable[[str, Format | None], formats.Found]


def source_problems(
    config: DataConfig, datasets: Container[str], find_files: FindFiles = formats.find_files
) -> Iterator[str]:
    for split, sources in config.sources.items():
        for index, source in enumerate(sources):
            key = config.key_of(split, index)
            name = source.path.removeprefix(GIVEN)
            if source.kind == "given" and name not in datasets:
                yield f"{key}: give that dataset, as in Trainer(..., datasets={{{name!r}: ...}})."
            elif source.kind == "files":
                try:
                    find_files(source.path, source.format)
                except InputError as error:
                    yield f"{key}: {error}"


def pair_problems(config: DataConfig, model: ModelConfig) -> Iterator[str]:
    """The settings that cannot go with `data.pairs`."""
    if model.is_encoder or not model.reads_tokens:
        yield "data.pairs: preference pairs, as for DPO, need a causal language model."
    if config.packing:
        yield "data.packing: each answer of a preference pair has its own row. Set it to false."
    if config.whole_documents is False:
        yield "data.whole_documents: a preference pair is always whole. Remove it."
    if config.too_long == "divide":
        yield "data.too_long: a preference pair cannot be divided. Choose truncate or drop."
    sections = [config, *(source for sources in config.sources.values() for source in sources)]
    for key, usual in {"text_field": "text", "completion_field": None}.items():
        if any(getattr(section, key) not in (None, usual) for section in sections):
            yield f"data.{key}: a pair's answers are read from chosen and rejected. Remove it."
