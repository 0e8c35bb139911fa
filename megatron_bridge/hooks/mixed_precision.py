"""Training in 16 bits."""

from megatron_bridge.core import events
from megatron_bridge.core.hook import Hook
from megatron_bridge.core.precision import DType, LossScaling


class MixedPrecision(Hook, LossScaling):
    """Compute in bf16 or fp16, with master weights, gradient sums and the optimizer in fp32."""

    dtype: DType = "bf16"

    def on_setup(self, event: events.Setup) -> None:
        event.set_precision(self.dtype, **self.model_dump(include=set(LossScaling.model_fields)))

    def on_step_end(self, event: events.StepEnd) -> None:
        if self.dtype == "fp16":
            event.run.log("loss_scale", event.loss_scale, reduce="max")
