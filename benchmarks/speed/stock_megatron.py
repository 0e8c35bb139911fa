"""Megatron-Core's own local layers, loss, DDP, schedule and optimizer in a bare loop.

Of this project it uses only what Megatron needs to start on a CPU, and the reader of the weights.
"""

import itertools

import torch
import torch.nn.functional as F
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig
from peers import arguments
from workloads import BETAS, CLIP, LR, WEIGHT_DECAY

from megatron_bridge import Placement
from megatron_bridge.config.hub import Repository
from megatron_bridge.engine.connection import connect
from megatron_bridge.models.correspondence import Correspondence
from megatron_bridge.models.pretrained_weights import PretrainedWeights


def build(settings, device, dtype):
    config = TransformerConfig(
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
        params_dtype=dtype,
        bf16=dtype == torch.bfloat16,
        transformer_impl="local",
        finalize_model_grads_func=finalize_model_grads,
    )
    model = GPTModel(
        config,
        get_gpt_layer_local_spec(normalization="RMSNorm"),
        settings.vocab_size,
        settings.seq_length,
        share_embeddings_and_output_weights=True,
        position_embedding_type="rope",
    )
    files = Repository(settings.pretrained, None).weight_files()
    weights = PretrainedWeights(files, Correspondence(settings, settings.vocab_size))
    for name, parameter in model.to(device, dtype).named_parameters():
        weights.fill(name, (0,) * parameter.dim(), parameter.detach())
    return model


def train(workload, recipe, batches, between):
    dtype = torch.bfloat16 if recipe.device == "cuda" else torch.float32
    with connect(recipe, Placement()) as world:
        with world.constructing():
            model = build(recipe.model, world.device, dtype)
            reduction = DistributedDataParallelConfig(grad_reduce_in_fp32=True)
            replica = DistributedDataParallel(model.config, reduction, model)
            settings = OptimizerConfig(
                lr=LR,
                weight_decay=WEIGHT_DECAY,
                adam_beta1=BETAS[0],
                adam_beta2=BETAS[1],
                clip_grad=CLIP,
                bf16=model.config.bf16,
                params_dtype=dtype,
            )
            optimizer = get_megatron_optimizer(settings, [replica], use_gloo_process_groups=False)
        length = workload.seq_length
        positions = torch.arange(length, device=world.device)[None]
        unseen = torch.ones(1, 1, length, length, dtype=torch.bool, device=world.device).triu(1)

        def forward(microbatches, replica):
            tokens, labels, count = next(microbatches)
            loss = replica(tokens, positions, unseen, labels=labels).sum() / count
            return loss * workload.microbatches, lambda scaled: (scaled, loss.detach())

        for step in itertools.cycle([arguments(step, world.device) for step in batches]):
            replica.zero_grad_buffer()
            optimizer.zero_grad()
            losses = get_forward_backward_func()(
                forward_step_func=forward,
                data_iterator=iter(step),
                model=replica,
                num_microbatches=len(step),
                seq_length=length,
                micro_batch_size=workload.micro_batch_size,
                forward_only=False,
            )
            with world.constructing():
                _, norm, _ = optimizer.step()
            if not between(float(sum(losses)), float(norm)):
                return
