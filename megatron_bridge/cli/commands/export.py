"""megatron-hooks export"""

from pathlib import Path
from typing import Annotated

import typer

from megatron_bridge.cli.arguments import IgnorePatches, MovedTokenizer, RunOrCheckpoint, Weights
from megatron_bridge.cli.output import reporting
from megatron_bridge.core.precision import DType
from megatron_bridge.core.run import ExportFormat


def export(
    path: RunOrCheckpoint,
    out: Annotated[Path, typer.Argument(metavar="OUT", help="A new or empty folder.")],
    weights: Weights = "live",
    dtype: Annotated[DType | None, typer.Option(help="By default the run's precision.")] = None,
    format: Annotated[
        ExportFormat,
        typer.Option(help="peft is a LoRA adapter alone. The others have it merged in."),
    ] = "huggingface",
    tokenizer: MovedTokenizer = None,
    ignore_patches: IgnorePatches = False,
) -> None:
    """Write a checkpoint, or a run's newest, as a folder that transformers or peft loads."""
    from megatron_bridge.convert.export import export_checkpoint

    with reporting():
        written = export_checkpoint(
            path,
            out,
            weights=weights,
            format=format,
            dtype=dtype,
            tokenizer=tokenizer,
            ignore_patches=ignore_patches,
        )
        print(written)
