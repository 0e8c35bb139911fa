"""The recipe's `model` section."""

import math
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, model_validator

from megatron_bridge import limits
from megatron_bridge.config.sections.attention import LatentAttentionConfig, RopeScaling
from megatron_bridge.config.sections.base import (
    FFNWidth,
    Heads,
    LayerPattern,
    Layers,
    Positive,
    Probability,
    Section,
    SequenceLength,
    Width,
)
from megatron_bridge.config.sections.inheritance import (
    dotted,
    inherit,
    read_pretrained,
    with_family_defaults,
    with_pretrained_keys,
)
from megatron_bridge.config.sections.layers import LayersConfig
from megatron_bridge.config.sections.model_checks import model_problems, per_layer_problems
from megatron_bridge.config.sections.model_comparison import contradictions
from megatron_bridge.config.sections.moe import MoEConfig
from megatron_bridge.config.units import Count, PositiveCount, up_to
from megatron_bridge.errors import refuse
from megatron_bridge.families import hf_config
from megatron_bridge.families.catalog import family_named
from megatron_bridge.families.spec import Family


def gated_ffn_size(hidden_size: int) -> int:
    """A gated MLP has three matrices, so a ratio of 8/3 has as many weights as 4 with two."""
    return math.ceil(hidden_size / 12) * 32


FamilyName = Annotated[str, AfterValidator(lambda name: family_named(name).name)]


class ModelConfig(Section):
    pretrained: Annotated[str, BeforeValidator(read_pretrained)] | None = None
    """A Hugging Face model id or folder, which supplies the family, the sizes, the weights and the
    tokenizer. A key that contradicts it is an error."""
    pretrained_revision: str | None = None
    """A branch, tag or commit on the Hub; by default `main`. The run records the commit."""
    load_weights: bool = True
    """With false, train `pretrained`'s architecture from scratch. Any key may then override it."""
    family: FamilyName
    """The architecture, such as `llama`, `gpt`, `gemma3` or `deepseek_v3`, which may have its own
    defaults for the keys below. `transformers` trains `pretrained` as transformers' own module.
    `file.py:build` names a function or class that builds a custom model."""
    num_layers: Layers
    """The number of transformer layers."""
    hidden_size: Width
    """The hidden size (model dimension), a multiple of `num_attention_heads`."""
    ffn_hidden_size: FFNWidth | None = None
    """The MLP's intermediate (FFN) size. By default it is 4 times `hidden_size`; with a gate it is
    8/3 times, rounded up to a multiple of 32."""
    num_attention_heads: Heads
    """The number of attention (query) heads."""
    num_query_groups: Heads | None = None
    """The number of key and value heads for grouped-query attention (GQA); 1 is multi-query
    attention (MQA). It must divide `num_attention_heads`, and by default equals it."""
    kv_channels: Width | None = None
    """The head dimension, even for RoPE. By default it is `hidden_size / num_attention_heads`."""
    seq_length: SequenceLength
    """The sequence length: tokens per sample. With `pretrained` the default is that model's context
    length, up to 2048 (1024 for `esm2`)."""
    max_position_embeddings: PositiveCount | None = None
    """For `gpt`, the number of learned position embeddings. Other families only write it into an
    exported config. By default it is `seq_length`."""
    sliding_window: PositiveCount | None = None
    """Sliding-window attention: the number of tokens that a token attends to, itself included."""
    window_attn_skip_freq: LayerPattern | None = None
    """Every n-th layer has full attention in place of the window. Or a list, with a 1 for each
    layer that has the window and a 0 for the others. By default all have it."""
    softmax_scale: Positive | None = None
    """Multiplies the attention scores. By default it is 1 over the square root of the head size."""
    attn_logit_softcapping: Positive | None = None
    """Soft-cap the attention scores to `cap * tanh(scores / cap)`, as in Gemma 2."""
    final_logit_softcapping: Positive | None = None
    """Soft-cap the output logits in the same way."""
    multi_latent_attention: LatentAttentionConfig | None = None
    """Multi-head latent attention (MLA), as in DeepSeek-V3."""
    vocab_size: Annotated[PositiveCount, up_to(limits.VOCABULARY)] | None = None
    """The vocabulary size. By default it is the tokenizer's, and it may be set larger. A pretrained
    model's grows if the tokenizer has added tokens."""
    dropout: Probability = 0.0
    """The dropout probability on embeddings, attention and residual branches, below 1. A pretrained
    model's dropout settings are not used."""
    tie_embeddings: bool = True
    """Weight tying: the output layer (LM head) shares the input embedding's matrix."""
    add_qkv_bias: bool = False
    """Add query, key and value biases, as in Qwen2. `add_bias_linear` includes them."""
    add_bias_linear: Literal[True, False, "attention", "mlp"] | None = None
    """Add biases to the layers' linear layers: all, or only those of `attention` or of the `mlp`.
    By default `gpt` and `esm2` have them."""
    qk_layernorm: bool = False
    """QK-norm: normalise each head's query and key, as in Qwen3."""
    qk_layernorm_across_heads: bool = False
    """Make QK-norm normalise all heads together, as in OLMo 2."""
    norm_placement: Literal["pre", "post", "sandwich"] = "pre"
    """Where a layer's norms are: on each branch's input, on its output before the residual sum
    (OLMo 2), or on both (Gemma)."""
    rotary_base: Positive = 10000.0
    """The base of the rotary position embeddings (RoPE), which transformers calls `rope_theta`."""
    rope_scaling: RopeScaling | None = None
    """RoPE scaling, for a longer context. Not for `gpt`, which has no RoPE."""
    window_rotary_base: Positive | None = None
    """Another RoPE base for the layers with a window, without `rope_scaling`, as in Gemma 3."""
    no_rope_freq: LayerPattern | None = None
    """Every n-th layer has no RoPE (NoPE), as in SmolLM3. Or a list, with a 1 for each layer
    without RoPE and a 0 for the others."""
    token_dropout: bool = True
    """For `esm2`: zero the embeddings of mask tokens, and scale the protein's other embeddings by
    0.88 divided by the unmasked fraction."""
    mask_token_id: Count | None = 32
    """For `token_dropout`: the id of the tokenizer's mask token."""
    norm_epsilon: Positive = 1e-5
    """The epsilon of every LayerNorm or RMSNorm."""
    init_method_std: Positive = 0.02
    """The standard deviation for initialising weight matrices. For projections into the residual
    stream it is divided by the square root of 2 times `num_layers`."""
    moe: MoEConfig | None = None
    """Replace the MLPs with mixture-of-experts (MoE) layers. For families with SwiGLU."""
    layers: LayersConfig | None = None
    """Classes of your own in place of the MLP, the attention, its core or the norm."""
    recompute_granularity: Literal["selective", "full"] | None = None
    """Activation checkpointing (recomputation), which saves memory. `full` recomputes whole layers
    in the backward pass, and `selective` only `recompute_modules`."""
    recompute_modules: tuple[Literal["core_attn", "mlp", "layernorm"], ...] | None = None
    """What selective activation checkpointing recomputes: `mlp` (or the experts), the `layernorm`
    outputs, or `core_attn`. The default, `core_attn`, saves little since attention is fused."""
    pretrained_config: dict[str, Any] | None = None
    """Filled in automatically: the relevant part of the pretrained model's `config.json`, so that a
    stored recipe needs neither the Hub nor the model's folder."""

    @property
    def traits(self) -> Family:
        return family_named(self.family)

    @property
    def is_built_in(self) -> bool:
        """Whether the trainer builds it from a family, and so knows its shapes in advance."""
        return True

    @property
    def ffn_size(self) -> int:
        """`ffn_hidden_size`, or the family's default."""
        if self.ffn_hidden_size is not None:
            return self.ffn_hidden_size
        return gated_ffn_size(self.hidden_size) if self.is_gated else 4 * self.hidden_size

    @property
    def is_gated(self) -> bool:
        return self.traits.gated_linear_unit

    @property
    def has_swiglu(self) -> bool:
        return self.is_gated and self.traits.activation == "silu"

    @property
    def has_rope(self) -> bool:
        return self.traits.position_embedding_type == "rope"

    @property
    def is_encoder(self) -> bool:
        """Whether attention is bidirectional and the objective is masked language modelling."""
        return self.traits.is_encoder

    @property
    def has_attention_bias(self) -> bool:
        return self._biases in (True, "attention")

    @property
    def has_mlp_bias(self) -> bool:
        return self._biases in (True, "mlp")

    @property
    def _biases(self) -> object:
        usual = self.traits.defaults.get("add_bias_linear", False)
        return usual if self.add_bias_linear is None else self.add_bias_linear

    @property
    def stored_frequencies(self) -> list[float] | None:
        """The RoPE frequencies stored with the pretrained weights, which override the formula."""
        stored = self.pretrained_config or {}
        return stored.get(hf_config.FREQUENCIES) if self.load_weights else None

    @property
    def reads_tokens(self) -> bool:
        return True

    @property
    def query_groups(self) -> int:
        return self.num_query_groups or self.num_attention_heads

    @property
    def head_size(self) -> int:
        """Of a query or a key."""
        if latent := self.multi_latent_attention:
            return latent.qk_head_dim + latent.qk_pos_emb_head_dim
        return self.kv_channels or self.hidden_size // self.num_attention_heads

    @property
    def attention_scale(self) -> float | None:
        """None for the usual one."""
        yarn = self.rope_scaling
        if self.softmax_scale or not (self.multi_latent_attention and yarn and yarn.mscale_all_dim):
            return self.softmax_scale
        return yarn.sharpening(yarn.mscale_all_dim) ** 2 / math.sqrt(self.head_size)

    @property
    def positions(self) -> int:
        """The number of learned position embeddings. With RoPE, only an export uses it."""
        return max(self.max_position_embeddings or 0, self.seq_length)

    @property
    def learned_positions(self) -> int | None:
        """How many positions the model can embed, if it has a table of them."""
        return self.positions if self.is_built_in and not self.has_rope else None

    @property
    def moe_layers(self) -> int:
        return sum(map(self.moe.has_experts, range(self.num_layers))) if self.moe else 0

    @property
    def parts(self) -> dict[str, Any]:
        """The replaced parts of a layer: the recipe's entries, over the family's classes."""
        return {**self.traits.layers, **(self.layers.given() if self.layers else {})}

    @property
    def pretrained_vocab_size(self) -> int | None:
        if self.pretrained_config is None:
            return None
        return hf_config.model_keys(self.pretrained_config).get("vocab_size")

    def vocabulary_for(self, tokenizer_size: int) -> int:
        """`vocab_size`, or the tokenizer's size if that is unset or is only the pretrained one."""
        if self.vocab_size is None or self.vocab_size == self.pretrained_vocab_size:
            return max(self.vocab_size or 0, tokenizer_size)
        return self.vocab_size

    def window_of(self, layer: int) -> int | None:
        """Layers are counted from 0."""
        skipped = self.window_attn_skip_freq
        if isinstance(skipped, tuple):
            return self.sliding_window if skipped[layer] else None
        return None if skipped and (layer + 1) % skipped == 0 else self.sliding_window

    def rope_of(self, layer: int) -> tuple[float, RopeScaling | None] | None:
        """The base and the scaling of a layer's RoPE, if it has any."""
        skipped = self.no_rope_freq
        if isinstance(skipped, tuple):
            is_skipped = bool(skipped[layer])
        else:
            is_skipped = skipped is not None and (layer + 1) % skipped == 0
        if is_skipped or not self.has_rope:
            return None
        if self.window_rotary_base and self.window_of(layer):
            return self.window_rotary_base, None
        return self.rotary_base, self.rope_scaling

    @property
    def matrix_parameters(self) -> int:
        """About the size of the matrices, apart from a vocabulary that the tokenizer decides."""
        attention = 2 * self.head_size * (self.num_attention_heads + self.query_groups)
        ffn = (self.num_layers - self.moe_layers) * self.ffn_size
        if moe := self.moe:
            routed = moe.num_experts * (moe.ffn_hidden_size or self.ffn_size)
            ffn += self.moe_layers * (routed + (moe.shared_expert_intermediate_size or 0))
        rows = (self.vocab_size or 0) * (1 if self.tie_embeddings else 2)
        rows += self.learned_positions or 0
        rows += self.num_layers * attention + (3 if self.is_gated else 2) * ffn
        return rows * self.hidden_size

    def explicit(self) -> dict[str, Any]:
        """Every key, with the derived sizes filled in."""
        values: dict[str, Any] = self.model_dump() | {
            "ffn_hidden_size": self.ffn_size,
            "num_query_groups": self.query_groups,
            "kv_channels": self.head_size,
            "add_bias_linear": self._biases,
            "layers": (self.layers and self.layers.without_folders()) or None,
        }
        if moe := self.moe:
            width = moe.ffn_hidden_size or self.ffn_size
            values["moe"] |= {"ffn_hidden_size": width, "router_pre_softmax": moe.keeps_scores}
        return values

    def explicit_by_layer(self) -> dict[str, Any]:
        """Like `explicit`, with dotted keys, and with a list for each pattern of layers."""
        layers = range(self.num_layers)
        keys = dotted(self.explicit()) | {
            "window_attn_skip_freq": [int(self.window_of(n) is not None) for n in layers],
            "no_rope_freq": [int(self.rope_of(n) is None) for n in layers],
        }
        if self.moe:
            keys["moe.layer_freq"] = [int(self.moe.has_experts(n)) for n in layers]
        return keys

    @classmethod
    def of_config(cls, config: Mapping[str, Any], family: Family | None = None) -> "ModelConfig":
        """The model that the fields of a config.json describe."""
        keys = inherit(hf_config.model_keys(config, family), {})
        return ModelConfig.model_validate(keys | {"seq_length": 1})

    @model_validator(mode="before")
    @classmethod
    def _fill_in(cls, written: Any) -> Any:
        return cls._with_inherited_keys(written) if isinstance(written, dict) else written

    @classmethod
    def _with_inherited_keys(cls, written: dict[str, Any]) -> dict[str, Any]:
        if written.get("pretrained") is None:
            return with_family_defaults(written, written.get("family"))
        return with_pretrained_keys(written)

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        refuse(list(per_layer_problems(self)))
        experts = self.moe_layers * self.moe.num_experts if self.moe else 0
        limits.ALL_EXPERTS.check(experts, "num_layers x moe.num_experts")
        limits.PARAMETERS.check(self.matrix_parameters)
        refuse(list(self._contradictions()))
        refuse(list(model_problems(self)))
        return self

    def _contradictions(self) -> Iterator[str]:
        if self.pretrained_config is not None and self.load_weights:
            yield from contradictions(self, self.of_config(self.pretrained_config))
