"""State for each trained weight, sharded as the optimizer's is."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch

from megatron_bridge.core.parameter_state import Initial, ParameterState
from megatron_bridge.engine.optim.optimizer import Optimizer
from megatron_bridge.errors import InputError


class ShardedState(ParameterState):
    def __init__(
        self, optimizer: Optimizer, owner: str | None, initial: Initial, on_host: bool
    ) -> None:
        self._optimizer, self.owner = optimizer, owner
        self.initial: Initial = initial
        self.on_host = on_host
        self._masters = {slot.shard.name: slot.master.detach() for slot in optimizer.slots}
        self._values = {
            name: torch.empty_like(master, device="cpu" if on_host else None)
            for name, master in self._masters.items()
        }
        self.reset()

    def __getitem__(self, name: str) -> torch.Tensor:
        return self._values[name]

    def __setitem__(self, name: str, values: torch.Tensor) -> None:
        self._values[name].copy_(values.detach())

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    @property
    def weights(self) -> Mapping[str, torch.Tensor]:
        self._optimizer.adopt_edits()
        return self._masters

    @property
    def gradients(self) -> Mapping[str, torch.Tensor]:
        slots = self._optimizer.slots
        found = {s.shard.name: s.master.grad for s in slots if s.master.grad is not None}
        if len(found) < len(slots):
            raise InputError("there are no gradients yet. Read them in on_gradients_ready.")
        self._optimizer.gradient_scale.show()
        return found

    def reset(self) -> None:
        for name, weights in self.weights.items():
            if self.initial == "weights":
                self._values[name].copy_(weights)
            else:
                self._values[name].zero_()

    def move(self, on_host: bool) -> None:
        if on_host != self.on_host:
            self.on_host = on_host
            for name, master in self._masters.items():
                self._values[name] = self._values[name].to("cpu" if on_host else master.device)

    @contextmanager
    def standing_in(self) -> Iterator[None]:
        """A collective. The two trade places, which needs no second copy of the weights."""
        self._trade_places()
        yield
        self._trade_places()

    def _trade_places(self) -> None:
        for name, master in self.weights.items():
            held = master.clone()
            master.copy_(self._values[name])
            self._values[name].copy_(held)
        self._optimizer.publish_weights()
