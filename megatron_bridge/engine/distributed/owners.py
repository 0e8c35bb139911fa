"""Gives each matrix one owning rank, and divides a rank's matrices into buckets."""

import heapq
from collections import defaultdict
from collections.abc import Mapping, Sequence

from megatron_bridge.core.matrices import Matrix


def choose_owners(
    holders: Mapping[Matrix, int], state_bytes: Mapping[Matrix, int], stages: Sequence[int]
) -> dict[Matrix, int]:
    """An owner is in the matrix's pipeline stage. `stages` has the stage of each rank.

    A matrix stays with its holder, the rank that has most of it, if that does not give the holder
    more than its share of the stage's state or work. The others go, largest first, to the rank
    with the least state. So no rank has more state than its share and one matrix.
    """
    by_stage = defaultdict(list)
    for matrix in sorted(holders, key=lambda each: (-state_bytes[each], -each.work)):
        by_stage[stages[holders[matrix]]].append(matrix)
    owners = {}
    for stage, matrices in by_stage.items():
        loads = {rank: (0, 0) for rank, each in enumerate(stages) if each == stage}
        share_of_state = sum(state_bytes[each] for each in matrices) / len(loads)
        share_of_work = sum(each.work for each in matrices) / len(loads)
        for matrix in matrices:
            state, work = loads[holders[matrix]]
            state, work = state + state_bytes[matrix], work + matrix.work
            if state <= share_of_state and work <= share_of_work:
                owners[matrix], loads[holders[matrix]] = holders[matrix], (state, work)
        lightest_first = sorted((state, work, rank) for rank, (state, work) in loads.items())
        for matrix in matrices:
            if matrix not in owners:
                state, work, owners[matrix] = lightest_first[0]
                loaded = state + state_bytes[matrix], work + matrix.work, owners[matrix]
                heapq.heapreplace(lightest_first, loaded)
    return owners


def fill_buckets(owners: Mapping[Matrix, int], most: float) -> dict[int, list[list[Matrix]]]:
    """Each owner's buckets. One has at most `most` elements, or else a single matrix.

    The costliest come first, so that all ranks take about as long over their n-th bucket.
    """
    buckets: dict[int, list[list[Matrix]]] = defaultdict(list)
    filled: dict[int, int] = {}
    for matrix in sorted(owners, key=lambda each: (-each.work, sorted(each.shape))):
        owner = owners[matrix]
        if owner not in filled or filled[owner] + matrix.size > most:
            buckets[owner].append([])
            filled[owner] = 0
        buckets[owner][-1].append(matrix)
        filled[owner] += matrix.size
    return buckets
