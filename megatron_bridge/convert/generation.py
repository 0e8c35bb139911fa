"""Samples text from a checkpoint, with the transformers model that an export would write."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from megatron_bridge.checkpoint.parts import open_checkpoint
from megatron_bridge.config.sections.transformers_model import read_model
from megatron_bridge.convert.export import check_weights
from megatron_bridge.core.parameter_state import LIVE
from megatron_bridge.errors import InputError, first_line
from megatron_bridge.storage.locations import Location, as_given
from megatron_bridge.storage.urls import refuse_urls

if TYPE_CHECKING:
    from megatron_bridge.convert.huggingface.tokenizer import RunTokenizer
    from megatron_bridge.convert.weights import StoredModel

# The model's generation settings that choose a token or end a text, and that no argument sets.
_PENALTIES = (
    *("repetition_penalty", "encoder_repetition_penalty", "exponential_decay_length_penalty"),
    *("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "bad_words_ids", "sequence_bias"),
    *("suppress_tokens", "begin_suppress_tokens", "forced_bos_token_id", "forced_eos_token_id"),
    *("min_length", "min_new_tokens", "stop_strings", "guidance_scale", "remove_invalid_values"),
)
_TRUNCATIONS = ("top_k", "top_h", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff")


def generate_text(
    path: str | Location,
    prompt: str,
    *,
    max_tokens: int = 128,
    temperature: float = 1.0,
    top_p: float = 1.0,
    seed: int = 0,
    weights: str = LIVE,
    chat: bool = False,
    tokenizer: str | Path | None = None,
    ignore_patches: bool = False,
    trust_code: bool = False,
) -> str:
    """Sample a continuation of `prompt` from a checkpoint, or from a run's newest.

    With `chat`, the prompt is a user's message and the result is the answer. A `temperature` of 0
    is greedy decoding. The model's other generation settings, such as its stop tokens and
    `repetition_penalty`, apply as in an export. `weights`, `tokenizer`, `ignore_patches` and
    `trust_code` are as in `export_checkpoint`.
    """
    if not (max_tokens >= 1 and 0 <= temperature < float("inf") and 0 < top_p <= 1):
        raise InputError(
            "max_tokens must be 1 or more, temperature 0 or more, and top_p above 0 and at most 1."
        )
    refuse_urls(tokenizer)
    path, manifest = open_checkpoint(as_given(path))
    check_weights(weights, manifest.parameter_states)
    if (settings := read_model(manifest.recipe["model"])).is_encoder:
        raise InputError(
            f"the family {settings.family} fills in masked tokens, and cannot continue a text. "
            "Export it, and use transformers' fill-mask pipeline."
        )
    import torch  # imported late, so that bad input is refused quickly

    from megatron_bridge.convert.huggingface.generation_config import stop_ids
    from megatron_bridge.convert.huggingface.tokenizer import RunTokenizer
    from megatron_bridge.convert.weights import StoredModel
    from megatron_bridge.engine.distributed.world import fork_rng
    from megatron_bridge.models.transformers_module import position_limit

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    dtype = manifest.precision.dtype if device.type == "cuda" else "fp32"
    stored = StoredModel(path, manifest, weights, dtype, trust_code=trust_code)
    stored.contents.check("huggingface", ignore_patches)
    text = RunTokenizer(manifest, tokenizer)
    ids = _prompt_ids(prompt, text, chat)
    published = text.generation_config()
    ends = stop_ids(published)
    end_of_turn = text.end_of_turn if chat else None

    def has_answered(sequences: torch.Tensor, scores: object) -> torch.Tensor:
        answer = text.ours.decode(sequences[0, len(ids) :].tolist()) if end_of_turn else ""
        return sequences.new_tensor([bool(end_of_turn and end_of_turn in answer)], dtype=torch.bool)

    keys = (*_PENALTIES, *_TRUNCATIONS) if temperature else _PENALTIES
    options = {key: published[key] for key in keys if published.get(key) is not None}
    if temperature:
        options = {"top_k": 0, **options, "temperature": float(temperature), "top_p": top_p}
    if "stop_strings" in options:
        options["tokenizer"] = text.theirs
    unused = range(text.ours.vocab_size, manifest.vocab_size)
    options["suppress_tokens"] = [*options.get("suppress_tokens", ()), *unused] or None
    with fork_rng(device):
        model = _transformers_model(stored, text, ignore_patches).to(device)
        max_new_tokens = _max_new_tokens(len(ids), max_tokens, position_limit(model.config))
        torch.manual_seed(seed)
        inputs = torch.tensor([ids], device=device)
        try:
            sequence = model.generate(
                inputs,
                attention_mask=torch.ones_like(inputs),
                max_new_tokens=max_new_tokens,
                eos_token_id=ends or None,
                pad_token_id=ends[0] if ends else None,
                stopping_criteria=[has_answered],
                do_sample=bool(temperature),
                **options,
            )[0].tolist()
        except ValueError as error:
            raise InputError(
                f"transformers refuses the model's generation settings ({first_line(error)}). "
                "Export the model, and correct its generation_config.json."
            ) from error
    if sequence[-1] in ends:
        sequence.pop()
    # Decoded together, since a token that begins a text may lose its space.
    written = text.ours.decode(sequence)[len(text.ours.decode(ids)) :]
    return written.partition(end_of_turn)[0] if end_of_turn else written


def _prompt_ids(prompt: str, text: "RunTokenizer", chat: bool) -> list[int]:
    """Tokenised as in training."""
    import numpy as np

    start = list(text.ours.document_start)
    if chat:
        if text.template is None:
            raise InputError("the run has no chat template. Leave out --chat.")
        start = []  # the template writes its own
        prompt = text.template.render([{"role": "user", "content": prompt}], open_answer=True)
    try:
        prompt.encode()
    except UnicodeEncodeError:
        raise InputError("the prompt is not valid UTF-8. Convert it.") from None
    ids = [*start, *np.asarray(text.ours.encode([prompt])[0]).tolist()]
    ids = ids or list(text.ours.document_end)
    if not ids:
        raise InputError("this tokenizer has no token to begin a text with. Give a prompt.")
    return ids


def _max_new_tokens(prompt_length: int, max_tokens: int, positions: int | None) -> int:
    if positions is None:
        return max_tokens
    if prompt_length > positions:
        raise InputError(
            f"the prompt has {prompt_length} tokens, and the model has learned only "
            f"{positions} positions. Shorten it."
        )
    return min(max_tokens, positions + 1 - prompt_length)


def _transformers_model(stored: "StoredModel", text: "RunTokenizer", ignore_patches: bool) -> Any:
    import transformers

    from megatron_bridge.convert.huggingface.modules import restored_module
    from megatron_bridge.convert.huggingface.writing import hf_tensors
    from megatron_bridge.models.transformers_module import without_progress_bars

    if stored.contents.as_module:
        return restored_module(stored)
    weight_map = stored.contents.weight_map(ignore_patches)
    config = transformers.AutoConfig.for_model(**weight_map.config(), **text.token_ids())
    tensors = dict(hf_tensors(stored.plain_weights(), weight_map, stored.dtype))
    model_class: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    with without_progress_bars():
        return model_class.from_pretrained(
            None, config=config, state_dict=tensors, dtype=stored.dtype
        )
