"""A tiny model of each family with all its traits in play, and the comparison of its gradients."""

import functools
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from pretrained_models import GROUPED, SIZES, Batches, load, recipe_for, tensors_in
from support import documents, json_lines

from megatron_bridge.models.weight_map import WeightMap

TOLERANCE = 1e-4
# Of a head's four frequencies, one is kept, one or two are blended, and the others are slowed.
YARN = {
    "rope_type": "yarn",
    "rope_theta": 100.0,
    "factor": 4.0,
    "original_max_position_embeddings": 16,
    "beta_fast": 2.0,
    "beta_slow": 0.2,
}
_DENSE = GROUPED | {"pad_token_id": None}
_WINDOW = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
_SWITCHED_WINDOW = _WINDOW | {"use_sliding_window": True}
_GEMMA = _DENSE | _WINDOW | {"head_dim": 16, "query_pre_attn_scalar": 24}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2}
_SPARSE = _EXPERTS | {"moe_intermediate_size": 16, "mlp_only_layers": [0]}
_LATENT = {
    "num_key_value_heads": 4,
    "q_lora_rank": 12,
    "kv_lora_rank": 10,
    "qk_nope_head_dim": 6,
    "qk_rope_head_dim": 8,
    "v_head_dim": 10,
}
_DEEPSEEK = {
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "n_shared_experts": 2,
    "moe_intermediate_size": 8,
    "first_k_dense_replace": 1,
}
FAMILIES = {
    "gpt": ("gpt2", SIZES),
    "llama": ("llama", _DENSE | {"rope_parameters": YARN, "attention_bias": True}),
    "mistral": ("mistral", _DENSE | {"sliding_window": 5}),
    "qwen2": ("qwen2", _DENSE | _SWITCHED_WINDOW),
    "qwen3": ("qwen3", _DENSE | {"head_dim": 16, "rope_parameters": YARN | {"truncate": False}}),
    "smollm3": (
        "smollm3",
        _DENSE | _SWITCHED_WINDOW | {"no_rope_layer_interval": 2, "mlp_bias": True},
    ),
    "olmo2": ("olmo2", _DENSE),
    "gemma2": ("gemma2", _GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gemma3": (
        "gemma3_text",
        _GEMMA
        | {
            "rope_parameters": {
                "full_attention": {"rope_type": "linear", "rope_theta": 1000.0, "factor": 4.0},
                "sliding_attention": {"rope_type": "default", "rope_theta": 10.0},
            }
        },
    ),
    "mixtral": ("mixtral", _DENSE | {"num_local_experts": 4, "sliding_window": 5}),
    "qwen2_moe": ("qwen2_moe", _DENSE | _SPARSE | {"shared_expert_intermediate_size": 24}),
    "qwen3_moe": ("qwen3_moe", _DENSE | _SPARSE | {"norm_topk_prob": True, "head_dim": 16}),
    "olmoe": ("olmoe", _DENSE | _EXPERTS),
    "deepseek_v3": (
        "deepseek_v3",
        _DENSE
        | _LATENT
        | _DEEPSEEK
        | {"rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 1.3}},
    ),
}
WITH_EXPERTS = ["mixtral", "qwen2_moe", "qwen3_moe", "olmoe", "deepseek_v3"]
# What the published DeepSeek-V3 does not have: direct queries, wide values, plain scores.
FAMILIES["deepseek_v3, other forms"] = (
    "deepseek_v3",
    _DENSE
    | _LATENT
    | _DEEPSEEK
    | {"q_lora_rank": None, "v_head_dim": 16, "rope_interleave": False, "norm_topk_prob": False},
)
WITH_EXPERTS.append("deepseek_v3, other forms")


class Gradients(Batches):
    """Keeps the first step's batches and whole gradients, and leaves the weights as they are."""

    def on_gradients_ready(self, event):
        def keep(name, gradient):
            self._seen.append(("gradient", (name, gradient.cpu().numpy().copy())))
            return gradient

        event.edit_gradients("*", keep)
        event.skip("the weights are to stay as they are")


def one_step(workspace, folder, *overrides):
    """A job for `in_one_launch`."""
    quick = {"train.train_iters": 1, "data.valid": None, "hooks.checkpoint": False}
    recipe = recipe_for(workspace, folder, quick, *overrides)
    if recipe.model.moe:
        recipe = recipe_for(workspace, folder, quick, {"model.moe.aux_loss_coeff": 0}, *overrides)
    return recipe, [Gradients()]


def packed(workspace):
    file = workspace.write("documents.jsonl", json_lines(documents(60)))
    return {"data.train": file, "data.packing": True}


def gaps_to_transformers(folder, recipe, outcomes, **options):
    """The relative errors of the loss and of each tensor's gradient, from every rank's outcome."""
    seen = [each for outcome in outcomes for each in outcome.seen]
    rows = {
        tuple(map(tuple, row))
        for kind, batch in seen
        if kind == "train"
        for row in zip(*batch, strict=True)
    }
    assert len(rows) == recipe.train.batch_sizes[0]
    is_family = recipe.model.is_built_in
    loss, theirs = _reference(folder, tuple(sorted(rows)), is_family, **options)
    ours = {
        name: torch.from_numpy(v) for kind, pair in seen if kind == "gradient" for name, v in [pair]
    }
    if is_family:
        parts = WeightMap.of_pretrained(recipe.model, recipe.model.vocab_size).parts
        ours = {p.name: p.convert(value) for name, value in ours.items() for p in parts[name]}
    assert ours.keys() == {name for name in theirs if "e_score_correction_bias" not in name}
    sizes = {name: float(theirs[name].norm()) or 1 for name in ours}
    # Without RoPE, the gradient of the keys' bias is zero but for rounding.
    floor = 1e-3 * max(float(theirs[name].norm()) for name in ours)
    sizes |= {name: max(sizes[name], floor) for name in ours if name.endswith("k_proj.bias")}
    gaps = {name: float((ours[name] - theirs[name]).norm()) / sizes[name] for name in ours}
    return gaps | {"loss": abs(outcomes[0].column("loss")[0] / loss - 1)}


@functools.cache
def _reference(folder, rows, as_stored, **options):
    """transformers' loss and gradients, from each document on its own."""
    model = load(folder, attn_implementation="eager", **options)
    total, count = 0.0, 0
    for tokens, labels, mask, positions in (map(torch.tensor, row) for row in rows):
        pieces = tokens.tensor_split((positions == 0).nonzero().flatten()[1:])
        logits = torch.cat([model(each[None], use_cache=False).logits[0] for each in pieces])
        total = total + (F.cross_entropy(logits, labels, reduction="none") * mask).sum()
        count += int(mask.sum())
    (loss := total / count).backward()
    for each in model.parameters():
        each.data = torch.zeros_like(each) if each.grad is None else each.grad
    if not as_stored:
        return loss.item(), {name: each.detach() for name, each in model.named_parameters()}
    with tempfile.TemporaryDirectory() as scratch:  # so transformers names and splits them itself
        model.save_pretrained(scratch)
        return loss.item(), {k: v.clone() for k, v in tensors_in(Path(scratch)).items()}
