"""One object of an optimizer class, whose parameters' rates and state are handled by name."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_bridge.core.optimizer_plan import OptimizerChoice
from megatron_bridge.errors import InputError

State = dict[str, Any]
"""What an optimizer keeps for one parameter, under `state`. Counters that its parameters share are
under `group` and `attributes`, and the rest of an overridden `state_dict` under `extra`."""

_SET_BY_THE_TRAINER = ("lr", "weight_decay")


class Rate(NamedTuple):
    lr_mult: float = 1.0
    weight_decay: float = 0.0


class Instance:
    """The object is built at the first step, when its constructor can read the real weights."""

    def __init__(self, choice: OptimizerChoice, parameters: dict[str, Tensor]) -> None:
        self.choice, self.parameters = choice, parameters
        self._names = {id(parameter): name for name, parameter in parameters.items()}
        self._rates: Mapping[str, Rate] = defaultdict(Rate)
        self.load({})

    def load(self, states: Mapping[str, State]) -> None:
        """Start again from these states, which may come from other instances."""
        self._loaded, self._is_first_step_after_load = dict(states), bool(states)
        self._optimizer: torch.optim.Optimizer | None = None
        self._initial_groups: list[dict[str, Any]] = []
        self._initial_attributes: dict[str, Any] = {}

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        return self._optimizer or self._build()

    def set_rates(self, rates: Mapping[str, Rate]) -> None:
        self._rates = rates
        if self._optimizer is not None:
            self._split_groups(self._optimizer)

    def rates_of_groups(self, lr: float) -> list[tuple[dict[str, Any], float, float]]:
        """Each parameter group, with the learning rate and the weight decay that it is due."""
        due = []
        for group, initial in zip(self.optimizer.param_groups, self._initial_groups, strict=True):
            rate = self._rates[group["param_names"][0]] if group["params"] else Rate()
            # A constructor may give its groups different rates, which a scheduler keeps in ratio.
            peak = self.choice.arguments.get("lr")
            ratio = float(initial.get("lr", peak)) / peak if peak else 1.0
            due.append((group, lr * rate.lr_mult * ratio, rate.weight_decay))
        return due

    def set_lr(self, lr: float) -> None:
        for group, own_lr, weight_decay in self.rates_of_groups(lr):
            if "lr" in self.choice.arguments:
                group["lr"] = own_lr
            if "weight_decay" in self.choice.arguments:
                group["weight_decay"] = weight_decay

    def step(self, lr: float | None) -> None:
        """Without `lr`, the groups keep the rates that they have."""
        if lr is not None:
            self.set_lr(lr)
        try:
            with torch.no_grad():
                self.optimizer.step()
        except KeyError as error:
            if not self._is_first_step_after_load:
                raise
            raise InputError(
                f"{self.choice.key}: {self.choice.label} looks for the state {error}, which the "
                "checkpoint lacks. Undo the change of its options or its code, or start a new run "
                "from the weights, with init_from and another run_dir."
            ) from error
        self._is_first_step_after_load = False

    def states(self) -> dict[str, State]:
        """By parameter. The tensors are the optimizer's own, not copies."""
        if (optimizer := self._optimizer) is None:
            return self._loaded
        extra = dict(optimizer.state_dict())
        extra.pop("param_groups", None)
        by_index = dict(extra.pop("state", {}))
        own = [by_index.pop(index, {}) for index in range(len(self._names_in_order(optimizer)))]
        if by_index:  # entries of `self.state` whose key is no parameter
            extra["state"] = by_index
        shared = {"attributes": _changed_scalars(vars(optimizer), self._initial_attributes)}
        shared |= {"extra": extra}
        states, own_in_order = {}, iter(own)
        for group, initial in zip(optimizer.param_groups, self._initial_groups, strict=True):
            counters = _changed_scalars(group, initial)
            for name in group["param_names"]:
                parts = {"state": next(own_in_order), "group": counters, **shared}
                states[name] = {k: v for k, v in parts.items() if not isinstance(v, dict) or v}
        return states

    def _build(self) -> torch.optim.Optimizer:
        parameters, arguments = list(self.parameters.values()), self.choice.arguments
        if self.choice.kind is not None:
            optimizer = self.choice.kind(parameters, **arguments)
        else:  # the constructor would refuse ZeRO-1's views, and a rank that has none
            optimizer = torch.optim.AdamW([{"params": []}], **arguments)
            optimizer.param_groups[0]["params"] = parameters
        self._initial_attributes = _snapshot(vars(optimizer))
        self._initial_groups = [_snapshot(group) for group in optimizer.param_groups]
        if self._loaded:
            self._restore(optimizer)
        self._split_groups(optimizer)
        for group in optimizer.param_groups:
            for name in group["param_names"]:
                group.update(self._loaded.get(name, {}).get("group", {}))
        self._optimizer, self._loaded = optimizer, {}
        return optimizer

    def _restore(self, optimizer: torch.optim.Optimizer) -> None:
        own = {name: each["state"] for name, each in self._loaded.items() if "state" in each}
        shared = next(iter(self._loaded.values()))
        extra = dict(shared.get("extra", {}))
        others = extra.pop("state", {})
        kind, base = type(optimizer), torch.optim.Optimizer
        if kind.load_state_dict is base.load_state_dict:  # which would cast every tensor to fp32
            optimizer.state.update({self.parameters[name]: own[name] for name in own} | others)
        else:
            names = enumerate(self._names_in_order(optimizer))
            by_index = {index: own[name] for index, name in names if name in own}
            fresh = optimizer.state_dict()
            state = fresh.get("state", {}) | by_index | others
            optimizer.load_state_dict(fresh | extra | {"state": state})
        vars(optimizer).update(shared.get("attributes", {}))

    def _names_in_order(self, optimizer: torch.optim.Optimizer) -> list[str]:
        return [self._names[id(p)] for group in optimizer.param_groups for p in group["params"]]

    def _split_groups(self, optimizer: torch.optim.Optimizer) -> None:
        """Split each group whose parameters differ in their rates, or in their loaded counters.

        In place, since a wrapper shares its list of groups with the optimizer inside it.
        """
        for group, initial in list(zip(optimizer.param_groups, self._initial_groups, strict=True)):
            members = defaultdict(list)
            for parameter in group["params"]:
                name = self._names[id(parameter)]
                counters = self._loaded.get(name, {}).get("group", {})
                values = frozenset((key, float(value)) for key, value in counters.items())
                members[self._rates[name], values].append(parameter)
            first, *others = members.values() or [[]]
            for parameters in others:
                optimizer.param_groups.append(_snapshot(group) | {"params": parameters})
                self._initial_groups.append(initial)
            group["params"] = first
        for group in optimizer.param_groups:
            group["param_names"] = [self._names[id(each)] for each in group["params"]]


def _is_scalar(value: object) -> bool:
    return value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, int | float)


def _snapshot(values: Mapping[str, Any]) -> dict[str, Any]:
    """A copy that a counter's change in place does not reach."""
    return {
        key: value.clone() if isinstance(value, Tensor) and _is_scalar(value) else value
        for key, value in values.items()
    }


def _changed_scalars(values: Mapping[str, Any], initial: Mapping[str, Any]) -> dict[str, Any]:
    """Counters and the like. A setting is left out, so that a resume may change it."""
    return {
        key: value
        for key, value in values.items()
        if key not in _SET_BY_THE_TRAINER
        and _is_scalar(value)
        and not (_is_scalar(initial.get(key)) and float(initial[key]) == float(value))
    }
