"""megatron-hooks export"""

from pathlib import Path
from typing import Annotated

import typer

from megatron_bridge.cli.arguments import IgnorePatches, MovedTokenizer, RunOrCheckpoint, Weights
from megatron_bridge.cli.output import as_plain_text, reporting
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


def generate(
    path: RunOrCheckpoint,
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", help="The text to continue.")],
    max_tokens: Annotated[int, typer.Option(min=1, help="How many to add, at most.")] = 128,
    temperature: Annotated[float, typer.Option(min=0, help="0 takes the likeliest token.")] = 1.0,
    top_p: Annotated[float, typer.Option(help="Draw from this much of the probability.")] = 1.0,
    seed: Annotated[int, typer.Option(min=0, max=2**63 - 1, help="Of the draws.")] = 0,
    weights: Weights = "live",
    chat: Annotated[
        bool, typer.Option("--chat", help="Answer the prompt, through the run's chat template.")
    ] = False,
    tokenizer: MovedTokenizer = None,
    ignore_patches: IgnorePatches = False,
) -> None:
    """Sample text from a checkpoint, or from a run's newest."""
    from megatron_bridge.convert.generation import generate_text

    with reporting():
        text = generate_text(
            path,
            prompt,
            max_tokens=max_tokens,
            temperature=temperature,
            top_p=top_p,
            seed=seed,
            weights=weights,
            chat=chat,
            tokenizer=tokenizer,
            ignore_patches=ignore_patches,
        )
        print(as_plain_text(text if chat else prompt + text))
