"""A model's parameters and sizes, for the engine and for plans that do not build it."""

from megatron_bridge.config.sections.model import ModelConfig

Shapes = dict[str, tuple[int, ...]]

EMBEDDING, OUTPUT = "embedding.word_embeddings.weight", "output_layer.weight"
OUTPUT_BIAS = "output_layer.bias"
# Tensor cores want each rank's part of the vocabulary to be a multiple of this.
VOCABULARY_MULTIPLE = 64
# On a CPU the logits of a chunk should stay in cache; a GPU needs large products to be busy.
# Every chunk passes over the whole weight gradient, and a compiled one has no copy in fp32.
LOGITS_PER_CHUNK = {"cpu": 1 << 22, "cuda": 1 << 27, "cuda, compiled": 1 << 29}
MIN_ROWS_PER_CHUNK = 512


def rows_per_chunk(vocabulary: int, device: str, loss_kernel: str) -> int:
    """How many tokens the loss takes at a time, given a rank's part of the vocabulary."""
    logits = LOGITS_PER_CHUNK.get(f"{device}, {loss_kernel}", LOGITS_PER_CHUNK[device])
    return max(MIN_ROWS_PER_CHUNK, logits // vocabulary // 64 * 64)


def parameter_shapes(model: ModelConfig, vocab_size: int) -> Shapes:
    """The whole shape of each parameter, by name, before any hook has patched the model."""
    hidden, ffn, is_plain = model.hidden_size, model.ffn_size, model.is_like_gpt2
    head = model.head_size
    queries, keys = head * model.num_attention_heads, head * model.query_groups
    layer: Shapes = {
        "input_layernorm": (hidden,),
        "self_attention.linear_qkv": (queries + 2 * keys, hidden),
        "self_attention.linear_proj": (hidden, queries),
        "pre_mlp_layernorm": (hidden,),
        "mlp.linear_fc1": (ffn if is_plain else 2 * ffn, hidden),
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
    biased = [name for name in modules if is_plain or (model.add_qkv_bias and name.endswith("qkv"))]
    shapes |= {f"{name}.bias": modules[name][:1] for name in biased}
    if model.family == "gpt":
        shapes["embedding.position_embeddings.weight"] = model.positions, hidden
    if not model.tie_embeddings:
        shapes[OUTPUT] = vocab_size, hidden
    if model.is_encoder:
        shapes[OUTPUT_BIAS] = (vocab_size,)
    return (
        shapes
        if model.moe is None
        else model.moe.parameter_shapes_from_dense(shapes, model.ffn_size)
    )
