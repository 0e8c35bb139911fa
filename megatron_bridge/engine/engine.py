"""One rank's model, optimizer and pipeline, as `run.engine` gives them."""

from dataclasses import dataclass

from megatron_bridge.core.saved_state import SCALING
from megatron_bridge.engine.distributed.spans import Span
from megatron_bridge.engine.distributed.world import World
from megatron_bridge.engine.low_precision import Quantization
from megatron_bridge.engine.model.model import Model
from megatron_bridge.engine.optim.optimizer import Optimizer
from megatron_bridge.engine.optim.parameter_state import ShardedStates
from megatron_bridge.engine.pipeline import Pipeline


@dataclass(frozen=True)
class BuiltModel:
    """What exists in `ModelBuilt`, while hooks may still freeze and patch."""

    world: World
    model: Model
    quantization: Quantization


@dataclass(frozen=True)
class Engine(BuiltModel):
    optimizer: Optimizer
    pipeline: Pipeline
    states: ShardedStates
    kernels: dict[str, str]

    def spans_to_save(self) -> list[Span]:
        """This rank's part of a checkpoint. Over all ranks, each element appears once."""
        scaling = self.quantization.scaling_to_write()
        return [
            *self.optimizer.spans_to_save(),
            *self.states.spans_to_save(),
            *self.model.spans_to_save(),
            *(Span.of_tensor(SCALING + key, tensor) for key, tensor in scaling.items()),
        ]
