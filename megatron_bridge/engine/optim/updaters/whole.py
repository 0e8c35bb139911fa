"""Updates whole matrices, each on the rank that owns it and keeps its state."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from megatron_bridge.core.matrices import Matrix
from megatron_bridge.core.optimizer_plan import OptimizerChoice
from megatron_bridge.engine.distributed.spans import Span
from megatron_bridge.engine.distributed.world import World
from megatron_bridge.engine.optim.ddp import OptimizerSlice
from megatron_bridge.engine.optim.updaters.instance import Instance, Rate
from megatron_bridge.engine.optim.updaters.probe import Traits, state_bytes
from megatron_bridge.engine.optim.updaters.stored_state import StateReader, spans_of_matrix
from megatron_bridge.engine.optim.whole_matrices import (
    WholeMatrices,
    master_weights,
    reduced_gradient,
)
from megatron_bridge.seeds import derive_seed


class WholeUpdater:
    """Each bucket has an optimizer object of its own, so every object steps once in an update.

    Creating one and `step` are collectives.
    """

    def __init__(
        self,
        choices: Mapping[Matrix, OptimizerChoice],
        traits: Mapping[OptimizerChoice, Traits],
        slots: Sequence[OptimizerSlice],
        is_replicated: bool,
        world: World,
    ) -> None:
        self._world, self._choices, self._traits = world, choices, traits
        sizes = {matrix: state_bytes(choice, matrix.shape) for matrix, choice in choices.items()}
        is_coupled = any(traits[choice].couples_parameters for choice in choices.values())
        is_one_bucket = is_coupled and world.ranks.world_size == 1
        self._whole = WholeMatrices(world, sizes, slots, is_replicated, is_one_bucket)
        self._make_instances(steps_of=lambda name: 0)

    def set_rates(self, rates: Mapping[str, Rate]) -> None:
        for instance, matrices in self._instances.items():
            instance.set_rates({each.name: rates[each.parameter] for each in matrices})

    def step(self, lr: float, gradient_factor: float, seed: int) -> None:
        update = functools.partial(self._update_bucket, lr, gradient_factor, seed)
        with self._world.private_randomness():
            self._whole.apply(update, master_weights, reduced_gradient)

    def spans_to_save(self) -> Iterator[Span]:
        for instance, matrices in self._instances.items():
            states = instance.states()
            for matrix in matrices:
                if states.get(matrix.name):
                    yield from spans_of_matrix(matrix, states[matrix.name], self._world.device)

    def load(self, reader: StateReader) -> None:
        self._make_instances(reader.steps_of)  # frees the old state first
        for instance, matrices in self._instances.items():
            states = {each.name: reader.of_matrix(each, instance.choice) for each in matrices}
            instance.load({name: state for name, state in states.items() if state})

    def _make_instances(self, steps_of: Callable[[str], int]) -> None:
        """Matrices that were unfrozen later get other objects, whose counters start at zero."""
        self._instances: dict[Instance, list[Matrix]] = {}
        for bucket in self._whole.buckets:
            members = defaultdict(list)
            for matrix in bucket:
                choice = self._choices[matrix]
                # With an object of its own, a matrix gets the same random numbers in any layout.
                cohort = matrix if self._traits[choice].is_random else steps_of(matrix.parameter)
                members[choice, cohort].append(matrix)
            for (choice, _), matrices in members.items():
                parameters: dict[str, Tensor] = {
                    each.name: torch.nn.Parameter(self._placeholder(each)) for each in matrices
                }
                self._instances[Instance(choice, parameters)] = matrices

    def _update_bucket(
        self,
        lr: float,
        gradient_factor: float,
        seed: int,
        weights: dict[Matrix, Tensor],
        gradients: dict[Matrix, Tensor],
    ) -> None:
        if gradient_factor != 1.0:
            torch._foreach_mul_(list(gradients.values()), gradient_factor)
        for instance, matrices in self._instances.items():
            if matrices[0] not in weights:
                continue
            parameters = {each: instance.parameters[each.name] for each in matrices}
            for matrix, parameter in parameters.items():
                parameter.data, parameter.grad = weights[matrix], gradients.pop(matrix)
            self._world.reseed(derive_seed(seed, matrices[0].name))
            instance.step(lr)
            for matrix, parameter in parameters.items():
                weights[matrix] = parameter.detach()
                parameter.grad, parameter.data = None, self._placeholder(matrix)

    def _placeholder(self, matrix: Matrix) -> Tensor:
        """Between updates, a parameter has its shape but no memory."""
        return torch.zeros((), device=self._world.device).expand(matrix.shape)
