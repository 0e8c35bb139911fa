"""Megatron-Core's own layers, loss, DDP, schedule and optimizer in a bare loop.

From this project it uses only `connect`, which initialises Megatron, on a CPU too.
"""

import itertools
import re

import torch
import torch.nn.functional as F
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig
from peers import masked_labels
from workloads import BETAS, CLIP, LR, WEIGHT_DECAY

from megatron_bridge import Placement
from megatron_bridge.engine.distributed.connection import connect

# What Megatron-LM turns on for speed.
FUSIONS = {
    "bias_activation_fusion": True,
    "bias_dropout_fusion": True,
    "apply_rope_fusion": True,
    "cross_entropy_loss_fusion": True,
    "cross_entropy_fusion_impl": "te",
}
MOE_FUSIONS = {"moe_grouped_gemm": True, "moe_permute_fusion": True}
# Current scaling, like ours. Delayed scaling would lose the first microbatch's small gradients.
FP8 = {"fp8": "hybrid", "fp8_recipe": "tensorwise"}
OUR_NAMES = {
    r"self_attention\.linear_qkv\.layer_norm_weight": "input_layernorm.weight",
    r"mlp\.linear_fc1\.layer_norm_weight": "pre_mlp_layernorm.weight",
    r"experts\.local_experts\.": "experts.",
    r"experts\.(linear_fc\d)\.weight(\d+)": r"experts.\2.\1.weight",
}


def with_local_layers(recipe, read_weights, steps, between):
    with connect(recipe, Placement()) as world:
        config = configure(recipe, transformer_impl="local")
        spec = gpt_layer_specs.get_gpt_layer_local_spec(
            num_experts=config.num_moe_experts, normalization="RMSNorm"
        )
        length = recipe.model.seq_length
        causal_mask = torch.ones(1, 1, length, length, dtype=torch.bool, device=world.device).triu(
            1
        )
        model = build(recipe, world, config, spec, read_weights())
        train(model, world, [microbatches(step, world, causal_mask) for step in steps], between)


def with_te_layers(recipe, read_weights, steps, between):
    with connect(recipe, Placement()) as world:
        options = FUSIONS | (MOE_FUSIONS if recipe.model.moe else {})
        options |= FP8 if recipe.hooks["mixed_precision"].get("fp8") else {}
        config = configure(recipe, **options)
        spec = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(
            num_experts=config.num_moe_experts, moe_grouped_gemm=config.moe_grouped_gemm
        )
        model = build(recipe, world, config, spec, read_weights())
        # `gradient_accumulation_fusion` would also need Apex, for the output layer.
        for module in model.modules():
            if hasattr(module, "fuse_wgrad_accumulation"):
                module.fuse_wgrad_accumulation = True
        train(model, world, [microbatches(step, world, None) for step in steps], between)


def configure(recipe, **options):
    settings, is_cuda = recipe.model, recipe.device == "cuda"
    if settings.moe:
        options |= {
            "num_moe_experts": settings.moe.num_experts,
            "moe_router_topk": settings.moe.router_topk,
            "moe_ffn_hidden_size": settings.ffn_size,
            "moe_router_dtype": "fp32",
            "moe_router_load_balancing_type": "none",
            "moe_token_dispatcher_type": "alltoall",
        }
    return TransformerConfig(
        num_layers=settings.num_layers,
        hidden_size=settings.hidden_size,
        ffn_hidden_size=settings.ffn_size,
        num_attention_heads=settings.num_attention_heads,
        num_query_groups=settings.query_groups,
        normalization="RMSNorm",
        layernorm_epsilon=settings.norm_epsilon,
        activation_func=F.silu,
        gated_linear_unit=True,
        add_bias_linear=False,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        params_dtype=torch.bfloat16 if is_cuda else torch.float32,
        bf16=is_cuda,
        finalize_model_grads_func=finalize_model_grads,
        **options,
    )


def build(recipe, world, config, spec, weights):
    with world.constructing():
        model = GPTModel(
            config,
            spec,
            recipe.model.vocab_size,
            recipe.model.seq_length,
            share_embeddings_and_output_weights=True,
            position_embedding_type="rope",
            rotary_base=recipe.model.rotary_base,
        )
    for name, parameter in model.to(world.device, config.params_dtype).named_parameters():
        parameter.detach().copy_(weights[our_name(name)])
    return model


def our_name(name):
    for pattern, replacement in OUR_NAMES.items():
        name = re.sub(pattern, replacement, name)
    return name


def microbatches(step, world, attention_mask):
    """For each microbatch: the model's arguments, and the number of labels in the step."""
    every_labels, count = masked_labels(step)
    result = []
    for batch, labels in zip(step, every_labels, strict=True):
        rows = {"input_ids": batch["tokens"], "position_ids": batch["position_ids"]}
        rows = {name: each.to(world.device) for name, each in (rows | {"labels": labels}).items()}
        if "document_lengths" in batch:  # Megatron takes the documents as one row
            rows = {name: each.reshape(1, -1) for name, each in rows.items()}
            rows["packed_seq_params"] = packing(batch["document_lengths"], world.device)
        result.append((rows | {"attention_mask": attention_mask}, count))
    return result


def packing(lengths, device):
    starts = F.pad(lengths[lengths > 0].cumsum(0), (1, 0)).to(device, torch.int32)
    longest = int(lengths.sum(1).max())  # a bound that never changes, so attention plans once
    return PackedSeqParams(
        qkv_format="thd",
        cu_seqlens_q=starts,
        cu_seqlens_kv=starts,
        max_seqlen_q=longest,
        max_seqlen_kv=longest,
    )


def train(model, world, steps, between):
    with world.constructing():
        reduction = DistributedDataParallelConfig(grad_reduce_in_fp32=True)
        replica = DistributedDataParallel(model.config, reduction, model)
        settings = OptimizerConfig(
            lr=LR,
            weight_decay=WEIGHT_DECAY,
            adam_beta1=BETAS[0],
            adam_beta2=BETAS[1],
            clip_grad=CLIP,
            bf16=model.config.bf16,
            params_dtype=model.config.params_dtype,
        )
        optimizer = get_megatron_optimizer(settings, [replica], use_gloo_process_groups=False)
    accumulated = len(steps[0])
    rows, length = steps[0][0][0]["input_ids"].shape

    def forward(microbatches, replica):
        arguments, count = next(microbatches)
        loss = (replica(**arguments) * (arguments["labels"] >= 0)).sum() / count
        return loss * accumulated, lambda scaled: (scaled, loss.detach())

    for step in itertools.cycle(steps):
        replica.zero_grad_buffer()
        optimizer.zero_grad()
        losses = get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=iter(step),
            model=replica,
            num_microbatches=accumulated,
            seq_length=length,
            micro_batch_size=rows,
            forward_only=False,
        )
        with world.constructing():
            _, norm, _ = optimizer.step()
        between(float(sum(losses)), float(norm))
