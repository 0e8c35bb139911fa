"""Compares a finished ESM-2 run's validation loss with baselines of residue frequencies.

python benchmarks/residue_baseline.py RUN_DIR

It evaluates the run's export in transformers, with the same masks as the run's own evaluation.
"""

import sys
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from transformers import EsmForMaskedLM

from megatron_bridge import Recipe
from megatron_bridge.data.loading.feed import read_rows
from megatron_bridge.data.sampling.sampler import Draw
from megatron_bridge.data.sources.corpus import Corpus, open_corpus


def masked(corpus: Corpus, split: str) -> list:
    sizes = [part.size for part in corpus.splits[split]]
    draw = Draw.of_ids(np.arange(sum(sizes)), sizes)
    return corpus.masking.apply(draw, read_rows(corpus.splits[split], draw))


def chosen(samples: list, field: str) -> torch.Tensor:
    return torch.cat([torch.tensor(getattr(s, field)[s.loss_mask].astype(int)) for s in samples])


@torch.no_grad()
def main(run_dir: Path) -> None:
    corpus = open_corpus(Recipe.load(run_dir / "recipe.yaml"))
    model = EsmForMaskedLM.from_pretrained(run_dir / "export")
    train, valid = masked(corpus, "train"), masked(corpus, "valid")
    given, labels = chosen(valid, "tokens"), chosen(valid, "labels")
    logits = []
    for sample in valid:
        documents = torch.tensor(sample.tokens).split(list(sample.document_lengths))
        logits.append(torch.cat([model(d[None]).logits[0] for d in documents])[sample.loss_mask])
    # How often each residue was the label, for each input token.
    counts = torch.full((corpus.vocab_size,) * 2, 0.01, dtype=torch.float64)
    counts.index_put_((chosen(train, "tokens"), chosen(train, "labels")), counts.new_ones(()), True)
    predictors = {
        "the model": torch.cat(logits),
        "residue frequencies": counts.sum(0).log().expand(len(labels), -1),
        "frequencies by the given token": counts[given].log(),
    }
    at_mask = given == corpus.masking.mask_id
    print(f"{'':32}{f'{len(labels):,} chosen':>16}{f'{at_mask.sum():,} at <mask>':>20}")
    for name, each in predictors.items():
        losses = F.cross_entropy(each, labels, reduction="none")
        print(f"{name:32}{losses.mean():16.4f}{losses[at_mask].mean():20.4f}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
