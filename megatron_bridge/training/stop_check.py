"""Finds out whether a run can teach its model to stop. If not, its answers would run on."""

from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress

from megatron_bridge.convert.huggingface.generation_config import end_of_turn, end_of_turn_id
from megatron_bridge.core.shapes import EMBEDDING, OUTPUT
from megatron_bridge.data.records.chat_template import load_chat_template, template_for_chats
from megatron_bridge.data.sampling.samples import Sample
from megatron_bridge.data.sources.sft_samples import masked_samples
from megatron_bridge.data.tokenizers import ByteTokenizer
from megatron_bridge.engine.distributed.rows import compare_row
from megatron_bridge.engine.distributed.spans import Span
from megatron_bridge.engine.engine import Engine
from megatron_bridge.engine.model.custom_chunk import TransformersChunk
from megatron_bridge.engine.model.model import Model
from megatron_bridge.errors import InputError
from megatron_bridge.hooks import FineTune, LoRA
from megatron_bridge.planning.plan import Plan

_SAMPLES, _FEWEST_OF_A_SOURCE = 512, 4
# The rows of tokens that were never a label all get the same gradient, and end up close together.
# The separation of <|im_end|> is 0.016 in SmolLM2-135M, and 0.15 in its instruction-tuned version.
# That of a common token is about 0.5.
_UNTRAINED_SEPARATION, _UNTRAINED_SEPARATION_IF_DECLARED = 0.08, 0.03
_UNTRAINED_LENGTH = 0.2


class StopCheck:
    """`declared` are the stop tokens of the model that the run started from."""

    def __init__(self, plan: Plan, engine: Engine, declared: Collection[int]) -> None:
        self._plan, self._engine, self._declared = plan, engine, declared
        self._tokenizer = plan.corpus.tokenizer
        self._template = load_chat_template(plan.recipe.data.chat_template, self._tokenizer)
        self._is_bytes = isinstance(self._tokenizer, ByteTokenizer)

    def warning(self) -> str | None:
        """Why the run cannot learn its stop token, if so. A collective."""
        model, world = self._plan.recipe.model, self._engine.world
        if not model.reads_tokens or model.is_encoder:
            return None
        found = world.from_main(self._taught_token() if world.ranks.is_main else None)
        return self._frozen_row_warning(found) if isinstance(found, int) else found

    def _taught_token(self) -> int | str | None:
        """The stop token that the data trains most, or a warning if it trains none."""
        tokenizer = self._tokenizer
        samples = [each for each in self._masked_samples() if len(_trained(each))]
        if not samples:  # plain text, whose documents end with EOS
            return None if self._is_bytes else next(iter(tokenizer.document_end), None)
        turn = end_of_turn_id(self._template, tokenizer)
        stops = {turn, *tokenizer.document_end, *self._declared}
        counts = Counter(id_ for each in samples for id_ in _trained(each) if id_ in stops)
        return counts.most_common(1)[0][0] if counts else self._untaught_warning(samples)

    def _untaught_warning(self, samples: list[Sample]) -> str | None:
        tokenizer = self._tokenizer
        if self._is_bytes and self._plan.vocab_size > tokenizer.vocab_size:
            return None  # the ids may be those of a tokenizer that the recipe does not name
        marker = end_of_turn(template_for_chats(self._template, tokenizer), tokenizer)
        if marker and any(marker in tokenizer.decode(_trained(each)) for each in samples):
            if self._is_bytes:  # it has no token to spare, and `generate` looks for the text
                return None
            return (
                f"The chat template ends an answer with {marker}, which is not a special token of "
                "the tokenizer, so the model learns no stop token and its export will not stop. "
                "Set data.chat_template=plain, or add that token to data.tokenizer."
            )
        token = marker or tokenizer.decode(tokenizer.document_end) or "(the tokenizer has none)"
        problem = f"The run cannot learn its stop token {token}: in the {len(samples):,} samples"
        length = self._plan.recipe.model.seq_length
        if all(len(each.labels) == length and _ends_trained(each) for each in samples):
            return (
                f"{problem} that were checked, every answer is cut off before it. "
                f"Raise model.seq_length from {length}."
            )
        return (
            f"{problem} that were checked, the loss mask never includes it. End each answer with "
            "it, in data.chat_template or in the records' own labels."
        )

    def _masked_samples(self) -> Iterator[Sample]:
        parts = self._plan.corpus.splits["train"]
        for part in parts:
            with suppress(InputError):  # training reports it, on the rank that reads it
                yield from masked_samples(part, max(_SAMPLES // len(parts), _FEWEST_OF_A_SOURCE))

    def _frozen_row_warning(self, token: int) -> str | None:
        """A collective."""
        recipe, engine = self._plan.recipe, self._engine
        checkpoint = recipe.init_from or self._plan.ancestry.parent
        has_weights = checkpoint or (recipe.model.pretrained and recipe.model.load_weights)
        if not has_weights or (name := _frozen_output_weight(engine.model)) is None:
            return None
        parts = [p for p in engine.optimizer.frozen if p.shard.name == name and not p.is_copy]
        spans = [Span.of_shard(name, part.shard, part.live, part.start) for part in parts]
        row = compare_row(spans, engine.model.shapes[name], token, engine.world)
        is_declared = token in self._declared
        limit = _UNTRAINED_SEPARATION_IF_DECLARED if is_declared else _UNTRAINED_SEPARATION
        if row.separation < limit or row.length < _UNTRAINED_LENGTH:
            reason = "the token's row in it is untrained"
        elif not (is_declared or checkpoint or self._is_usual(token)):
            reason = "the pretrained model does not end its answers with that token"
        else:
            return None
        advice = f"{self._how_to_unfreeze()} {name}"
        if token not in self._tokenizer.document_end:
            advice = f"Set data.chat_template=plain, or {advice}"
        return (
            f"The run cannot learn its stop token {self._tokenizer.decode([token])}: the output "
            f"layer is frozen, and {reason}. {advice[0].upper()}{advice[1:]}."
        )

    def _is_usual(self, token: int) -> bool:
        """Whether the tokenizer itself ends a text or a turn with it."""
        own = end_of_turn_id(load_chat_template(None, self._tokenizer), self._tokenizer)
        return token in (own, *self._tokenizer.document_end)

    def _how_to_unfreeze(self) -> str:
        hooks = self._plan.hooks
        freezers = [key for key, hook in hooks.items() if isinstance(hook, LoRA | FineTune)]
        return f"make hooks.{freezers[-1]}.train include" if freezers else "unfreeze"


def _trained(sample: Sample) -> list[int]:
    mask = sample.loss_mask
    return list((sample.labels if mask is None else sample.labels[mask.astype(bool)]).tolist())


def _ends_trained(sample: Sample) -> bool:
    return sample.loss_mask is None or bool(sample.loss_mask[-1])


def _frozen_output_weight(model: Model) -> str | None:
    """Its name, if nothing of the output layer is trained and it is known which that is."""
    layer = OUTPUT.rpartition(".")[0]
    name: str | None = OUTPUT if OUTPUT in model.shapes else EMBEDDING
    if isinstance(chunk := model.chunks[0], TransformersChunk):
        head = chunk.output_embeddings()
        layer = next((key for key, module in model.modules() if module is head), layer)
        weight = getattr(head, "weight", None)
        name = next((shard.name for shard in model.shards if shard.parameter is weight), None)
    is_trained = any(each == name or each.startswith(f"{layer}.") for each in model.trainable_names)
    return None if is_trained or name not in model.shapes else name
