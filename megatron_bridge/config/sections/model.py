"""The recipe's `model` section."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, model_validator

from megatron_bridge import limits
from megatron_bridge.config.options import hub_id_or_path
from megatron_bridge.config.sections.base import (
    FFNWidth,
    Heads,
    Layers,
    Positive,
    Probability,
    Section,
    SequenceLength,
    Width,
)
from megatron_bridge.config.sections.moe import MoEConfig
from megatron_bridge.config.units import Count, PositiveCount, up_to
from megatron_bridge.errors import refuse
from megatron_bridge.families.hf_config import (
    FREQUENCIES,
    model_keys,
    read_config,
    with_frequencies,
)

# Many models take 128k tokens, which nobody wants to train on by accident.
_MAX_DEFAULT_SEQUENCE = 2048
# ESM-2's config.json says 1026, the length of a position table that the model does not use.
_ESM2_SEQUENCE = 1024


def _read_pretrained(written: object) -> str:
    if not isinstance(written, str | Path) or written == "":
        raise ValueError(f"expected a Hugging Face id or a folder, not {written!r}")
    return hub_id_or_path(written)


class RopeScaling(Section):
    """RoPE scaling for a longer context: divides the rotary frequencies by `factor`."""

    rope_type: Literal["llama3", "linear"] = "llama3"
    """`linear` (position interpolation) scales all frequencies, and `llama3` only the low ones."""
    factor: Positive
    """The divisor of the RoPE frequencies."""
    low_freq_factor: Positive = 1.0
    """For `llama3`: a frequency that makes fewer than this many rotations over the original
    context is divided by the full `factor`."""
    high_freq_factor: Positive = 4.0
    """For `llama3`: a frequency that makes more than this many rotations over the original
    context is not scaled. It must exceed `low_freq_factor`."""
    original_max_position_embeddings: PositiveCount = 8192
    """For `llama3`: the context length before scaling, in tokens."""

    @model_validator(mode="after")
    def _check_frequency_factors(self) -> Self:
        if self.high_freq_factor <= self.low_freq_factor:
            raise ValueError("high_freq_factor must be above low_freq_factor. Change one of them.")
        return self


class ModelConfig(Section):
    pretrained: Annotated[str, BeforeValidator(_read_pretrained)] | None = None
    """A Hugging Face model id or folder, which supplies the family, the sizes, the weights and the
    tokenizer. A key that contradicts it is an error."""
    pretrained_revision: str | None = None
    """A branch, tag or commit on the Hub; by default `main`. The run records the commit."""
    load_weights: bool = True
    """With false, train `pretrained`'s architecture from scratch. Any key may then override it."""
    family: Literal["gpt", "llama", "esm2"]
    """The architecture. `gpt` is GPT-2's (LayerNorm, GELU, learned positions, biases), `llama` has
    RMSNorm, SwiGLU and RoPE, and `esm2` is a protein encoder. `file.py:build` names a function or
    class that builds a custom model."""
    num_layers: Layers
    """The number of transformer layers."""
    hidden_size: Width
    """The hidden size (model dimension), a multiple of `num_attention_heads`."""
    ffn_hidden_size: FFNWidth | None = None
    """The MLP's intermediate (FFN) size. By default it is 4 times `hidden_size`; for `llama` it is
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
    """The attention window in tokens, which is only written into an exported config. Sliding-window
    attention is not implemented, so `seq_length` must not exceed it."""
    vocab_size: Annotated[PositiveCount, up_to(limits.VOCABULARY)] | None = None
    """The vocabulary size. By default it is the tokenizer's, and it may be set larger."""
    dropout: Probability = 0.0
    """The dropout probability on embeddings, attention and residual branches, below 1. A pretrained
    model's dropout settings are not used."""
    tie_embeddings: bool = True
    """Weight tying: the output layer (LM head) shares the input embedding's matrix."""
    add_qkv_bias: bool = False
    """Add query, key and value biases, as in Qwen2. `gpt` and `esm2` always have them."""
    qk_layernorm: bool = False
    """QK-norm: normalise each head's query and key, as in Qwen3."""
    rotary_base: Positive = 10000.0
    """The base of the rotary position embeddings (RoPE), which transformers calls `rope_theta`."""
    rope_scaling: RopeScaling | None = None
    """RoPE scaling, for a longer context. Not for `gpt`, which has no RoPE."""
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
    """Replace the MLPs with mixture-of-experts (MoE) layers. For `llama` only."""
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
    def ffn_size(self) -> int:
        """`ffn_hidden_size`, or the family's default."""
        if self.ffn_hidden_size is not None:
            return self.ffn_hidden_size
        # A gated MLP has three matrices, so a ratio of 8/3 has as many weights as 4 with two.
        return 4 * self.hidden_size if self.is_like_gpt2 else math.ceil(self.hidden_size / 12) * 32

    @property
    def is_like_gpt2(self) -> bool:
        """Whether its layers have biases, and an MLP without a gate."""
        return self.family in ("gpt", "esm2")

    @property
    def is_encoder(self) -> bool:
        """Whether attention is bidirectional and the objective is masked language modelling."""
        return self.family == "esm2"

    @property
    def stored_frequencies(self) -> list[float] | None:
        """The RoPE frequencies stored with the pretrained weights, which override the formula."""
        return (self.pretrained_config or {}).get(FREQUENCIES) if self.load_weights else None

    @property
    def reads_tokens(self) -> bool:
        return True

    @property
    def query_groups(self) -> int:
        return self.num_query_groups or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.kv_channels or self.hidden_size // self.num_attention_heads

    @property
    def positions(self) -> int:
        """The number of learned position embeddings. With RoPE, only an export uses it."""
        return max(self.max_position_embeddings or 0, self.seq_length)

    @property
    def moe_layers(self) -> int:
        return -(-self.num_layers // self.moe.layer_freq) if self.moe else 0

    @property
    def matrix_parameters(self) -> int:
        """The size of the weight matrices, apart from a vocabulary that the tokenizer decides."""
        attention = 2 * self.head_size * (self.num_attention_heads + self.query_groups)
        ffn = (self.num_layers - self.moe_layers) * self.ffn_size
        if moe := self.moe:
            routed = moe.num_experts * (moe.ffn_hidden_size or self.ffn_size)
            ffn += self.moe_layers * (routed + (moe.shared_expert_intermediate_size or 0))
        rows = (self.vocab_size or 0) * (1 if self.tie_embeddings else 2)
        rows += self.positions if self.family == "gpt" else 0
        rows += self.num_layers * attention + (2 if self.is_like_gpt2 else 3) * ffn
        return rows * self.hidden_size

    def explicit(self) -> dict[str, Any]:
        """Every key, with the derived sizes filled in."""
        return self.model_dump() | {
            "ffn_hidden_size": self.ffn_size,
            "num_query_groups": self.query_groups,
            "kv_channels": self.head_size,
        }

    @model_validator(mode="before")
    @classmethod
    def _fill_in_from_pretrained(cls, written: Any) -> Any:
        if not isinstance(written, dict):
            return written
        name, revision = written.get("pretrained"), written.get("pretrained_revision")
        if name is None:
            return written | {"pretrained_config": None}
        if not isinstance(revision, str | None):
            raise ValueError(f"pretrained_revision must be text. Put {revision!r} in quotes.")
        name = _read_pretrained(name)
        config, commit = read_config(name, revision, written.get("pretrained_config"))
        from_scratch = written.get("load_weights") is False
        if not from_scratch:
            config = with_frequencies(config, name, commit)
        pretrained = model_keys(config)
        # null means the pretrained model's value. From scratch, it turns these two features off.
        nullable = ("rope_scaling", "sliding_window") if from_scratch else ()
        values = pretrained | {
            key: value
            for key, value in written.items()
            if value is not None or key in nullable or key not in pretrained
        }
        if values.get("seq_length") is None:
            stated = values["max_position_embeddings"], values["sliding_window"]
            longest = _ESM2_SEQUENCE if pretrained["family"] == "esm2" else _MAX_DEFAULT_SEQUENCE
            values["seq_length"] = min([longest, *(n for n in stated if isinstance(n, int))])
        return values | {"pretrained_revision": commit, "pretrained_config": config}

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        experts = self.moe_layers * self.moe.num_experts if self.moe else 0
        limits.ALL_EXPERTS.check(experts, "num_layers x moe.num_experts")
        limits.PARAMETERS.check(self.matrix_parameters)
        refuse(list(self._contradictions()))
        refuse([*self._head_problems(), *self._position_problems(), *self._recompute_problems()])
        return self

    def _contradictions(self) -> Iterator[str]:
        if self.pretrained_config is None or not self.load_weights:
            return
        if self.moe is not None:
            yield (
                f"{self.pretrained} has no weights for experts. "
                "Remove moe, or set load_weights=false to train from scratch."
            )
        keys = model_keys(self.pretrained_config)
        ours, theirs = self.explicit(), ModelConfig(**keys, seq_length=1).explicit()
        for key, stated in keys.items():
            follows_others = stated is None and getattr(self, key) is None
            if ours[key] != theirs[key] and key != "init_method_std" and not follows_others:
                yield (
                    f"{key} is {ours[key]}, but {self.pretrained} has {theirs[key]}. "
                    f"Remove {key}, or set load_weights=false to train from scratch."
                )

    def _recompute_problems(self) -> Iterator[str]:
        if self.recompute_modules is not None and self.recompute_granularity != "selective":
            yield "recompute_modules needs recompute_granularity=selective. Set that, or remove it."
        elif self.recompute_modules == ():
            yield "recompute_modules is empty. Name some, or remove recompute_granularity too."

    def _head_problems(self) -> Iterator[str]:
        heads = self.num_attention_heads
        if self.hidden_size % heads:
            yield (
                f"hidden_size ({self.hidden_size}) must be a multiple of "
                f"num_attention_heads ({heads}). Change one of them."
            )
        elif self.family in ("llama", "esm2") and self.head_size % 2:
            source = "kv_channels" if self.kv_channels else "hidden_size / num_attention_heads"
            yield (
                f"rotary positions need an even head size, but {source} is {self.head_size}. "
                f"Change {'it' if self.kv_channels else 'one of them'}."
            )
        if heads % self.query_groups:
            yield (
                f"num_attention_heads ({heads}) must be a multiple of "
                f"num_query_groups ({self.query_groups}). Change one of them."
            )

    def _position_problems(self) -> Iterator[str]:
        length, table = self.seq_length, self.max_position_embeddings
        if self.family == "gpt" and table is not None and length > table:
            yield (
                f"seq_length ({length}) is more than the model has learned positions for "
                f"(max_position_embeddings, {table}). Lower seq_length."
            )
        if self.family == "gpt" and self.rope_scaling is not None:
            yield "the gpt family has no rotary positions. Remove rope_scaling."
        if self.sliding_window is not None and length > self.sliding_window:
            yield (
                f"attention within a window is not implemented, so seq_length ({length}) must fit "
                f"inside sliding_window ({self.sliding_window}). Lower seq_length."
            )
