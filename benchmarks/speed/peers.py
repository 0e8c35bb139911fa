"""What a user would pick instead. Each trains on `batches`, and calls `between` after a step.

`batches` is a list of steps, each a list of microbatches. `between(loss, norm)` returns
whether to go on.
"""

import functools
import itertools
import logging

import torch
import torch.nn.functional as F
import transformers
from workloads import BETAS, CLIP, LR, WEIGHT_DECAY


def load(workload, recipe):
    transformers.logging.disable_progress_bar()
    return workload.model_class.from_pretrained(recipe.model.pretrained).train()


def adamw(model):
    matrices, vectors = ([p for p in model.parameters() if (p.dim() > 1) == m] for m in (1, 0))
    groups = [{"params": matrices}, {"params": vectors, "weight_decay": 0.0}]
    return torch.optim.AdamW(groups, LR, BETAS, weight_decay=WEIGHT_DECAY, fused=True)


def loss_sum(model, tokens, labels):
    logits = model(tokens).logits
    return F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), reduction="sum")


def arguments(step, device):
    """For each microbatch: its tokens, its labels, and the count of the step's labels."""
    count = sum(batch["loss_mask"].sum().item() for batch in step)
    labels = [batch["labels"].where(batch["loss_mask"] != 0, -100) for batch in step]
    return [
        (b["tokens"].to(device), each.to(device), count)
        for b, each in zip(step, labels, strict=True)
    ]


def plain_loop(workload, recipe, batches, between, compiled=False):
    model = load(workload, recipe).to(recipe.device)
    optimizer, loss_of = adamw(model), functools.partial(loss_sum, model)
    loss_of = torch.compile(loss_of) if compiled else loss_of
    for step in itertools.cycle([arguments(step, recipe.device) for step in batches]):
        total = 0.0
        for tokens, labels, count in step:
            with torch.autocast(recipe.device, torch.bfloat16, enabled=recipe.device == "cuda"):
                loss = loss_of(tokens, labels) / count
            loss.backward()
            total += loss.detach()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        optimizer.step()
        optimizer.zero_grad()
        if not between(float(total), float(norm)):
            return


def quiet_lightning(**options):
    import lightning

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    extras = "logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"
    return lightning.Trainer(devices=1, **dict.fromkeys(extras, False), **options)


def with_lightning(workload, recipe, batches, between):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.total = load(workload, recipe), 0.0

        def training_step(self, batch):
            tokens, labels, count = batch
            loss = loss_sum(self.model, tokens, labels) / count
            self.total += loss.detach()
            return loss * workload.microbatches  # which Lightning divides by

        def on_train_batch_end(self, outputs, batch, index):
            if (index + 1) % workload.microbatches == 0:
                self.trainer.should_stop = not between(float(self.total), float(self.norm))
                self.total = 0.0

        def configure_optimizers(self):
            return adamw(self.model)

        def configure_gradient_clipping(self, *_, **__):
            self.norm = torch.nn.utils.clip_grad_norm_(self.parameters(), CLIP)

    trainer = quiet_lightning(
        accelerator=recipe.device,
        precision="bf16-mixed" if recipe.device == "cuda" else "32-true",
        accumulate_grad_batches=workload.microbatches,
        max_epochs=1,
    )
    microbatches = [each for step in batches for each in arguments(step, recipe.device)]
    trainer.fit(Module(), itertools.cycle(microbatches))


def stock_megatron(*arguments):
    from stock_megatron import train

    train(*arguments)


PEERS = {
    "transformers": plain_loop,
    "compiled": functools.partial(plain_loop, compiled=True),
    "lightning": with_lightning,
    "megatron": stock_megatron,
}
