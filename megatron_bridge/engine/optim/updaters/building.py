"""Builds what updates each trained parameter, by the optimizer class that the recipe gives it."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence

from megatron_bridge.core.matrices import FusedLayout
from megatron_bridge.core.optimizer_plan import OptimizerChoice, OptimizerPlan, ParameterSettings
from megatron_bridge.engine.distributed.world import World
from megatron_bridge.engine.model.model import Model
from megatron_bridge.engine.optim.ddp import OptimizerSlice
from megatron_bridge.engine.optim.updaters.flat import FlatUpdater, FusedAdamW
from megatron_bridge.engine.optim.updaters.probe import Traits, probe, warnings_about
from megatron_bridge.engine.optim.updaters.whole import WholeUpdater

Updater = FlatUpdater | WholeUpdater

_log = logging.getLogger(__name__)


def build_updaters(
    plan: OptimizerPlan,
    settings: Mapping[str, ParameterSettings],
    model: Model,
    slots: Sequence[OptimizerSlice],
    is_replicated: bool,
    world: World,
) -> list[Updater]:
    """`settings` has the trained parameters. A collective, if some class needs whole matrices."""
    config = model.config
    layout = FusedLayout(
        config.num_attention_heads,
        config.num_query_groups,
        config.kv_channels,
        config.gated_linear_unit,
    )
    matrices = {name: layout.split(name, model.shapes[name]) for name in settings}
    names: dict[OptimizerChoice, list[str]] = defaultdict(list)
    for name, each in settings.items():
        names[each.choice].append(name)
    traits = {
        choice: probe(choice, (len(model.shapes[n]) for n in names[choice]), world.device)
        if choice.kind
        else Traits()
        for choice in names
    }
    if world.ranks.is_main:
        _warn(plan, traits, world.ranks.world_size)
    updaters: list[Updater] = []
    for choice in names:
        if choice.is_elementwise:
            own = [slot for slot in slots if settings[slot.shard.name].choice is choice]
            kind = FusedAdamW if choice.is_fused_adamw else FlatUpdater
            updaters.append(kind(choice, own, matrices, traits[choice]))
    whole = {
        matrix: each.choice
        for name, each in settings.items()
        if not each.choice.is_elementwise
        for matrix in matrices[name]
    }
    if whole:
        updaters.append(WholeUpdater(whole, traits, slots, is_replicated, world))
    return updaters


def _warn(plan: OptimizerPlan, traits: Mapping[OptimizerChoice, Traits], world_size: int) -> None:
    notes = list(plan.unused_settings(traits))
    for choice in plan.choices:
        if choice in traits:
            notes += warnings_about(choice, traits[choice], world_size)
        elif choice.kind:
            notes.append(f"{choice.key}: {choice.label} has no trained parameter to update.")
    for note in notes:
        _log.warning("%s", note)
