"""Lion (Chen et al., 2023), written as for one process. The trainer shards and saves its state."""

import torch


class Lion(torch.optim.Optimizer):
    """Moves each weight by the learning rate, against the sign of its smoothed gradient."""

    elementwise = True  # optional: it then runs on the flat shards, with no extra communication

    def __init__(self, params, lr=1e-4, betas=(0.9, 0.99), weight_decay=0.0):
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            lr, (beta1, beta2) = group["lr"], group["betas"]
            for weight in group["params"]:
                state = self.state[weight]
                if not state:
                    state["momentum"] = torch.zeros_like(weight)
                direction = weight.grad.lerp(state["momentum"], beta1).sign()
                weight.mul_(1 - lr * group["weight_decay"]).sub_(direction, alpha=lr)
                state["momentum"].lerp_(weight.grad, 1 - beta2)
