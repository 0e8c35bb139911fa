"""Writes a run's LoRA weights as an adapter for Hugging Face's peft library."""

import logging
from collections.abc import Iterator
from pathlib import Path
from statistics import mode

import torch

from megatron_bridge.convert.destination import write_json
from megatron_bridge.convert.export_checks import USE_HUGGINGFACE
from megatron_bridge.convert.huggingface.reading import PretrainedWeights
from megatron_bridge.convert.huggingface.writing import write_tensors
from megatron_bridge.convert.weights import StoredModel
from megatron_bridge.errors import InputError
from megatron_bridge.models.transformers_module import pretrained_weights
from megatron_bridge.models.weight_map import HFTensor, WeightMap
from megatron_bridge.storage.hub import Repository

_log = logging.getLogger(__name__)


def write_adapter(stored: StoredModel, weight_map: WeightMap | None, out: Path) -> None:
    """Each projection of a fused layer gets its own rows of B, and a copy of A.

    transformers' own module has no `weight_map`, since its layers have their names already.
    """
    model = stored.contents.model
    _check_base_is_unchanged(stored, weight_map)
    tensors: dict[str, torch.Tensor] = {}
    ranks: dict[str, int] = {}
    alphas: dict[str, float] = {}
    for module in stored.contents.merges:
        a, b, scale = map(stored.read, stored.contents.low_rank_names(module))
        alpha = float(scale) * len(a)
        whole = HFTensor(f"{module}.weight", (range(len(b)),), (), transposed=False)
        for part in weight_map.parts[whole.name] if weight_map else [whole]:
            target = part.name.removesuffix(".weight")
            prefix = f"base_model.model.{target}"
            tensors[f"{prefix}.lora_A.weight"] = stored.cast(module, a).clone()
            tensors[f"{prefix}.lora_B.weight"] = stored.cast(module, part.take_rows(b))
            ranks[target] = len(a)
            alphas[target] = int(alpha) if alpha.is_integer() else alpha
    write_tensors(tensors, out / "adapter_model.safetensors")
    usual_rank, usual_alpha = mode(ranks.values()), mode(alphas.values())
    config = {
        "peft_type": "LORA",
        "task_type": None if model.is_encoder else "CAUSAL_LM",
        "base_model_name_or_path": model.pretrained,
        "revision": model.pretrained_revision,
        "target_modules": list(ranks),
        "r": usual_rank,
        "rank_pattern": {name: rank for name, rank in ranks.items() if rank != usual_rank},
        "lora_alpha": usual_alpha,
        "alpha_pattern": {name: alpha for name, alpha in alphas.items() if alpha != usual_alpha},
        "lora_dropout": 0.0,
        "bias": "none",
        "fan_in_fan_out": bool(weight_map and weight_map.family.transposed),
        "inference_mode": True,
    }
    write_json(out / "adapter_config.json", config)


def _check_base_is_unchanged(stored: StoredModel, weight_map: WeightMap | None) -> None:
    """Compares values: a hook may have edited a weight, or it was trained and later frozen."""
    model = stored.contents.model
    base = Repository(str(model.pretrained), model.pretrained_revision, may_download=False)
    try:
        files = base.weight_files()
    except InputError:
        if any(stored.contents.recipe.get(key) for key in ("init_from", "branch_from")):
            raise InputError(
                f"this run began from a checkpoint, and {base.name} is not on this machine to show "
                f"that it is still the base. Download it. Or: {USE_HUGGINGFACE}"
            ) from None
        _log.warning("%s is not on this machine, so the frozen weights are not checked.", base.name)
        return
    for name, ours, theirs in _pairs(stored, weight_map, files):
        if not ours.equal(theirs) and not _is_rounding_of(theirs, ours):
            raise InputError(
                f"{name} is not what {base.name} holds, and an adapter would lose the change. "
                + USE_HUGGINGFACE
            )


def _pairs(
    stored: StoredModel, weight_map: WeightMap | None, files: list[Path]
) -> Iterator[tuple[str, torch.Tensor, torch.Tensor]]:
    """Each weight of the base model, as the run has it and as the files have it."""
    if settings := stored.contents.as_module:
        for name, theirs in pretrained_weights(settings, may_download=False)[0].items():
            yield name, (ours := stored.read(name)), theirs.to(ours.dtype)
    elif weight_map:
        pretrained = PretrainedWeights(files, weight_map)
        for name in weight_map.parts:
            theirs = torch.empty_like(ours := stored.read(name))
            pretrained.fill(name, (0,) * ours.ndim, theirs)
            yield name, ours, theirs


def _is_rounding_of(original: torch.Tensor, ours: torch.Tensor) -> bool:
    """True of the frozen weights of a 16-bit run that was resumed in fp32."""
    return any(original.to(kind).to(ours).equal(ours) for kind in (torch.bfloat16, torch.float16))
