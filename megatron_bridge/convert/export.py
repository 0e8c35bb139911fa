"""Exports a checkpoint. Bad input is refused before torch is imported."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from megatron_bridge.checkpoint.manifest import Manifest
from megatron_bridge.checkpoint.parts import open_checkpoint, run_folder_of
from megatron_bridge.convert.destination import check_destination, new_folder, write_json
from megatron_bridge.core.parameter_state import LIVE
from megatron_bridge.core.precision import DType
from megatron_bridge.core.run import ExportFormat
from megatron_bridge.errors import InputError, suggest
from megatron_bridge.storage.hub import GENERATION_CONFIG
from megatron_bridge.storage.links import refuse_links
from megatron_bridge.storage.locations import Location, as_given
from megatron_bridge.storage.urls import refuse_urls


@dataclass(frozen=True, kw_only=True)
class ExportRequest:
    """What to write, and where."""

    out: Path
    weights: str
    format: ExportFormat
    dtype: DType | None
    ignore_patches: bool
    tokenizer: str | Path | None = None
    run_dir: Path | None = None
    """Set for an export at the end of a run, which may replace that run's earlier export."""

    def check(self, states: Collection[str]) -> None:
        check_weights(self.weights, states)
        _check_choice("format", self.format, get_args(ExportFormat))
        if self.dtype is not None:
            _check_choice("dtype", self.dtype, get_args(DType))
        check_destination(self.out, self.run_dir)


def export_checkpoint(
    path: str | Location,
    out: str | Path,
    *,
    weights: str = LIVE,
    format: ExportFormat = "huggingface",
    dtype: DType | None = None,
    tokenizer: str | Path | None = None,
    ignore_patches: bool = False,
    trust_code: bool = False,
) -> Path:
    """Convert a checkpoint, or a run's newest, into the new folder `out`. Returns that folder.

    The format `huggingface` is the whole model for transformers, with its adapters merged in.
    `peft` is the LoRA adapter alone. `megatron` is the whole model as a `torch_dist` checkpoint.
    `weights` is `live` or a parameter state's name, such as `ema`. `dtype` defaults to the run's
    precision. `tokenizer` is the path of the run's tokenizer, if it has moved. Set `ignore_patches`
    if patched modules compute the same as the unpatched ones. `trust_code` lets the code run that
    came with a model from the hub.
    """
    refuse_urls(out, tokenizer)
    export = ExportRequest(
        out=Path(out).expanduser().absolute(),
        weights=weights,
        format=format,
        dtype=dtype,
        tokenizer=tokenizer,
        ignore_patches=ignore_patches,
    )
    path = as_given(path)
    if isinstance(run := run_folder_of(path), Path):
        refuse_links(export.out, run)
    write_export(*open_checkpoint(path), export, trust_code=trust_code)
    return export.out


def write_export(
    path: Location,
    manifest: Manifest,
    export: ExportRequest,
    on_progress: Callable[[], None] = lambda: None,
    *,
    trust_code: bool = False,
) -> None:
    export.check(manifest.parameter_states)
    from megatron_bridge.convert.huggingface.modules import write_module
    from megatron_bridge.convert.huggingface.peft import write_adapter
    from megatron_bridge.convert.huggingface.tokenizer import RunTokenizer
    from megatron_bridge.convert.huggingface.writing import write_model
    from megatron_bridge.convert.megatron.writing import write_megatron_checkpoint
    from megatron_bridge.convert.weights import StoredModel

    dtype = export.dtype or manifest.precision.dtype
    stored = StoredModel(path, manifest, export.weights, dtype, on_progress, trust_code)
    stored.contents.check(export.format, export.ignore_patches)
    if export.format == "megatron":
        with new_folder(export.out, export.run_dir) as out:
            write_megatron_checkpoint(stored.plain_weights(), stored.contents.model, out)
        return
    is_module = stored.contents.as_module is not None
    weight_map = None if is_module else stored.contents.weight_map(export.ignore_patches)
    tokenizer = RunTokenizer(manifest, export.tokenizer)
    with new_folder(export.out, export.run_dir) as out:
        if export.format == "peft":
            write_adapter(stored, weight_map, out)
        elif weight_map is None:
            write_module(stored, tokenizer.token_ids() if tokenizer.is_foreign else {}, out)
        else:
            write_model(
                stored.plain_weights(), weight_map, stored.dtype, tokenizer.token_ids(), out
            )
        tokenizer.write(out)
        if not stored.contents.model.is_encoder:
            write_json(out / GENERATION_CONFIG, tokenizer.generation_config())


def check_weights(weights: str, states: Collection[str]) -> None:
    if weights not in (known := [LIVE, *states]):
        raise InputError(f"the run has no weights called {weights!r}. {suggest(weights, known)}")


def _check_choice(option: str, given: str, choices: Collection[str]) -> None:
    if given not in choices:
        raise InputError(f"there is no {option} {given!r}. {suggest(str(given), choices)}")
