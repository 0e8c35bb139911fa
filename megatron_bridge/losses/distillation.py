"""Knowledge distillation from a frozen teacher (Hinton et al., 2015)."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import BeforeValidator

from megatron_bridge.config.options import hub_id_or_path
from megatron_bridge.config.references import Code, import_reference
from megatron_bridge.config.sections.base import Positive
from megatron_bridge.core.batch import Batch
from megatron_bridge.errors import InputError, first_line
from megatron_bridge.losses.terms import Term
from megatron_bridge.storage.hub import Repository

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from megatron_bridge.config.recipe import Recipe
    from megatron_bridge.core.batch import Predictions
    from megatron_bridge.core.run import Run


def _read_teacher(written: Any) -> Any:
    if callable(written):
        return written
    if not str(written) or not isinstance(written, str | Path):
        raise ValueError(f"expected a Hugging Face id or folder, or file.py:build, not {written!r}")
    if isinstance(written, str) and ":" in written:
        return import_reference(written)
    return hub_id_or_path(written)


class Distillation(Term):
    """Knowledge distillation: KL(teacher, student) at temperature T, times T squared.

    It keeps the full logits of both models in memory.
    """

    teacher: Annotated[str | Code, BeforeValidator(_read_teacher)]
    """A Hugging Face id or folder, or `file.py:build` for a function that returns a module. It must
    use the run's tokenizer."""
    temperature: Positive = 1.0
    """Both models' logits are divided by it."""

    _loaded: Any = None

    def recipe_problems(self, recipe: Recipe) -> Iterator[str]:
        if recipe.model.is_encoder and type(self).teacher_logits is Distillation.teacher_logits:
            yield (
                "an encoder's teacher would attend across padding and documents. Subclass "
                "Distillation, and give it batch.document_lengths in teacher_logits."
            )
            return
        try:
            if callable(self.teacher):
                inspect.signature(self.teacher).bind()
            else:  # this downloads it now, when no watchdog runs and no rank waits
                Repository(self.teacher).model_folder()
        except TypeError:
            yield "the teacher's function must take no arguments. Give them defaults."
        except InputError as error:
            yield f"cannot load the teacher: {error} `megatron-hooks export` makes one from a run."

    def setup(self, run: Run) -> None:
        teacher = self.load_teacher(run.dtype)
        self._loaded = teacher.to(run.device).eval().requires_grad_(False)

    def load_teacher(self, dtype: torch.dtype) -> torch.nn.Module:
        """Called once, on each rank that computes the loss. `dtype` is the run's."""
        if callable(self.teacher):
            built: torch.nn.Module = self.teacher()
            return built.to(dtype)
        from transformers import AutoModelForCausalLM

        folder = Repository(self.teacher).model_folder()  # given a name, each rank asks the Hub
        try:
            loaded: Any = AutoModelForCausalLM.from_pretrained(
                folder, dtype=dtype, trust_remote_code=False, output_loading_info=True
            )
        except (OSError, ValueError) as error:
            raise InputError(
                f"cannot load {self.teacher} ({first_line(error)}). Give another teacher."
            ) from None
        model: torch.nn.Module = loaded[0]
        if missing := sorted(loaded[1]["missing_keys"]):
            raise InputError(f"{self.teacher} lacks {missing[0]}. Give a whole language model.")
        return model

    def teacher_logits(self, teacher: torch.nn.Module, batch: Batch) -> Tensor:
        """The teacher's logits, shaped like the student's. `teacher` is from `load_teacher`."""
        if "tokens" not in batch:
            output = teacher(batch["inputs"].to(next(teacher.parameters()).dtype))
        elif "use_cache" in inspect.signature(teacher.forward).parameters:
            # Without a cache, transformers tells packed documents apart by their positions.
            output = teacher(batch.tokens, position_ids=batch.position_ids, use_cache=False)
        else:
            output = teacher(batch.tokens)
        logits: Tensor = getattr(output, "logits", output)
        return logits

    def per_token(self, predictions: Predictions) -> Tensor:
        import torch

        student = predictions.logits()
        with torch.no_grad():
            teacher = self.teacher_logits(self._loaded, predictions.batch)
        if teacher.shape != student.shape:
            raise InputError(
                f"the teacher's logits have the shape {tuple(teacher.shape)}, and the model's "
                f"{tuple(student.shape)}. Use its tokenizer, and set model.vocab_size to its own."
            )
        ours, theirs = (
            (each.float() / self.temperature).log_softmax(-1) for each in (student, teacher)
        )
        divergence = (theirs.exp() * (theirs.clamp(min=-1e30) - ours)).sum(-1)
        per_token = divergence.reshape(*predictions.batch.loss_mask.shape, -1).mean(-1)
        return self.temperature**2 * per_token
