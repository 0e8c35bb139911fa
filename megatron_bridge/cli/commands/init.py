"""`init`: writes a starter recipe."""

import json
import re
import shlex
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from megatron_bridge.config.options import hub_id_or_path
from megatron_bridge.errors import InputError

_DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M"

_PRETRAINING = """\
# Pretrains a small Llama. It runs unedited, even on a CPU.
# Paths are relative to this file. Any key can be overridden on the command line: optimizer.lr=1e-3
run_dir: <run_dir>
model:
  family: llama                 # or gpt, qwen3, gemma3, mixtral, ...
  num_layers: 4
  hidden_size: 128
  num_attention_heads: 4
  num_query_groups: 2           # key/value heads, for grouped-query attention (GQA)
  seq_length: 128
data:
  tokenizer: bytes              # or a Hugging Face id or folder
  train: builtin:python         # your file, folder, glob or hf:NAME, or a list of {path, weight}
  split: [98, 2]                # the ratio of training to validation data
train:
  train_iters: 200              # or train_samples, train_tokens (2B) or train_epochs
  global_batch_size: 16         # samples per step, over all ranks and gradient accumulation
  micro_batch_size: 4           # samples per forward pass: affects speed and memory, not the result
optimizer: {lr: 3e-3, min_lr: 3e-4, weight_decay: 0.1}
scheduler: {lr_decay_style: cosine, lr_warmup_fraction: 0.1}
parallel: {tp: 1, pp: 1}        # tensor and pipeline parallelism; the rest is data parallelism
hooks:
  evaluation: {every: 50, samples: 128}
  checkpoint: {every: 30 min, keep: 3}    # run the same command again to resume
  # mixed_precision: {dtype: bf16}        # on a GPU
  # ema: {decay: 0.999}
"""

_FINE_TUNING = """\
# Supervised fine-tuning (SFT) of a pretrained model, with LoRA. Replace ??? with your data's path.
# Paths are relative to this file. Any key can be overridden on the command line: optimizer.lr=1e-4
run_dir: <run_dir>
model:
  # A Hugging Face id or folder. The model's sizes and tokenizer come from there too.
  pretrained: <model>
  seq_length: 512
data:
  train: ???                    # text, or JSON Lines of chats or of prompts and completions
  split: [95, 5]                # the ratio of training to validation data
  # chat_template: plain        # for chats, if the tokenizer has no template of its own
  # packing: true               # sequence packing: several documents per sample, instead of padding
train:
  train_epochs: 3               # or train_iters, train_samples or train_tokens
  global_batch_size: 8          # samples per step, over all ranks and gradient accumulation
  micro_batch_size: 1           # samples per forward pass: affects speed and memory, not the result
optimizer: {lr: 2e-4, weight_decay: 0}    # without LoRA, try 2e-5
scheduler: {lr_decay_style: cosine, lr_warmup_fraction: 0.05}
parallel: {tp: 1, pp: 1}        # tensor and pipeline parallelism; the rest is data parallelism
hooks:
  lora: {rank: 16, alpha: 32}   # remove it for full fine-tuning, or train only some weights with:
  # finetune: {freeze: ["*"], train: ["*.mlp.*"]}
  export: {}                    # writes a Hugging Face model folder at the end
  evaluation: {every: 1 epoch}
  checkpoint: {every: 30 min, keep: 2}    # run the same command again to resume
  # mixed_precision: {dtype: bf16}        # on a GPU
"""


class InitCommand(TyperCommand):
    """Supplies the default model after a bare `--finetune`, as Typer has no optional values."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if "--finetune" in args:
            at = args.index("--finetune") + 1
            if at == len(args) or re.search(r"^-|\.ya?ml$", args[at]):
                args = [*args[:at], _DEFAULT_MODEL, *args[at:]]
        return super().parse_args(ctx, args)


def init(
    file: Annotated[Path, typer.Argument(help="The recipe file to create.")] = Path("recipe.yaml"),
    finetune: Annotated[
        str | None,
        typer.Option(
            metavar="[MODEL]",
            help=f"Fine-tune this Hugging Face id or folder. By default {_DEFAULT_MODEL}.",
        ),
    ] = None,
) -> None:
    """Write a commented starter recipe, for pretraining or for fine-tuning (SFT with LoRA)."""
    text = _PRETRAINING
    if finetune is not None:
        text = _FINE_TUNING.replace("<model>", _scalar(hub_id_or_path(finetune)))
    _write_new(file, text.replace("<run_dir>", _scalar(f"runs/{file.stem}")))
    name = shlex.quote(str(file))
    print(f"Wrote {file}. {'Next' if finetune is None else 'Fill in data.train, and then'}:")
    print(f"  megatron-hooks check {name}\n  megatron-hooks train {name}")


def _scalar(text: str) -> str:
    is_plain = re.fullmatch(r"[\w./-]*/[\w./-]*", text)
    return text if is_plain else json.dumps(text.replace("${", "\\${"), ensure_ascii=False)


def _write_new(file: Path, text: str) -> None:
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("x", encoding="utf-8") as out:
            out.write(text)
    except FileExistsError as error:
        raise InputError(f"{error.filename} exists. Remove it, or name another file.") from None
    except OSError as error:
        raise InputError(f"cannot write {file}: {error.strerror}. Name another file.") from None
