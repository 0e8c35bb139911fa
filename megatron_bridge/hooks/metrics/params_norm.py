"""The metric `params_norm`, which several hooks may want in one step."""

from weakref import WeakKeyDictionary

from megatron_bridge.core.run import Run

_last_logged: WeakKeyDictionary[Run, tuple[int, int]] = WeakKeyDictionary()


def log_params_norm(run: Run) -> None:
    """Call it on every rank, in `StepEnd`. Only a step's first call counts, or costs."""
    import torch

    step = run.progress.step, len(run.rollbacks)  # a rollback repeats step numbers
    if _last_logged.get(run) == step:
        return
    _last_logged[run], squares = step, run.weight_squares()
    if shares := [squares[name] for name in run.trained_names if name in squares]:
        run.log("params_norm", torch.stack(shares).sum().sqrt(), reduce="norm")
