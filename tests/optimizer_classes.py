"""Optimizers written as for one process, in the ways that people write them."""

import collections

import torch


class Shampoo(torch.optim.Optimizer):
    """Its state is two square matrices in fp64, their roots, and a counter in the group."""

    def __init__(self, params, lr=1e-3, weight_decay=0.0, damping=1e-2):
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, "damping": damping})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["steps"] = group.get("steps", 0) + 1
            for weight in group["params"]:
                gradient, state = weight.grad.double().view(len(weight), -1), self.state[weight]
                for side, factor in ("left", gradient), ("right", gradient.T):
                    state[side] = state.get(side, 0) + factor @ factor.T
                    if group["steps"] % 3 == 1:
                        values, vectors = torch.linalg.eigh(state[side])
                        scaled = vectors * (values + group["damping"]) ** -0.25
                        state[f"{side} root"] = (scaled @ vectors.T).T  # not contiguous
                update = state["left root"] @ gradient @ state["right root"]
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.sub_(update.view_as(weight).float(), alpha=group["lr"])


class Untidy(torch.optim.Optimizer):
    """Counts on `self`, keeps gradients without a copy, and assigns `data`."""

    elementwise = True

    def __init__(self, params, lr=1e-3, weight_decay=0.0):
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay})
        self.count = 0

    def step(self):
        self.count += 1
        for group in self.param_groups:
            for weight in group["params"]:
                recent = self.state[weight].setdefault("recent", collections.deque(maxlen=2))
                recent.append(weight.grad)
                shrunk = weight.data * (1 - group["lr"] * group["weight_decay"])
                weight.data = shrunk - 30 * group["lr"] * sum(recent) / self.count**0.5


class Langevin(torch.optim.SGD):
    def step(self):
        super().step()
        for group in self.param_groups:
            for weight in group["params"]:
                weight.data += group["lr"] * torch.randn_like(weight)


class GlobalNorm(torch.optim.SGD):
    """Couples its parameters."""

    def step(self):
        gradients = [each.grad for group in self.param_groups for each in group["params"]]
        norm = torch.cat([each.flatten() for each in gradients]).norm()
        for gradient in gradients:
            gradient /= norm
        super().step()


class HidesMomentum(torch.optim.SGD):
    def step(self):
        self.momenta = getattr(self, "momenta", {})
        for group in self.param_groups:
            for weight in group["params"]:
                self.momenta[weight] = weight.grad = self.momenta.get(weight, 0) + weight.grad
        super().step()


class KeepsAnObject(torch.optim.SGD):
    def step(self):
        for weight in self.param_groups[0]["params"]:
            self.state[weight]["projector"] = object()


class Averaging(torch.optim.Optimizer):
    """As in schedule-free SGD, a group's counter depends on its rates. A setting is a tensor."""

    def __init__(self, params, lr=1e-3, weight_decay=0.0, gain=30.0):
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, "travelled": 1e-3})
        self.gain, self.steps = torch.tensor(gain), torch.zeros(())

    def step(self):
        self.steps += 1
        for group in self.param_groups:
            group["travelled"] += group["lr"]
            size = self.gain * group["lr"] ** 2 / group["travelled"] / self.steps
            for weight in group["params"]:
                weight -= size * (weight.grad + group["weight_decay"] * weight)


class SlowlyCoupled(torch.optim.SGD):
    """Like Prodigy, it gathers a number over all parameters, which acts only after many steps."""

    def step(self):
        for group in self.param_groups:
            group["total"] = group.get("total", 0) + sum(p.grad.norm() for p in group["params"])
        super().step()


class KeepsItsRates(torch.optim.Optimizer):
    def __init__(self, params, lr=1e-3, weight_decay=0.0, momentum=0.0, **others):
        super().__init__(params, others)
        self.lr, self.decay = lr, weight_decay

    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                weight -= self.lr * (weight.grad + self.decay * weight)


class SavesOnHost(torch.optim.Adam):
    def state_dict(self):
        return torch.utils._pytree.tree_map_only(
            torch.Tensor, torch.Tensor.cpu, super().state_dict()
        )


class StartsLate(torch.optim.SGD):
    def step(self):
        self.calls = getattr(self, "calls", 0) + 1
        if self.calls > 5:
            super().step()
