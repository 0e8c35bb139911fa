"""Finds the problems with a recipe's sources that show without reading their data."""

from collections.abc import Callable, Container, Iterator
from pathlib import Path

from megatron_bridge.config.sections.data import DataConfig
from megatron_bridge.config.sections.sources import GIVEN, Format
from megatron_bridge.data import formats
from megatron_bridge.errors import InputError

FindFiles = Callable[[str, Format | None], tuple[Format, list[Path]]]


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
