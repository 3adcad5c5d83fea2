"""The network and the ops of the fixture of format 3. Its recording names them, so they never change."""

import math

import torch
import torch.nn.functional as F
from torch import nn

from peat_lightning import register_op


def rotate(pair, angle, *, bounds=(None, math.inf)):
    first, second = pair
    return (first * angle.cos() - second * angle.sin()).clamp(*bounds), first * angle.sin() + second * angle.cos()


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.activation = nn.Parameter(torch.rand(4)), F.silu

    def forward(self, x):
        return self.activation(x) * self.scale


class Net(nn.Module):
    """Its wide layer's output is too large for a pack, and half of its gradient is zero."""

    def __init__(self):
        super().__init__()
        self.gate, self.wide, self.head = Gate(), nn.Linear(1, 16, bias=False), nn.Linear(16, 2)

    def forward(self, x):
        first, second = rotate(list(self.gate(x.view(3, 2, 4)).unbind(1)), torch.arange(4.0), bounds=(None, math.inf))
        spread = (first + second).sum(1)[:, None, None] * torch.linspace(-1, 1, 350)[:, None]
        return self.head(self.wide(spread).relu().mean(1))


def register():
    return register_op(rotate), register_op(Gate)
