"""megatron-hooks export"""

from pathlib import Path
from typing import Annotated

import typer

from megatron_bridge.cli.arguments import RunOrCheckpoint
from megatron_bridge.cli.reporting import reporting
from megatron_bridge.core.precision import DType
from megatron_bridge.core.run import ExportFormat

Weights = Annotated[str, typer.Option(help="live, or a name such as ema.")]
MovedTokenizer = Annotated[
    str | None, typer.Option(help="Where the run's tokenizer is, if it has moved.")
]
IgnorePatches = Annotated[
    bool, typer.Option("--ignore-patches", help="Patched modules compute what plain ones do.")
]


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
    from megatron_bridge.checkpoint.export.exporting import export_checkpoint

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
