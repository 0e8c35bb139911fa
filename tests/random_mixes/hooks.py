"""The hooks of the mixes. Each does the same in every layout, and after a resume."""

import math
import os
import random
import signal
import zlib
from typing import Literal

import torch

from megatron_bridge import Hook, events
from megatron_bridge.engine.optim import whole_matrices


class Witness(Hook):
    """Logs checksums of a step's samples, so that the metrics show what was trained on."""

    _has_started: bool = False

    @property
    def has_started(self):
        return self._has_started

    def on_train_start(self, event):
        self._has_started = True

    def on_step_start(self, event):
        event.run.log("checksum/order", zlib.crc32(repr(event.sample_ids).encode()), reduce="max")

    def on_loss_ready(self, event):
        run, batch = event.run, event.batch
        if run.ranks.tp_rank == run.ranks.cp_rank == 0:
            fields = batch.sample_ids, batch.tokens, batch.labels, batch.loss_mask
            for row in zip(*(each.tolist() for each in fields), strict=True):
                if row[0] >= 0:
                    run.log("checksum/rows", zlib.crc32(repr(row).encode()), reduce="sum")


class _OnSomeRanks(Hook):
    who: Literal["all", "first", "last"]

    def is_mine(self, run):
        ranks = run.ranks
        return {"all": True, "first": ranks.is_main, "last": ranks.rank == ranks.world_size - 1}[
            self.who
        ]


class _InAnEvent(_OnSomeRanks):
    event: str

    def act(self, event):
        raise NotImplementedError

    def _handle(self, event):
        is_repeat = getattr(event, "microbatch", 0) or getattr(event, "chunk", 0)
        if event.handler == f"on_{self.event}" and not is_repeat:
            self.act(event)

    on_train_start = on_step_start = on_forward_start = on_backward_end = _handle
    on_gradients_ready = on_weights_updated = on_update_skipped = on_step_end = _handle
    on_epoch_end = on_eval_start = on_eval_end = on_metrics_ready = on_last_step = _handle


class Ask(_InAnEvent):
    """Makes one request, in the first such event from `step` on."""

    to: Literal["save", "tag", "evaluate", "stop", "roll_back", "replay"]
    step: int

    _has_asked: bool = False

    def act(self, event):
        run, name = event.run, event.run.activity.hook
        is_due = run.progress.step >= self.step
        if isinstance(event, events.TrainStart):
            is_due = not event.resumed and self.to in ("save", "tag", "evaluate")
        elif isinstance(event, events.LastStep):
            is_due = event.state != "interrupted"
        # A rollback rewinds `_has_asked`, and must not be asked for again.
        if not is_due or self._has_asked or any(name in each.reason for each in run.rollbacks):
            return
        self._has_asked = True
        if not self.is_mine(run):
            return
        match self.to:
            case "save" | "tag":
                run.request_save(tag=name if self.to == "tag" else None)
            case "evaluate":
                run.request_eval(samples=3)
            case "stop":
                run.request_stop(name)
            case "roll_back" | "replay":
                run.request_rollback(name, skip_data=self.to == "roll_back")

    def state_dict(self):
        return {"has_asked": self._has_asked}

    def load_state_dict(self, state):
        self._has_asked = state["has_asked"]


class AskOnce(Ask):
    """Does not ask again in the steps that a rollback repeats."""

    rewinds = False


class Query(_InAnEvent):
    """Scores and samples, and logs the answers. Rounding may change a token in another layout."""

    weights: str
    every_nth: int

    def act(self, event):
        run = event.run
        is_planned = not getattr(event, "due_to_stop", False)
        if is_planned and run.progress.step % self.every_nth == 0 and self.is_mine(run):
            pairs = [("the", " end"), ("", "a"), ([1, 2, 3] * 20, [run.progress.step])]
            run.request_scores(f"step {run.progress.step}", pairs, weights=self.weights)
            run.request_generation("text", ["a", [7]], max_tokens=2, temperature=1.0)

    def on_scores_ready(self, event):
        event.run.log("query/log_prob", sum(event.log_probs))

    def on_generation_ready(self, event):
        event.run.log_text("text", event.texts[0])
        event.run.log("query/texts", len(event.texts))


class BreakOff(_InAnEvent):
    """Interrupts or kills the job. It counts steps itself, since a rollback repeats some."""

    how: Literal["stop", "kill"]
    after_steps: int

    _steps: int = 0

    def on_step_start(self, event):
        self._steps += 1
        self._handle(event)

    def act(self, event):
        if self._steps >= self.after_steps and self.is_mine(event.run):
            if self.how == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            event.run.request_stop("broken off", requeue=True)


class Skip(_OnSomeRanks):
    steps: list[int]

    def on_gradients_ready(self, event):
        if event.step in self.steps and self.is_mine(event.run):
            event.skip("drawn")


class Poison(Hook):
    """Bad data: the loss and the gradients of these steps are NaN, until a rollback."""

    steps: list[int]

    def on_loss_computed(self, event):
        if event.step in self.steps and not event.run.rollbacks:
            event.add_loss("poison", event.token_losses * math.nan)


class CorruptRows(Hook):
    """Replaces a token and masks a label of each row, in training and in evaluation."""

    def on_batch_ready(self, event):
        batch = event.batch
        for row, seed in enumerate(event.seeds):
            token, label = random.Random(seed).sample(range(batch.tokens.size(1)), 2)
            batch.tokens[row, token], batch.labels[row, label] = 5, -100


class PenalizeOutputs(Hook):
    """The penalty depends on the order of the tokens and of the features."""

    def on_module_output(self, event):
        def penalty(output):
            ramp = torch.linspace(0, 1, output.size(-1))
            return ((output.float().cumsum(1) * ramp).mean(-1) + 1).square()

        event.add_loss("outputs", penalty, weight=0.1)


class HalveGradients(Hook):
    def on_gradients_ready(self, event):
        state = event.run.parameter_state("halves")
        for name, gradient in state.gradients.items():
            state[name].add_(gradient.mul_(0.5))


class ShrinkWeights(Hook):
    def on_weights_updated(self, event):
        for weight in event.run.parameters("*.linear_proj.weight").values():
            weight.data *= 0.75


class SetRate(_InAnEvent):
    setting: Literal["lr_scale", "weight_decay"]
    every_nth: int

    def act(self, event):
        run, step = event.run, event.run.progress.step
        is_planned = not getattr(event, "due_to_stop", False)
        if is_planned and step % self.every_nth == 0 and self.is_mine(run):
            match = run.trained_names[-1] if step % 2 else "*"
            getattr(run, f"request_{self.setting}")(1 / (1 + step % 5), match)


class SetRateForGood(SetRate):
    rewinds = False


class SteerData(_InAnEvent):
    """Asks for equal shares of some sources, since `fixed_shares` has room for those."""

    to: Literal["blend", "skip"]
    every_nth: int

    def act(self, event):
        run, step = event.run, event.run.progress.step
        if getattr(event, "due_to_stop", False) or step % self.every_nth or not self.is_mine(run):
            return
        if self.to == "skip":
            run.request_skip_data(step % 7)
        else:
            draw, names = random.Random(step), [each.name for each in run.sources()]
            run.request_blend(dict.fromkeys(draw.sample(names, draw.randint(1, len(names))), 1))


class EditWhole(Hook):
    what: Literal["gradients", "weights", "both"]

    def on_gradients_ready(self, event):
        if self.what != "weights":
            event.edit_gradients("*", lambda _, g: g * torch.rand_like(g) / (0.5 + g.norm()))

    def on_weights_updated(self, event):
        if self.what != "gradients":
            event.edit_weights("*", lambda _, w: w.lerp(w.flip(0), 0.01))


class SmallBuckets(Hook):
    """So that a tiny model's matrices take several rounds, and some rounds several transfers."""

    elements: int = 3000

    def on_setup(self, event):
        self._usual, whole_matrices.BUCKET_ELEMENTS = whole_matrices.BUCKET_ELEMENTS, self.elements

    def on_train_end(self, event):
        whole_matrices.BUCKET_ELEMENTS = self._usual
