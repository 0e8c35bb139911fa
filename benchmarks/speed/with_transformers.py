"""transformers' models in bare loops. On CUDA they use autocast over fp32 weights."""

import functools
import itertools
import logging

import torch
import torch.nn.functional as F
import transformers
from peers import masked_labels
from torch.nn.utils.parametrize import register_parametrization
from workloads import BETAS, CLIP, LR, WEIGHT_DECAY

from megatron_bridge.models.weight_map import WeightMap


def build(recipe, read_weights, experts="grouped_mm"):
    """The transformers model, with our initial weights. Our MoE corresponds to Mixtral."""
    settings, moe = recipe.model, recipe.model.moe
    dense = WeightMap(settings.model_copy(update={"moe": None}), settings.vocab_size)
    keys = dense.config() | {"use_cache": False, "architectures": None}
    if settings.is_encoder:
        keys["pad_token_id"] = 1
    if moe:
        keys |= {"model_type": "mixtral", "experts_implementation": experts}
        keys |= {"num_local_experts": moe.num_experts, "num_experts_per_tok": moe.router_topk}
    kind = "AutoModelForMaskedLM" if settings.is_encoder else "AutoModelForCausalLM"
    with torch.device(recipe.device):
        model = getattr(transformers, kind).from_config(transformers.AutoConfig.for_model(**keys))
    theirs = model.state_dict()
    for name, weight in read_weights().items():
        if moe and ".mlp." in name:
            _in_mixtral(model, name).detach().copy_(weight)
        else:
            for part in dense.parts[name]:
                theirs[part.name].copy_(part.convert(weight))
    if moe and experts == "grouped_mm" and recipe.device == "cuda":
        cast_experts(model)
    return model.train()


class ToBf16(torch.nn.Module):
    def forward(self, weight):
        return weight.bfloat16()


def cast_experts(model):
    """transformers' grouped matmul uses the weights' dtype, even under autocast."""
    for layer in model.model.layers:
        for name in ("gate_up_proj", "down_proj"):
            register_parametrization(layer.mlp.experts, name, ToBf16(), unsafe=True)


def _in_mixtral(model, name):
    match name.split("."):
        case [_, _, layer, "mlp", "router", "weight"]:
            return model.model.layers[int(layer)].mlp.gate.weight
        case [_, _, layer, "mlp", "experts", expert, linear, "weight"]:
            experts = model.model.layers[int(layer)].mlp.experts
            stacked = experts.gate_up_proj if linear == "linear_fc1" else experts.down_proj
            return stacked[int(expert)]
    raise ValueError(f"Mixtral has no {name}")


def adamw(model):
    matrices = [p for p in model.parameters() if p.dim() > 1]
    vectors = [p for p in model.parameters() if p.dim() <= 1]
    groups = [{"params": matrices}, {"params": vectors, "weight_decay": 0.0}]
    return torch.optim.AdamW(groups, LR, BETAS, weight_decay=WEIGHT_DECAY, fused=True)


def cross_entropy_sum(model, hidden, labels):
    return F.cross_entropy(model.lm_head(hidden).float(), labels, reduction="sum")


def microbatches(recipe, step):
    """For each microbatch: the model's inputs, its labels, and the number of labels in the step."""
    keys = {"input_ids": "tokens"}
    if recipe.data.packing:  # transformers finds the documents by their positions
        keys["position_ids"] = "position_ids"
    inputs = [{name: batch[key].to(recipe.device) for name, key in keys.items()} for batch in step]
    labels, count = masked_labels(step)
    return [(a, b.to(recipe.device), count) for a, b in zip(inputs, labels, strict=True)]


def loss_of(model, head, inputs, labels, count):
    return head(model.base_model(**inputs)[0].flatten(0, 1), labels.flatten()) / count


def loop(model, recipe, steps, between, head=None):
    optimizer = adamw(model)
    head = head or functools.partial(cross_entropy_sum, model)
    for step in itertools.cycle([microbatches(recipe, step) for step in steps]):
        total = 0.0
        for microbatch in step:
            with torch.autocast(recipe.device, torch.bfloat16, enabled=recipe.device == "cuda"):
                loss = loss_of(model, head, *microbatch)
            loss.backward()
            total += loss.detach()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        optimizer.step()
        optimizer.zero_grad()
        between(float(total), float(norm))


def plain(recipe, read_weights, steps, between):
    loop(build(recipe, read_weights), recipe, steps, between)


def with_expert_loop(recipe, read_weights, steps, between):
    """Loops over experts. The third option, `batched_mm`, copies an expert for each token."""
    loop(build(recipe, read_weights, experts="eager"), recipe, steps, between)


def compiled(recipe, read_weights, steps, between):
    """Compiles each layer, and the output layer together with the loss."""
    model = build(recipe, read_weights)
    for layer in model.esm.encoder.layer if recipe.model.is_encoder else model.model.layers:
        layer.compile()
    head = functools.partial(torch.compile(cross_entropy_sum), model)
    loop(model, recipe, steps, between, head)


def with_liger(recipe, read_weights, steps, between):
    """Uses Liger's RMSNorm, RoPE, SwiGLU and fused linear cross-entropy."""
    from liger_kernel import transformers as liger

    model = build(recipe, read_weights)
    liger._apply_liger_kernel_to_instance(model=model)
    loss = liger.LigerFusedLinearCrossEntropyLoss(reduction="sum")
    loop(model, recipe, steps, between, functools.partial(loss, model.lm_head.weight))


def quiet_lightning(**options):
    import lightning

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    extras = "logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"
    return lightning.Trainer(devices=1, **dict.fromkeys(extras, False), **options)


def with_lightning(recipe, read_weights, steps, between):
    import lightning

    accumulated = len(steps[0])

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.total = build(recipe, read_weights), 0.0

        def training_step(self, batch):
            loss = loss_of(self.model, functools.partial(cross_entropy_sum, self.model), *batch)
            self.total += loss.detach()
            return loss * accumulated  # which Lightning divides by

        def on_train_batch_end(self, outputs, batch, index):
            if (index + 1) % accumulated == 0:
                between(float(self.total), float(self.norm))
                self.total = 0.0

        def configure_optimizers(self):
            return adamw(self.model)

        def configure_gradient_clipping(self, *_, **__):
            self.norm = torch.nn.utils.clip_grad_norm_(self.parameters(), CLIP)

    trainer = quiet_lightning(
        accelerator=recipe.device,
        precision="bf16-mixed" if recipe.device == "cuda" else "32-true",
        accumulate_grad_batches=accumulated,
        max_epochs=1,
    )
    every = [each for step in steps for each in microbatches(recipe, step)]
    trainer.fit(Module(), itertools.cycle(every))
