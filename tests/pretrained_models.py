"""Tiny random models of transformers', and ways to compare a run with them."""

import json

import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file
from support import Probe, prose
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from megatron_bridge import Hook, Recipe

VOCABULARY = 101
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 64,
    "bos_token_id": 0,
    "eos_token_id": 0,
}
GROUPED = SIZES | {"intermediate_size": 48, "num_key_value_heads": 2}
# Of a head's four frequencies, one is kept, one is blended and two are slowed.
_LLAMA_3 = {
    "rope_type": "llama3",
    "rope_theta": 100.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
_LINEAR = {"rope_type": "linear", "rope_theta": 100.0, "factor": 4.0}
CONFIGS = {
    "gpt2": ("gpt2", SIZES),
    "llama2": ("llama", SIZES | {"intermediate_size": 48, "rope_parameters": _LINEAR}),
    "llama3": ("llama", GROUPED | {"rope_parameters": _LLAMA_3, "tie_word_embeddings": True}),
    "mistral": ("mistral", GROUPED | {"sliding_window": 24, "head_dim": 6}),
    "qwen2": (
        "qwen2",
        GROUPED | {"use_sliding_window": True, "sliding_window": 16, "max_window_layers": 1},
    ),
    "qwen3": ("qwen3", GROUPED | {"head_dim": 16, "tie_word_embeddings": True}),
}


def save_model(name, folder, **options):
    """Norms and biases are random too, or a wrong mapping of them would not show.

    `name` is a key of `CONFIGS`, or a pair like its values.
    """
    model_type, fields = CONFIGS[name] if isinstance(name, str) else name
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **json.loads(json.dumps(fields)))
    model = transformers.AutoModelForCausalLM.from_config(config)
    for key, parameter in model.named_parameters():
        is_gain = parameter.ndim == 1 and key.endswith("weight")
        parameter.detach().normal_(float(is_gain), 0.25)
    for key, buffer in model.named_buffers():
        if key.endswith("e_score_correction_bias"):
            buffer.normal_(0, 0.25)
    model.save_pretrained(folder, **options)
    letters = ["<end>", "<|im_end|>", *sorted(set(prose(20_000).replace(" ", "Ġ")))]
    backend = Tokenizer(models.BPE({letter: n for n, letter in enumerate(letters)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(letters[:2])
    special = dict.fromkeys(["eos_token", "unk_token", "pad_token"], "<end>")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **special)
    tokenizer.save_pretrained(folder)
    return folder


def recipe_for(workspace, pretrained, *overrides):
    """Two steps of fine-tuning."""
    workspace.runs += 1
    values = {
        "run_dir": f"run{workspace.runs}",
        "device": "cpu",
        "model": {"pretrained": str(pretrained), "seq_length": 16},
        "data": {"train": "train.txt", "valid": workspace.text_of(4, "valid.txt").name},
        "train": {"train_iters": 2, "global_batch_size": 4, "micro_batch_size": 2},
        "optimizer": {"lr": 1e-2},
        "hooks": {"console": False},
    }
    file = workspace.write("fine-tune.yaml", json.dumps(values))
    return Recipe.load(file, {key: value for each in overrides for key, value in each.items()})


class Batches(Probe):
    """Keeps the first step's batches, and those of the evaluation of the live weights."""

    def on_loss_ready(self, event):
        if event.step == 1:
            self._keep("train", event.batch)

    def on_eval_batch_end(self, event):
        if event.weights == "live":
            self._keep("valid", event.batch)

    def _keep(self, split, batch):
        keys = ("tokens", "labels", "loss_mask", "position_ids")
        self._seen.append((split, [batch[key].tolist() for key in keys]))


class SkipUpdates(Hook):
    def on_gradients_ready(self, event):
        event.skip("the weights are to stay as they are")


def load(folder, **options):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True, **options
    )
    assert not report["missing_keys"]
    return model


@torch.no_grad()
def their_loss(model, seen, split):
    """Each document of a packed row is given to the model on its own."""
    total, count = 0.0, 0
    for batch in (batch for kind, batch in seen if kind == split):
        for tokens, labels, mask, positions in zip(*map(torch.tensor, batch), strict=True):
            documents = tokens.tensor_split((positions == 0).nonzero().flatten()[1:])
            logits = torch.cat([model(each[None]).logits[0] for each in documents])
            total += float((F.cross_entropy(logits, labels, reduction="none") * mask).sum())
            count += int(mask.sum())
    return total / count


def tensors_in(folder):
    return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


def edit_config(folder, **fields):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))
