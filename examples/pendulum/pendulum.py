"""Not a language model: where a pendulum will be in a second, from where it is now."""

import torch


def swings(count: int = 8192) -> torch.utils.data.TensorDataset:
    """Pairs of (angle, speed), a second apart."""
    start = torch.rand(count, 2) * 4 - 2
    angle, speed = start.T.clone()
    for _ in range(1000):
        speed -= 9.81e-3 * angle.sin()
        angle += 1e-3 * speed
    return torch.utils.data.TensorDataset(start, torch.stack([angle, speed], dim=1))


def network(width: int) -> torch.nn.Module:
    return torch.nn.Sequential(
        torch.nn.Linear(2, width),
        torch.nn.GELU(),
        torch.nn.Linear(width, width),
        torch.nn.GELU(),
        torch.nn.Linear(width, 2),
    )
