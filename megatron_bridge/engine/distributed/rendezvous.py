"""What the ranks settle through the rendezvous store, before they make process groups.

Ranks that disagree on their backend would wait for each other until the timeout, without a word.
"""

import json
from dataclasses import asdict, replace

from torch._C._distributed_c10d import Store

from megatron_bridge.engine.distributed.devices import DeviceClaim, device_problem
from megatron_bridge.engine.distributed.network import interface_problem, outward_address
from megatron_bridge.errors import RecipeError
from megatron_bridge.placement import Placement


def roll_call(store: Store | None, placement: Placement, claim: DeviceClaim) -> str | None:
    """Every rank raises any rank's problem. Returns the first outward address that a rank has.

    Without a store, a rank speaks only for itself.
    """
    claim = replace(claim, problem=claim.problem or interface_problem())
    problem, peer = claim.problem, None
    if store is not None and placement.world_size > 1:
        problem, peer = _exchange(store, placement, claim)
    if problem is not None:
        raise RecipeError(problem)
    return peer


def _exchange(
    store: Store, placement: Placement, claim: DeviceClaim
) -> tuple[str | None, str | None]:
    ranks = range(placement.world_size)
    store.set(f"claim/{placement.rank}", json.dumps([asdict(claim), outward_address(placement)]))
    if placement.rank == 0:  # one reader, so that the store's load grows only with the ranks
        answers = [json.loads(store.get(f"claim/{rank}")) for rank in ranks]
        problem = device_problem([DeviceClaim(**fields) for fields, _ in answers])
        peer = next((address for _, address in answers if address), None)
        store.set("verdict", json.dumps([problem, peer]))
    problem, peer = json.loads(store.get("verdict"))
    if problem is not None:  # the store may end with the main rank
        store.set(f"told/{placement.rank}", "")
        if placement.rank == 0:
            store.wait([f"told/{rank}" for rank in ranks])
    return problem, peer
