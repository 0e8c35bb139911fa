"""Formats a run's plan for `megatron-hooks check`: layout, schedule, data, model and memory."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from megatron_bridge.checkpoint import listing
from megatron_bridge.checkpoint.run_folder import folder_problems, read_status
from megatron_bridge.config.recipe import home_key, home_of, tokens_per_sample
from megatron_bridge.config.sections.custom_model import CustomModelConfig
from megatron_bridge.config.sections.sources import source_names
from megatron_bridge.config.sections.transformers_model import AS_A_MODULE, TransformersModelConfig
from megatron_bridge.core.precision import DType
from megatron_bridge.core.progress import Source
from megatron_bridge.core.shapes import parameter_shapes
from megatron_bridge.data.sampling.blend import Blend, make_blend
from megatron_bridge.errors import InputError, RecipeError
from megatron_bridge.hooks import EMA, MixedPrecision
from megatron_bridge.planning.from_checkpoint.branch_checks import done_at_branch
from megatron_bridge.planning.from_checkpoint.resume_checks import applied_changes, resume_notes
from megatron_bridge.planning.loss_setup import keeps_a_reference
from megatron_bridge.planning.memory import MemoryEstimate
from megatron_bridge.planning.model_setup import parameter_count
from megatron_bridge.planning.optimizer_setup import plan_optimizers, try_optimizers
from megatron_bridge.planning.preview import Preview
from megatron_bridge.training.result import result_without_checkpoint

_LABELS = {"masters": "master weights", "moments": "optimizer state", "averages": "EMA"}
_NEEDS_DATA, _NEEDS_TRUNK = "unknown without the data", "unknown without the trunk"


class PlanReport:
    def __init__(self, preview: Preview) -> None:
        self._preview, self._recipe = preview, preview.recipe
        self._optimizers = plan_optimizers(self._recipe)
        self._resumed = next(listing.manifests_newest_first(home_of(self._recipe)), None)
        self._end: tuple[int, int] | None = None
        """The last step, and the number of samples consumed by then."""
        if timeline := preview.timeline:
            at = self._resumed.progress if self._resumed else None
            self._end = timeline.end(at.step, at.samples) if at else timeline.end()

    def __str__(self) -> str:
        sections = {
            "layout": self._layout(),
            "duration": self._duration(),
            "batch": self._batch(),
            "rate": self._learning_rate(),
            "optimizer": self._optimizer(),
            "data": self._data(),
            "model": self._model(),
            "memory": self._memory(),
            "hooks": iter([", ".join(self._preview.hooks) or "none"]),
            "folder": self._folder(),
            "left out": self._left_out(),
        }
        return "\n".join(
            f"{'' if number else title:<10}{line}"
            for title, lines in sections.items()
            for number, line in enumerate(lines)
        )

    def _layout(self) -> Iterator[str]:
        parallel = self._recipe.parallel
        line = f"{_counted(self._preview.world_size, 'rank')}: dp {self._preview.dp}"
        if parallel.cp > 1:
            line += f" x cp {parallel.cp}"
        line += f" x tp {parallel.tp} x pp {parallel.pp}"
        if parallel.vpp > 1:
            line += f", {parallel.vpp} chunks a stage"
        if parallel.ep > 1:
            line += f", experts over {parallel.ep} ranks"
        if parallel.shard != "optimizer":
            line += f", shard: {parallel.shard}"
        yield line

    def _duration(self) -> Iterator[str]:
        if self._end is None or (timeline := self._preview.timeline) is None:
            epochs = self._recipe.train.train_epochs
            yield f"{epochs:g} epochs, whose steps are {_NEEDS_DATA}" if epochs else _NEEDS_TRUNK
            return
        steps, samples = self._end
        tokens = self._tokens(", {}", timeline.tokens_at(samples))
        line = f"{_counted(steps, 'step')}, {_counted(samples, 'sample')}{tokens}"
        if timeline.past.step:
            line += f", with the trunk's {_counted(timeline.past.step, 'step')}"
        elif timeline.epoch_size:
            line += f", {samples / timeline.epoch_size:,.2f} epochs"
        yield line

    def _batch(self) -> Iterator[str]:
        train = self._recipe.train
        for start, size in train.batch_sizes.items():
            count = math.ceil(size / train.micro_batch_size / self._preview.dp)
            when = f"from sample {start:,}: " if len(train.batch_sizes) > 1 else ""
            noun = "microbatches" if count > 1 else "microbatch"
            tokens = self._tokens(" ({})", size * tokens_per_sample(self._recipe))
            yield (
                f"{when}{_counted(size, 'sample')}{tokens} a step, "
                f"in {count:,} {noun} of {train.micro_batch_size} on each rank"
            )

    def _learning_rate(self) -> Iterator[str]:
        optimizer, scheduler = self._recipe.optimizer, self._recipe.scheduler
        style, peak, floor = scheduler.lr_decay_style, f"{optimizer.lr:g}", f"{optimizer.min_lr:g}"
        if self._end is None or (timeline := self._preview.timeline) is None:
            unknown = _NEEDS_DATA if self._preview.ancestry else _NEEDS_TRUNK
            yield f"{style}, with a peak of {peak}; its lengths are {unknown}"
            return
        lengths = timeline.lr_schedule_lengths(scheduler, self._end[0])
        unit, scale = "step" if lengths.unit == "iters" else "sample", 1
        if lengths.by_tokens:
            unit, scale = "token", lengths.by_tokens.first
        warmup, decay = lengths.warmup * scale, lengths.decay * scale
        parts = [f"0 to {peak} by {unit} {warmup:,}" if warmup else peak]
        if style == "WSD":
            parts.append(f"constant until {unit} {decay - (lengths.wsd_decay or 0) * scale:,}")
            parts.append(f"{scheduler.lr_wsd_decay_style} to {floor} by {unit} {decay:,}")
        elif style in ("linear", "cosine") or ":" in style:
            parts.append(f"{style} to {floor} by {unit} {decay:,}")
        else:
            parts.append(style)
        yield ", then ".join(parts)

    def _optimizer(self) -> Iterator[str]:
        recipe, plan, preview = self._recipe, self._optimizers, self._preview
        shares = dict.fromkeys(plan.choices, "")
        # A group may match only what a hook adds to the model.
        if preview.vocab_size and not isinstance(recipe.model, CustomModelConfig):
            with suppress(RecipeError):
                shapes, counts = parameter_shapes(recipe.model, preview.vocab_size), Counter[Any]()
                for name, each in plan.settings(shapes, preview.vocab_size).items():
                    counts[each.choice] += math.prod(shapes[name])
                shares = {choice: f" for {count:,} parameters" for choice, count in counts.items()}
        for choice, share in shares.items():
            place = "flat shards" if choice.is_elementwise else "whole matrices"
            yield f"{choice.label}{share}, on {place}"
        yield from try_optimizers(plan, recipe, preview.hooks, preview.world_size)

    def _data(self) -> Iterator[str]:
        plan = self._preview.plan
        names = source_names(self._recipe.data.train)
        sizes = [part.size for part in plan.corpus.splits["train"]] if plan else [None] * len(names)
        blend = plan.corpus.blend if plan else self._blend_without_sizes(names)
        start = self._preview.ancestry.past.samples if self._preview.ancestry else 0
        taken, whole = None, "branch" if start else "run"
        if blend and self._end and self._end[1] > start:
            counts = zip(blend.counts(self._end[1]), blend.counts(start), strict=True)
            taken = [after - before for after, before in counts]
        without_size = "streamed" if plan else "not read"
        for index, (name, size) in enumerate(zip(names, sizes, strict=True)):
            facts = [_counted(size, "sample") if size else without_size]
            if len(names) > 1 and taken is None:
                facts.append(f"its share is {_NEEDS_DATA}")
            elif len(names) > 1 and taken:
                facts.append(f"{taken[index] / sum(taken):.1%} of the {whole}")
                if size:
                    facts.append(f"{taken[index] / size:,.2f} epochs")
            yield f"train {name}: {', '.join(facts)}"
        if plan is not None:
            yield from plan.corpus.notes
            for split, parts in plan.corpus.splits.items():
                if split != "train":
                    for part in parts:
                        yield f"{split} {part.name}: {_counted(part.size or 0, 'sample')}"

    def _blend_without_sizes(self, names: list[str]) -> Blend | None:
        config = self._recipe.data
        if config.strategy not in ("weight", "even"):
            return None
        sources = [Source(name=name, size=None) for name in names]
        return make_blend(config, sources, list(self._recipe.train.batch_sizes.values()), [])

    def _model(self) -> Iterator[str]:
        model, vocab_size = self._recipe.model, self._preview.vocab_size
        if type(model) is CustomModelConfig:
            yield f"{model.family} in {self._dtype()}, whose size is known once it is built"
            return
        count = parameter_count(model, vocab_size)
        yield f"{model.family} in {self._dtype()}, {count:,} parameters " + (
            f"with a vocabulary of {vocab_size:,}" if vocab_size else "apart from its vocabulary"
        )
        if isinstance(model, TransformersModelConfig):
            yield AS_A_MODULE

    def _memory(self) -> Iterator[str]:
        preview, stages = self._preview, self._recipe.parallel.pp
        if isinstance(self._recipe.model, CustomModelConfig):
            return
        if preview.vocab_size is None:
            yield "unknown without the tokenizer or model.vocab_size"
            return
        averages = sum(isinstance(h, EMA) and not h.on_host for h in preview.hooks.values())
        is_half = self._dtype() != "fp32"
        estimate = MemoryEstimate(
            self._recipe,
            preview.vocab_size,
            preview.dp,
            is_half,
            averages,
            self._optimizers,
            keeps_a_reference(self._recipe),
        )
        stage = estimate.fullest_stage()
        memory = estimate.of_stage(stage)
        fullest = f", on the fullest stage ({stage} of 0 to {stages - 1})" if stages > 1 else ""
        yield f"about {_bytes(memory.total)} of tensors a rank{fullest}"
        for name, size in asdict(memory).items():
            if size:
                yield f"{_bytes(size):>12}  {_LABELS.get(name, name)}"
        if editors := [name for name, h in preview.hooks.items() if hasattr(h, "on_model_built")]:
            yield f"before any freezing or patching by {', '.join(editors)}"

    def _folder(self) -> Iterator[str]:
        plan, run_dir, manifest = self._preview.plan, home_of(self._recipe), self._resumed
        finished = plan and result_without_checkpoint(plan)
        if finished:
            yield f"{run_dir} has finished, at step {finished.step:,}"
        elif manifest is not None:
            step = manifest.progress.step
            if self._end and step >= self._end[0]:
                yield f"{run_dir} has finished, at step {step:,}"
            elif plan is None:
                condition = "if its seed, model and data are unchanged"
                yield f"{run_dir} would resume from step {step:,}, {condition}"
            else:
                yield f"{run_dir} would resume from step {step:,}"
                ranks = self._preview.world_size
                yield from applied_changes(plan.recipe, plan.hooks, manifest, ranks)
                yield from resume_notes(plan.recipe, plan.corpus, manifest)
        elif listing.committed(run_dir):
            raise InputError(
                f"every checkpoint in {run_dir} is damaged. "
                "Restore one from a copy, or choose another "
                f"{home_key(self._recipe)} to start again."
            )
        elif plan and (trunk := plan.ancestry.trunk):
            step, ranks = trunk.manifest.progress.step, self._preview.world_size
            yield f"{run_dir} would branch from {trunk.path}, at step {step:,}"
            yield from applied_changes(plan.recipe, plan.hooks, trunk.manifest, ranks)
            yield from done_at_branch(plan.recipe, plan.corpus, plan.optimizers, trunk)
        elif self._recipe.branch_from is not None:
            yield f"{run_dir} would branch from {self._recipe.branch_from}"
        else:
            begins = "start again, having no checkpoint" if read_status(run_dir) else "be a new run"
            model = self._recipe.model
            source = self._recipe.init_from or (model.load_weights and model.pretrained)
            weights = f", from the weights of {source}" if source else ""
            if isinstance(source, tuple):
                weights = f", from the mean of the weights of {', '.join(map(str, source))}"
            yield f"{run_dir} would {begins}{weights}"

    def _left_out(self) -> Iterator[str]:
        if self._preview.left_out:
            yield from self._preview.left_out
            yield from folder_problems(self._recipe)
            yield "So the data, init_from and any checkpoints are unchecked. --data checks them."

    def _tokens(self, form: str, tokens: int) -> str:
        return form.format(f"{tokens:,} tokens") if self._recipe.model.reads_tokens else ""

    def _dtype(self) -> DType:
        for hook in self._preview.hooks.values():
            if isinstance(hook, MixedPrecision):
                return hook.dtype
        return "fp32"


def _counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def _bytes(size: int) -> str:
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20)):
        if size >= scale:
            return f"{size / scale:,.1f} {unit}"
    return f"{size / 2**10:,.1f} KiB"
