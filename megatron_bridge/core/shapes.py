"""A model's parameter shapes and loss chunk size, computed from the recipe without building it."""

from megatron_bridge.config.sections.model import ModelConfig

Shapes = dict[str, tuple[int, ...]]

EMBEDDING, OUTPUT = "embedding.word_embeddings.weight", "output_layer.weight"
OUTPUT_BIAS = "output_layer.bias"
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
    hidden, ffn, head = model.hidden_size, model.ffn_size, model.head_size
    queries, keys = head * model.num_attention_heads, head * model.query_groups
    layer: Shapes = {
        "input_layernorm": (hidden,),
        "self_attention.linear_qkv": (queries + 2 * keys, hidden),
        "self_attention.linear_proj": (hidden, queries),
        "pre_mlp_layernorm": (hidden,),
        "mlp.linear_fc1": (ffn if model.is_like_gpt2 else 2 * ffn, hidden),
        "mlp.linear_fc2": (hidden, ffn),
    }
    if model.qk_layernorm:
        layer |= {f"self_attention.{each}_layernorm": (head,) for each in "qk"}
    modules = {
        f"decoder.layers.{number}.{name}": shape
        for number in range(model.num_layers)
        for name, shape in layer.items()
    } | {"decoder.final_layernorm": (hidden,)}
    if model.is_encoder:
        modules |= {"lm_head.dense": (hidden, hidden), "lm_head.layer_norm": (hidden,)}
    shapes: Shapes = {EMBEDDING: (vocab_size, hidden)}
    shapes |= {f"{name}.weight": shape for name, shape in modules.items()}
    for name, shape in modules.items():
        if model.is_like_gpt2 or (model.add_qkv_bias and name.endswith("qkv")):
            shapes[f"{name}.bias"] = shape[:1]
    if model.family == "gpt":
        shapes["embedding.position_embeddings.weight"] = model.positions, hidden
    if not model.tie_embeddings:
        shapes[OUTPUT] = vocab_size, hidden
    if model.is_encoder:
        shapes[OUTPUT_BIAS] = (vocab_size,)
    if model.moe is not None:
        return model.moe.parameter_shapes_from_dense(shapes, model.ffn_size)
    return shapes
