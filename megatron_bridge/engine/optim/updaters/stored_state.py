"""An optimizer's state in a checkpoint: for each matrix a JSON description, and its tensors.

Flat shards and whole matrices store the same, so either can resume from the other.
"""

import json
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from megatron_bridge.core.matrices import Matrix
from megatron_bridge.core.optimizer_plan import OptimizerChoice
from megatron_bridge.core.saved_state import moment_key, optimizer_state_key
from megatron_bridge.core.state_encoding import decode, dtype_named, encode
from megatron_bridge.engine.distributed.shards import Block
from megatron_bridge.engine.distributed.spans import SavedTensors, Span
from megatron_bridge.engine.optim.ddp import OptimizerSlice
from megatron_bridge.engine.optim.updaters.instance import State

MOMENTS = ("exp_avg", "exp_avg_sq")


def spans_of_matrix(matrix: Matrix, state: State, device: torch.device) -> Iterator[Span]:
    key = optimizer_state_key(matrix.name)
    description, tensors = encode(state, key, device, _where(matrix))
    yield _json_span(key, description)
    yield from (Span.of_tensor(name, tensor) for name, tensor in tensors.items())


def spans_of_slice(
    slot: OptimizerSlice, length: int, matrices: Sequence[Matrix], state: State
) -> Iterator[Span]:
    """A tensor of the slice's `length` has a value for each element. Ranks share the rest."""
    for matrix in matrices:
        key = optimizer_state_key(matrix.name)
        stored_shapes = {(length,): matrix.shape}
        description, tensors = encode(state, key, slot.master.device, _where(matrix), stored_shapes)
        has_first_element = slot.start == 0 and not any(slot.shard.blocks[0].offset)
        if has_first_element:
            yield _json_span(key, description)
        for name, tensor in tensors.items():
            if tensor.shape == (length,):
                yield Span.of_matrix(name, matrix, slot.shard, tensor, slot.start)
            elif has_first_element:
                yield Span.of_tensor(name, tensor)


class StateReader:
    """Reads the state of a matrix or of a slice. It is empty if the checkpoint has none."""

    def __init__(
        self,
        saved: SavedTensors,
        names: Container[str],
        steps_of: Callable[[str], int],
        device: torch.device,
    ) -> None:
        """Only the parameters in `names` get a state.

        `steps_of` gives a parameter's number of updates, which AdamW's moments do not store.
        """
        self._saved, self._names, self.steps_of, self._device = saved, names, steps_of, device
        self._unfilled: list[Span] = []

    def finish(self) -> None:
        """Fill the tensors that were returned empty, in one pass over the files."""
        self._saved.fill(self._unfilled)

    def of_matrix(self, matrix: Matrix, choice: OptimizerChoice) -> State:
        def read_moment(key: str) -> Tensor:
            values = torch.empty(matrix.shape, device=self._device)
            stored_shape = tuple(self._saved.index[key].shape)
            blocks = _places_in_parameter(matrix)
            self._unfilled.append(Span(key, values.view(-1), 0, matrix.shape, stored_shape, blocks))
            return values

        return self._read(matrix, choice, self._saved.whole, read_moment)

    def of_slice(
        self, slot: OptimizerSlice, length: int, matrices: Sequence[Matrix], choice: OptimizerChoice
    ) -> State:
        def read(key: str) -> Tensor:
            stored = self._saved.index[key]
            if tuple(stored.shape) != matrices[0].shape:
                return self._saved.whole(key)
            values = slot.master.new_zeros(length, dtype=dtype_named(stored.dtype))
            keys = [f"{optimizer_state_key(m.name)}/{key.rpartition('/')[2]}" for m in matrices]
            self._saved.fill(
                Span.of_matrix(each, matrix, slot.shard, values, slot.start)
                for each, matrix in zip(keys, matrices, strict=True)
            )
            return values

        def read_moment(key: str) -> Tensor:
            values = slot.master.new_zeros(length)
            self._unfilled.append(Span.of_shard(key, slot.shard, values, slot.start))
            return values

        return self._read(matrices[0], choice, read, read_moment)

    def _read(
        self,
        matrix: Matrix,
        choice: OptimizerChoice,
        read: Callable[[str], Tensor],
        read_moment: Callable[[str], Tensor],
    ) -> State:
        saved, name, key = self._saved, matrix.parameter, optimizer_state_key(matrix.name)
        if name not in self._names:
            return {}
        if key in saved.index:
            state: State = decode(
                json.loads(saved.whole(key).numpy().tobytes()), read, self._device
            )
        elif moment_key(MOMENTS[0], name) in saved.index:
            moments = {each: read_moment(moment_key(each, name)) for each in MOMENTS}
            state = {"state": {"step": torch.tensor(float(self.steps_of(name))), **moments}}
        else:
            return {}
        own = state.get("state")
        if choice.arguments.get("fused") and isinstance(own, dict) and "step" in own:
            own["step"] = own["step"].to(self._device)  # torch's other kernels count on the host
        return state


def _places_in_parameter(matrix: Matrix) -> tuple[Block, ...]:
    everything, origin = (slice(None),) * len(matrix.shape), (0,) * len(matrix.shape)
    blocks, start = [], 0
    for rows in matrix.rows:
        local = slice(start, start + len(rows)), *everything[1:]
        blocks.append(Block(local, (rows.start, *origin[1:])))
        start += len(rows)
    return tuple(blocks) or (Block(everything, origin),)


def _where(matrix: Matrix) -> str:
    return f"the optimizer's saved state of {matrix.name}"


def _json_span(key: str, description: Any) -> Span:
    content = bytearray(json.dumps(description).encode())
    return Span.of_tensor(key, torch.frombuffer(content, dtype=torch.uint8))
