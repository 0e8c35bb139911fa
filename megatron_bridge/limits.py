"""The largest input that is accepted. Each limit is far above real use.

docs/reference/limits.md is generated from this module.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from megatron_bridge.errors import RecipeError

T = TypeVar("T", bound=float)


@dataclass(frozen=True)
class Limit:
    most: int
    unit: str
    applies_to: str
    """For the manual, in Markdown."""

    def __str__(self) -> str:
        return f"{self.most:,} {self.unit}".rstrip()

    def __call__(self, amount: T) -> T:
        """Return `amount` if it is allowed. As a pydantic validator, its error gets the key."""
        self.check(amount)
        return amount

    def check(self, amount: Any, key: str = "") -> None:
        if amount > self.most:
            raise RecipeError(self.problem(key))

    def problem(self, key: str = "") -> str:
        text = f"expected at most {self}, which is the limit."
        return f"{key}: {text}" if key else text


FILE = Limit(64_000_000, "characters in a file", "a recipe file")
DEPTH = Limit(32, "levels of nesting", "a recipe, or the key of an override")
VALUES = Limit(1_000_000, "values", "a recipe, with its aliases and `${}` expanded")
TEXT = Limit(32_000_000, "characters of text", "a recipe, with its aliases and `${}` expanded")
DIGITS = Limit(100, "digits", "any integer in a recipe")
BASES = Limit(32, "recipes that inherit from each other", "a chain of `base`")
REFERENCES = Limit(20, "references in a chain", "a `${}` whose value is a `${}`, and so on")
EXPRESSION = Limit(2_000, "characters in an expression", "one [expression](#expressions)")
EXPRESSIONS = Limit(100_000, "characters of expressions", "all of a recipe's expressions")
EXPRESSION_VALUES = Limit(
    5_000, "values in expressions", "the lists and sections that all expressions read and return"
)
JSON_FILE = Limit(256_000_000, "bytes of JSON", "a manifest, or a model's `config.json`")
JSON_DEPTH = Limit(100, "levels of nesting in JSON", "the same files")

LAYERS = Limit(10_000, "layers", "`model.num_layers`")
WIDTH = Limit(1 << 20, "channels", "`model.hidden_size`, `model.kv_channels`")
FFN_WIDTH = Limit(1 << 22, "FFN channels", "the FFN size of the model, or of any expert")
HEADS = Limit(1 << 16, "heads", "`model.num_attention_heads`, `model.num_query_groups`")
VOCABULARY = Limit(1 << 24, "token ids", "`model.vocab_size`")
SEQUENCE = Limit(1 << 27, "tokens in a sequence", "`model.seq_length`")
EXPERTS = Limit(1 << 16, "experts in a layer", "`model.moe.num_experts`")
ALL_EXPERTS = Limit(250_000, "experts in all layers", "MoE layers times `model.moe.num_experts`")
PARAMETERS = Limit(10**14, "parameters", "a model of a built-in family")
LORA_RANK = Limit(1 << 16, "for the rank", "`hooks.lora.rank`")
AMAX_HISTORY = Limit(1 << 16, "steps of history", "`hooks.mixed_precision.fp8_amax_history_len`")

STEPS = Limit(10**12, "steps", "`train.train_iters`, `--step`, `--steps`")
SAMPLES = Limit(10**15, "samples", "`train.train_samples`, and a run's duration in any unit")
EPOCHS = Limit(10**9, "epochs", "`train.train_epochs`")
BATCH = Limit(
    1 << 24,
    "samples in a batch",
    "`train.global_batch_size`, `train.micro_batch_size`, `data.fixed_shares`",
)
SCHEDULE = Limit(2_000, "entries in a schedule", "`train.global_batch_size`, a source's `weight`")
SECONDS = Limit(10**9, "seconds", 'any time, such as a hook\'s `"30 min"`')
TIMEOUT = Limit(1_000_000, "minutes", "`parallel.distributed_timeout_minutes`")
# torch's seeds have 64 bits, and Megatron adds an offset for each rank.
SEED = Limit(2**64 - 2**32, "for a seed", "`seed`")
COUNT = Limit(10**18, "", "any other count or interval, such as `train.train_tokens`")

RANKS = Limit(1 << 20, "ranks", "`parallel.tp`, `pp`, `cp` and `ep` together, `--world-size`")
CHUNKS = Limit(10_001, "pipeline chunks", "`parallel.pp` times `parallel.vpp`")
PROCESSES = Limit(1024, "processes", "`data.workers`, `--workers`, `--nproc`")
SOURCES = Limit(100_000, "sources", "each of `data.train`, `data.valid` and `data.test`")
WEIGHTS = Limit(
    1_000_000, "weights", "sources times the distinct sample counts at which any weight starts"
)
SHARPENING = Limit(1_000, "for 1 / temperature", "`data.temperature`, which is at least 0.001")
GROUPS = Limit(10_000, "parameter groups", "`optimizer.groups`")
ENTRIES = Limit(1_000, "hooks or loss terms", "`hooks`, `loss.terms`")
MERGE_TEXT = Limit(10_000, "characters of formulas", "the stored merge formulas of one layer")
MERGE_VALUES = Limit(
    2**26,
    "values in a result",
    "each step of a merge formula, or 64 times the layer's largest tensor if that is more",
)

SOURCE_LISTS = frozenset(("data", split) for split in ("train", "valid", "test"))
"""Where `SOURCES` applies."""
TOO_MANY_DIGITS = 10**DIGITS.most
"""The smallest integer that is past `DIGITS`."""
_TEXTS, _LISTS, _MAPPINGS = (str, bytes), (list, tuple, set, frozenset), (dict, Mapping)


class NestedSize:
    """Adds up the size of nested values, and stops at the first limit that they exceed.

    A value that is shared counts each time it occurs, as it would when copied or written.
    """

    def __init__(self, origin: str = "") -> None:
        self._prefix = f"{origin}: " if origin else ""
        self.values = self._characters = 0

    def add(self, value: object, keys: tuple[object, ...] = ()) -> None:
        """`keys` is where `value` sits."""
        if isinstance(value, _TEXTS):
            self._characters += len(value)
            if self._characters > TEXT.most:
                raise self._past(TEXT, keys)
        elif isinstance(value, int):
            if abs(value) >= TOO_MANY_DIGITS:
                raise self._past(DIGITS, keys)
        elif isinstance(value, _LISTS):
            self._enter(len(value), keys)
            for index, item in enumerate(value):
                self.add(item, (*keys, index))
        elif isinstance(value, _MAPPINGS):
            self._enter(len(value), keys)
            for key, item in value.items():
                self.add(key, keys)
                self.add(item, (*keys, key))

    def _enter(self, count: int, keys: tuple[object, ...]) -> None:
        self.values += count
        if len(keys) >= DEPTH.most:
            raise self._past(DEPTH, keys)
        if self.values > VALUES.most:
            raise self._past(VALUES, keys)
        if count > SOURCES.most and keys in SOURCE_LISTS:
            raise self._past(SOURCES, keys)

    def _past(self, limit: Limit, keys: tuple[object, ...]) -> RecipeError:
        return RecipeError(self._prefix + limit.problem(".".join(map(str, keys[:4]))[:200]))


def check_structure(values: object, origin: str = "") -> None:
    """Refuse nested values that are too deep or too large, before anything copies them."""
    NestedSize(origin).add(values)


def check_override(key: str, value: object) -> None:
    keys = tuple(key.split("."))
    DEPTH.check(len(keys), ".".join(keys[:4]))
    NestedSize().add(value, keys)
