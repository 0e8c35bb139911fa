"""The recipe's `train` section (duration and batch sizes) and its `numeric_checks` section."""

from typing import Annotated, Any, Self

from pydantic import AfterValidator, PlainSerializer, PlainValidator, model_validator

from megatron_bridge import limits
from megatron_bridge.config.sections.base import Positive, Section, keys_given
from megatron_bridge.config.units import PositiveCount, parse_count, parse_integer, up_to

DURATIONS = ("train_iters", "train_samples", "train_tokens", "train_epochs")


def _read_batch_size(written: Any) -> int | dict[int, int]:
    pairs = written.items() if isinstance(written, dict) else [(0, written)]
    limits.SCHEDULE.check(len(pairs))
    sizes = dict(sorted((parse_count(at), limits.BATCH(parse_integer(size))) for at, size in pairs))
    if min(sizes, default=None) != 0:
        raise ValueError("a schedule starts at 0 samples, as in {0: 8, 1024: 16}")
    if min(sizes.values()) < 1:
        raise ValueError("a batch holds at least one sample")
    return sizes if isinstance(written, dict) else sizes[0]


class TrainConfig(Section):
    """Exactly one key sets the duration. A run ends after the first step that reaches it."""

    train_iters: Annotated[PositiveCount, up_to(limits.STEPS)] | None = None
    """The duration in steps (iterations), including steps whose update was skipped."""
    train_samples: Annotated[PositiveCount, up_to(limits.SAMPLES)] | None = None
    """The duration in samples consumed."""
    train_tokens: PositiveCount | None = None
    """The duration in tokens consumed. Every sample counts `seq_length`, padding included."""
    train_epochs: Annotated[Positive, AfterValidator(limits.EPOCHS)] | None = None
    """The duration in epochs, which may be fractional. Not available with streaming data."""
    global_batch_size: Annotated[
        int | dict[int, int],
        PlainValidator(_read_batch_size, json_schema_input_type=int | dict[int, int]),
        PlainSerializer(lambda sizes: sizes),
    ]
    """Samples per step, or a batch-size ramp-up by samples consumed: `{0: 8, 1024: 16}`. Each size
    must be a multiple of `micro_batch_size` times the data-parallel size; the quotient is the
    number of gradient accumulation steps."""
    micro_batch_size: Annotated[PositiveCount, up_to(limits.BATCH)]
    """Samples per forward pass on a data-parallel replica. Gradient accumulation makes up the
    global batch, so this changes speed and memory but not the result."""

    @property
    def batch_sizes(self) -> dict[int, int]:
        """Each global batch size, keyed by the number of consumed samples at which it starts."""
        sizes = self.global_batch_size
        return sizes if isinstance(sizes, dict) else {0: sizes}

    @model_validator(mode="after")
    def _has_one_duration(self) -> Self:
        given = keys_given(self, *DURATIONS)
        if not given:
            raise ValueError(f"give the duration by one of {', '.join(DURATIONS)}.")
        if len(given) > 1:
            removals = " or ".join(f"train.{key}=null" for key in given)
            raise ValueError(
                f"{' and '.join(given)} each give the duration. Keep one, "
                f"and remove the rest (as an override: {removals})."
            )
        return self


class NumericChecksConfig(Section):
    """Regardless of these keys, a NaN or infinite loss or gradient skips the update everywhere."""

    num_zeros: bool = False
    """Log the number of zeros in the gradient. Rounding can make it differ between layouts."""
    params_norm: bool = False
    """Log the L2 norm of the trainable weights after each update."""
    replica_hash_every: PositiveCount | None = None
    """Every this many steps, compare hashes of the ranks' copies of each weight and fail if they
    differ. This detects silent data corruption."""
    compare_replicas: bool = True
    """Make that comparison before the first step, at every save and at the end. Turn it off only if
    the replicas are meant to differ. A checkpoint holds just one of them."""
