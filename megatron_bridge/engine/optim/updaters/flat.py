"""Updates this rank's flat shards, with a class that treats each element alone."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from megatron_bridge.core.matrices import Matrix
from megatron_bridge.core.optimizer_plan import OptimizerChoice
from megatron_bridge.core.saved_state import moment_key
from megatron_bridge.engine.distributed.spans import Span
from megatron_bridge.engine.optim.ddp import OptimizerSlice, without_padding
from megatron_bridge.engine.optim.updaters.instance import Instance, Rate
from megatron_bridge.engine.optim.updaters.probe import Traits
from megatron_bridge.engine.optim.updaters.stored_state import MOMENTS, StateReader, spans_of_slice
from megatron_bridge.engine.optim.whole_matrices import reduced_gradient


class FlatUpdater:
    def __init__(
        self,
        choice: OptimizerChoice,
        slots: Sequence[OptimizerSlice],
        matrices: Mapping[str, Sequence[Matrix]],
        traits: Traits,
    ) -> None:
        self.choice, self._matrices, self._traits = choice, matrices, traits
        parameters = {slot.shard.name: self._parameter_of(slot) for slot in slots}
        self._slots = {s.shard.name: s for s in slots if len(parameters[s.shard.name])}
        self._parameters = {name: parameters[name] for name in self._slots}
        self._instances = [Instance(choice, self._parameters)]

    def set_rates(self, rates: Mapping[str, Rate]) -> None:
        for instance in self._instances:
            instance.set_rates(rates)

    def step(self, lr: float, gradient_factor: float, seed: int) -> None:
        if not self._slots:
            return
        pairs = [(self._parameters[name], slot) for name, slot in self._slots.items()]
        gradients = [reduced_gradient(slot)[: len(parameter)] for parameter, slot in pairs]
        if gradient_factor != 1.0:
            torch._foreach_mul_(gradients, gradient_factor)
        for (parameter, _), gradient in zip(pairs, gradients, strict=True):
            parameter.grad = gradient.clone() if self._traits.keeps_gradients else gradient
        for instance in self._instances:
            instance.step(lr)
        for parameter, slot in pairs:
            parameter.grad = None
            if parameter.data_ptr() != slot.master.data_ptr():  # the class assigned `data`
                parameter.data = slot.master.detach()[: len(parameter)].copy_(parameter.detach())

    def spans_to_save(self) -> Iterator[Span]:
        for instance in self._instances:
            for name, state in instance.states().items():
                if state and not (slot := self._slots[name]).is_copy:
                    length = len(self._parameters[name])
                    yield from spans_of_slice(slot, length, self._matrices[name], state)

    def load(self, reader: StateReader) -> None:
        self._drop_state(reader)
        for instance in self._instances:
            states = {
                name: reader.of_slice(self._slots[name], len(p), self._matrices[name], self.choice)
                for name, p in instance.parameters.items()
            }
            instance.load({name: state for name, state in states.items() if state})

    def _drop_state(self, reader: StateReader) -> None:
        """Parameters that were unfrozen later get other objects, whose counters start at zero."""
        cohorts: dict[int, dict[str, Tensor]] = defaultdict(dict)
        for name, parameter in self._parameters.items():
            cohorts[reader.steps_of(name)][name] = parameter
        self._instances = [Instance(self.choice, each) for each in cohorts.values()]

    def _parameter_of(self, slot: OptimizerSlice) -> Tensor:
        return torch.nn.Parameter(without_padding(slot.master.detach(), slot))


class FusedAdamW(FlatUpdater):
    """Its kernel scales the gradients as it reads them, which saves a pass over them."""

    @property
    def instance(self) -> Instance:
        """It counts each parameter's steps, so one object serves them all."""
        return self._instances[0]

    def step(self, lr: float, gradient_factor: float, seed: int) -> None:
        """The groups have their rates already, which a hook may have changed since."""
        adam: Any = self.instance.optimizer
        if gradient_factor != 1.0 and self._slots:  # without a scale, it writes no gradients back
            master = next(iter(self._slots.values())).master
            adam.grad_scale = master.new_full((), 1 / gradient_factor)
        self.instance.step(lr=None)
        adam.grad_scale = None

    def spans_to_save(self) -> Iterator[Span]:
        if not self.choice.stores_moments:
            yield from super().spans_to_save()
            return
        for name, state in self.instance.states().items():
            if "state" in state and not (slot := self._slots[name]).is_copy:
                for moment in MOMENTS:
                    values = state["state"][moment]
                    yield Span.of_shard(moment_key(moment, name), slot.shard, values, slot.start)

    def _drop_state(self, reader: StateReader) -> None:
        self.instance.load({})

    def _parameter_of(self, slot: OptimizerSlice) -> Tensor:
        return slot.master
