"""The metric `params_norm`, logged once per step however many hooks ask for it."""

from weakref import WeakKeyDictionary

from megatron_bridge.core.run import Run

_last_logged: WeakKeyDictionary[Run, tuple[int, int]] = WeakKeyDictionary()


def log_params_norm(run: Run) -> None:
    """Call it on every rank, in `StepEnd`. Further calls in the same step do nothing."""
    import torch

    step = run.progress.step, len(run.rollbacks)  # a rollback repeats step numbers
    if _last_logged.get(run) == step:
        return
    _last_logged[run] = step
    squares = run.weight_squares()
    if shares := [squares[name] for name in run.trained_names if name in squares]:
        run.log("params_norm", torch.stack(shares).sum().sqrt(), reduce="norm")
