"""A model's parameter shapes and loss chunk size, computed from the recipe without building it."""

from megatron_bridge.config.sections.attention import LatentAttentionConfig
from megatron_bridge.config.sections.model import ModelConfig
from megatron_bridge.core.layer_context import part_shapes

Shapes = dict[str, tuple[int, ...]]

EMBEDDING, OUTPUT = "embedding.word_embeddings.weight", "output_layer.weight"
OUTPUT_BIAS = "output_layer.bias"
EXPERT_BIAS = "mlp.router.expert_bias"
# Tensor cores need each rank's shard of the vocabulary to be a multiple of this.
VOCABULARY_MULTIPLE = 64
# On a CPU a chunk's logits should stay in cache, while a GPU needs large GEMMs to be busy. Every
# chunk updates the whole weight gradient, and the compiled kernel keeps no fp32 copy of the logits.
LOGITS_PER_CHUNK = {"cpu": 1 << 22, "cuda": 1 << 27, "cuda, compiled": 1 << 29}
MIN_ROWS_PER_CHUNK = 512


def rows_per_chunk(vocabulary: int, device: str, loss_kernel: str) -> int:
    """The tokens per chunk of the fused cross-entropy, given a rank's share of the vocabulary."""
    logits = LOGITS_PER_CHUNK.get(f"{device}, {loss_kernel}", LOGITS_PER_CHUNK[device])
    return max(MIN_ROWS_PER_CHUNK, logits // vocabulary // 64 * 64)


def parameter_shapes(model: ModelConfig, vocab_size: int) -> Shapes:
    """The unsharded shape of each parameter, by name, before any hook patches the model."""
    hidden = model.hidden_size
    shapes: Shapes = {EMBEDDING: (vocab_size, hidden)}
    for layer in range(model.num_layers):
        shapes |= _inside(f"decoder.layers.{layer}", _layer(model, layer))
    shapes |= _inside("decoder.final_layernorm", _norm(model, None, hidden))
    if model.is_encoder:
        shapes |= _linear("lm_head.dense", hidden, hidden, has_bias=True)
        shapes |= {"lm_head.layer_norm.weight": (hidden,), "lm_head.layer_norm.bias": (hidden,)}
    if not model.has_rope:
        shapes["embedding.position_embeddings.weight"] = model.positions, hidden
    if not model.tie_embeddings:
        shapes[OUTPUT] = vocab_size, hidden
    if model.is_encoder:
        shapes[OUTPUT_BIAS] = (vocab_size,)
    return shapes


def weight_shapes(model: ModelConfig, vocab_size: int) -> Shapes:
    """The parameters and the routers' biases: all that a checkpoint stores as weights."""
    shapes = parameter_shapes(model, vocab_size)
    if (moe := model.moe) and moe.router_enable_expert_bias:
        for layer in filter(moe.has_experts, range(model.num_layers)):
            shapes[f"decoder.layers.{layer}.{EXPERT_BIAS}"] = (moe.num_experts,)
    return shapes


def _layer(model: ModelConfig, layer: int) -> Shapes:
    branches = {
        "self_attention": ("input_layernorm", "post_attention_layernorm", _attention),
        "mlp": ("pre_mlp_layernorm", "post_mlp_layernorm", _feed_forward),
    }
    norm, shapes = _norm(model, layer, model.hidden_size), Shapes()
    for name, (before, after, shapes_of) in branches.items():
        if model.norm_placement != "post":
            shapes |= _inside(before, norm)
        shapes |= _inside(name, shapes_of(model, layer))
        if model.norm_placement != "pre":
            shapes |= _inside(after, norm)
    return shapes


def _attention(model: ModelConfig, layer: int) -> Shapes:
    hidden, head = model.hidden_size, model.head_size
    if "attention" in model.parts:
        return part_shapes(model, "attention", layer, hidden)
    core = {}
    if "core_attention" in model.parts:
        core = _inside("core_attention", part_shapes(model, "core_attention", layer, head))
    if model.multi_latent_attention:
        return core | _latent_attention(model, layer, model.multi_latent_attention)
    queries, keys = head * model.num_attention_heads, head * model.query_groups
    has_bias = model.has_attention_bias
    shapes = _linear("linear_qkv", hidden, queries + 2 * keys, has_bias or model.add_qkv_bias)
    shapes |= core | _linear("linear_proj", queries, hidden, has_bias)
    if model.qk_layernorm:
        for name, all_heads in ("q_layernorm", queries), ("k_layernorm", keys):
            size = all_heads if model.qk_layernorm_across_heads else head
            shapes |= _inside(name, _norm(model, layer, size))
    return shapes


def _latent_attention(model: ModelConfig, layer: int, latent: LatentAttentionConfig) -> Shapes:
    hidden, heads = model.hidden_size, model.num_attention_heads
    if (rank := latent.q_lora_rank) is None:
        shapes = _linear("linear_q_proj", hidden, heads * model.head_size)
    else:
        shapes = _linear("linear_q_down_proj", hidden, rank)
        shapes |= _inside("q_layernorm", _norm(model, layer, rank))
        shapes |= _linear("linear_q_up_proj", rank, heads * model.head_size)
    rank = latent.kv_lora_rank
    shapes |= _linear("linear_kv_down_proj", hidden, rank + latent.qk_pos_emb_head_dim)
    shapes |= _inside("kv_layernorm", _norm(model, layer, rank))
    shapes |= _linear("linear_kv_up_proj", rank, heads * (latent.qk_head_dim + latent.v_head_dim))
    return shapes | _linear("linear_proj", heads * latent.v_head_dim, hidden)


def _feed_forward(model: ModelConfig, layer: int) -> Shapes:
    hidden, moe = model.hidden_size, model.moe
    if moe is None or not moe.has_experts(layer):
        is_replaced = "mlp" in model.parts
        return (
            part_shapes(model, "mlp", layer, hidden) if is_replaced else _mlp(model, model.ffn_size)
        )
    shapes = _linear("router", hidden, moe.num_experts)
    expert = _mlp(model, moe.ffn_hidden_size or model.ffn_size)
    for number in range(moe.num_experts):
        shapes |= _inside(f"experts.{number}", expert)
    if moe.shared_expert_intermediate_size:
        shapes |= _inside("shared_experts", _mlp(model, moe.shared_expert_intermediate_size))
    if moe.shared_expert_gate:
        shapes["shared_experts.gate_weight"] = 1, hidden
    return shapes


def _mlp(model: ModelConfig, width: int) -> Shapes:
    hidden, has_bias = model.hidden_size, model.has_mlp_bias
    first = _linear("linear_fc1", hidden, 2 * width if model.is_gated else width, has_bias)
    return first | _linear("linear_fc2", width, hidden, has_bias)


def _norm(model: ModelConfig, layer: int | None, size: int) -> Shapes:
    if "norm" in model.parts:
        return part_shapes(model, "norm", layer, size)
    has_bias = model.traits.normalization == "LayerNorm"
    return {"weight": (size,), "bias": (size,)} if has_bias else {"weight": (size,)}


def _linear(name: str, inputs: int, outputs: int, has_bias: bool = False) -> Shapes:
    weight: Shapes = {f"{name}.weight": (outputs, inputs)}
    return weight | {f"{name}.bias": (outputs,)} if has_bias else weight


def _inside(module: str, shapes: Shapes) -> Shapes:
    return {f"{module}.{name}": shape for name, shape in shapes.items()}
