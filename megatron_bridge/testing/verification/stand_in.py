"""Data in place of a recipe's own, when that is large or not on this machine."""

import json
import random
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from megatron_bridge.config.recipe import Recipe
from megatron_bridge.config.sections.sources import source_names

_DOCUMENTS = 400
_RESIDUES = "ACDEFGHIKLMNPQRSTVWY"
_KEPT = ("split", "packing", "mlm_probability", "blend", "temperature", "fixed_shares")


def stand_in(recipe: Recipe, folder: Path) -> dict[str, Any]:
    """A `data` section with the same sources, by name and weight, whose files are in `folder`."""
    data = recipe.to_dict()["data"]
    section = {key: data[key] for key in (*_KEPT, "tokenizer", "tokenizer_revision", "cache_dir")}
    section["text_field"] = "text"
    if data["split"]:  # a thousandth of so little would hold no sample
        section["split"] = [9 * (place == 0) or int(n > 0) for place, n in enumerate(data["split"])]
    for split, sources in recipe.data.sources.items():
        section[split] = []
        for source, name in zip(sources, source_names(sources), strict=True):
            path = folder / f"{split}-{name}.jsonl"
            texts = _documents(path.name, proteins=recipe.model.is_encoder)
            path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
            section[split].append({"path": str(path), "name": name, "weight": source.weight})
    return section


def _documents(seed: str, proteins: bool) -> list[str]:
    draw, prose = random.Random(seed), " ".join(" ".join(topics.values()).split())
    texts = []
    for _ in range(_DOCUMENTS):
        length = draw.randint(10, 60) if proteins else draw.randint(20, 300)
        start = draw.randrange(len(prose) - length)
        residues = "".join(draw.choices(_RESIDUES, k=length))
        texts.append(residues if proteins else prose[start : start + length])
    return texts
