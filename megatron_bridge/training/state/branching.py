"""Starts a branch: loads another run's checkpoint as a resume would, and only reads it."""

import logging
from dataclasses import replace

from megatron_bridge.engine.distributed.world import World
from megatron_bridge.engine.engine import Engine
from megatron_bridge.errors import InputError
from megatron_bridge.planning.from_checkpoint.branch_checks import done_at_branch
from megatron_bridge.planning.from_checkpoint.resume_checks import applied_changes, kernel_changes
from megatron_bridge.planning.from_checkpoint.trunk import Trunk
from megatron_bridge.planning.plan import Plan
from megatron_bridge.training.state.rollback import Rollbacks

_log = logging.getLogger(__name__)


def with_agreed_trunk(plan: Plan, world: World) -> Plan:
    """The main rank's choice counts, since a running trunk may save between the ranks' plans."""
    if plan.recipe.branch_from is None:
        return plan
    ancestry = world.from_main(plan.ancestry)
    return replace(plan, ancestry=ancestry, timeline=replace(plan.timeline, past=ancestry.past))


def load_trunk(trunk: Trunk, rollbacks: Rollbacks, plan: Plan, engine: Engine) -> None:
    """A collective."""
    path, manifest, ranks = trunk.path, trunk.manifest, engine.world.ranks
    with rollbacks.bus.phase("load"):
        damage = rollbacks.snapshots.restore(path, manifest, branching=True)
    if damage:
        raise InputError(
            f"branch_from: {path} is damaged, or its run has just pruned it: {damage}. "
            "Name another checkpoint."
        )
    if ranks.is_main:  # an earlier attempt in this folder may have left rollbacks of its own
        rollbacks.folder.write_rollbacks([])
    rollbacks.resume(path, manifest)
    if ranks.is_main:
        changes = applied_changes(plan.recipe, plan.hooks, manifest, ranks.world_size)
        changes += kernel_changes(manifest, engine.kernels)
        changes += done_at_branch(plan.recipe, plan.corpus, plan.optimizers, trunk)
        _log.info("Branching from %s%s", path, "".join(f"\n  {change}" for change in changes))
