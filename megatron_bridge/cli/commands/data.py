"""`prepare` and `data`: tokenise a recipe's data, or show the batch of one step."""

import dataclasses
import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from megatron_bridge.cli.arguments import Overrides, RecipeName, TrustCode
from megatron_bridge.errors import InputError
from megatron_bridge.notices import as_plain_text

if TYPE_CHECKING:
    from megatron_bridge.data.sources.corpus import Corpus
    from megatron_bridge.data.stores.base import TokenStore
    from megatron_bridge.planning.replay import SeenSample


def prepare(
    recipe: RecipeName,
    overrides: Overrides = None,
    workers: Annotated[
        int | None, typer.Option(min=1, help="Tokeniser processes. By default one per core.")
    ] = None,
    check: Annotated[
        bool,
        typer.Option(
            "--check", help="Also read all the data: repair the token cache, and check all ids."
        ),
    ] = False,
    megatron: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="Also write each source as Megatron .bin/.idx files."),
    ] = None,
) -> None:
    """Preprocess (tokenise) a recipe's data ahead of training, and print each source's size."""
    from megatron_bridge.data.workers import usable_cores
    from megatron_bridge.planning.plan import open_data

    checked, corpus = open_data(recipe, overrides or (), workers or usable_cores())
    for split, parts in corpus.splits.items():
        for part in parts:
            size = "streamed" if part.size is None else f"{part.size:,} samples"
            print(f"{split:<5}  {part.name}: {size}")
    _warn(corpus)
    stores = {
        f"{split}_{part.name}": part.store
        for split in checked.data.sources
        for part in corpus.splits[split]
    }
    if check:
        corpus.check()
    if megatron is not None:
        _write_indexed(stores, corpus, megatron)


def _warn(corpus: "Corpus") -> None:
    for note in corpus.notes:
        print(as_plain_text(f"warning: {note}"), file=sys.stderr)


def _write_indexed(stores: "dict[str, TokenStore | None]", corpus: "Corpus", folder: Path) -> None:
    for name, store in stores.items():
        if store is None:
            raise InputError(f"{name} is a stream or a dataset of samples. Leave it out to write.")
        if taken := [p for p in (folder / f"{name}.bin", folder / f"{name}.idx") if p.exists()]:
            raise InputError(f"{taken[0]} exists. Remove it, or give --megatron another folder.")
    from megatron_bridge.data.stores.indexed import write_indexed

    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, store in stores.items():
            assert store is not None
            write_indexed(store, folder / name, corpus.vocab_size)
            print(f"wrote {folder / name}.bin and .idx: {store.length:,} tokens")
    except OSError as error:
        raise InputError(f"cannot write in {folder} ({error}). Choose another folder.") from None


def data(
    recipe: Annotated[str, typer.Argument(help="A YAML file, a bundled recipe, or a run.")],
    overrides: Overrides = None,
    step: Annotated[int, typer.Option(min=1, help="The training step, counted from 1.")] = 1,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print one JSON line per sample, with token ids.")
    ] = False,
    trust_code: TrustCode = False,
) -> None:
    """Print the decoded batch of one training step, with the source of each document.

    Text between ⟦ and ⟧ is excluded by the loss mask. For a masked language model, the tokens to
    predict are between [ and ], and --json shows the masked input that the model gets.
    """
    from megatron_bridge.config.recipe import Recipe
    from megatron_bridge.data.sources.corpus import open_corpus
    from megatron_bridge.planning.from_checkpoint.record_rules import released_splits
    from megatron_bridge.planning.loss_setup import with_pairs
    from megatron_bridge.planning.replay import samples_of_step
    from megatron_bridge.planning.trust import data_recipe
    from megatron_bridge.storage.locations import as_given
    from megatron_bridge.storage.urls import is_url

    if is_url(recipe) or (Path(recipe) / "recipe.yaml").is_file():
        loaded = data_recipe(as_given(recipe), overrides or (), trust_code)
    else:
        loaded = with_pairs(Recipe.load(recipe, overrides or ()))
    corpus = open_corpus(loaded, released=released_splits(loaded))
    _warn(corpus)
    for row, sample in enumerate(samples_of_step(loaded, corpus, step)):
        if as_json:
            print(json.dumps(dataclasses.asdict(sample)))
        else:
            print(_as_text(row, sample, loaded.model.is_encoder))


def _as_text(row: int, sample: "SeenSample", is_masked: bool) -> str:
    lines = [f"row {row}: sample {sample.sample_id}, from {sample.source}"]
    context, predicted = ("{}", "[{}]") if is_masked else ("⟦{}⟧", "{}")
    for document in sample.documents:
        text = "".join(
            (predicted if trained else context).format(each) for each, trained in document.passages
        )
        lines += [f"  {origin}" for origin in document.origins]
        lines += [f"    | {line}" for line in text.split("\n")]
    return as_plain_text("\n".join(lines))
