"""Small parts to build models with known faults from."""

from collections import OrderedDict

import torch
from torch import nn

import equipact as eq

VECTORS = eq.Contract("O(3)", "vector", "vector")
CLOUD = eq.Contract("E(3) * S(n)", "point[n]", "scalar")


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


class Wired(nn.Module):
    def __init__(self, wiring, **parts):
        super().__init__()
        self.wiring = wiring
        for name, part in parts.items():
            self.add_module(name, part)

    def forward(self, *args, **kwargs):
        return self.wiring(self, *args, **kwargs)


def chain(**parts):
    wrapped = ((name, p if isinstance(p, nn.Module) else Apply(p)) for name, p in parts.items())
    return nn.Sequential(OrderedDict(wrapped))


def gated(v):
    return v * v.norm(dim=-1, keepdim=True).tanh()


def quick(model, contract, example, **options):
    return eq.audit(model, contract, example, **{"trials": 2, "explain": False, **options})


def sobel():
    layer, kernel = (
        nn.Conv2d(1, 2, 3, padding=1),
        torch.tensor([[-1.0, 0, 1], [-2, 0, 2], [-1, 0, 1]]),
    )
    layer.load_state_dict(
        {"weight": torch.stack([kernel, kernel.T])[:, None], "bias": torch.zeros(2)}
    )
    return layer
