"""megatron-hooks generate"""

from typing import Annotated

import typer

from megatron_bridge.cli.arguments import IgnorePatches, MovedTokenizer, RunOrCheckpoint, Weights
from megatron_bridge.cli.output import reporting
from megatron_bridge.cli.terminal import as_plain_text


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
