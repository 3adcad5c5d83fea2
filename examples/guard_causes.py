"""Each cause that has a name, in a plain loop under a `Guard`."""

import tempfile

import torch
import torch.nn.functional as F
from torch import nn

from peat_lightning import Fault, Guard, PEATCallback, Window, attach


class NaiveSoftplus(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return F.softplus(x)

    @staticmethod
    def backward(ctx, grad):
        grown = ctx.saved_tensors[0].exp()
        return grad * grown / (1 + grown)  # inf / inf above 88


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.head = nn.Linear(8, 16), nn.Linear(16, 4)

    def forward(self, x, trouble):
        hidden = self.first(x)
        if trouble == "math":
            hidden = hidden + (hidden - hidden).square().sqrt()  # the root of a zero distance
        if trouble == "overflow":
            hidden = (hidden * 1e5).half().float()
        return self.head(NaiveSoftplus.apply(hidden + 100) if trouble == "kernel" else F.softplus(hidden))


def micro_batch(x, classes, trouble):
    F.cross_entropy(model(x, trouble), classes, label_smoothing=0.01).backward()


torch.manual_seed(0)
model, folder = Model(), tempfile.mkdtemp()
optimizer, guard = torch.optim.SGD(model.parameters(), lr=0.3), Guard(folder)
flip = Fault("bitflip", layers="head", phase="weight_grad", operand="output", bit=30, window=Window.steps(150, 151))
TROUBLE = {160: "input", 170: "math", 180: "overflow", 190: "kernel", 199: "data"}

with attach(model, [guard, PEATCallback(flip)], optimizer=optimizer, log_dir=f"{folder}/logs") as run:
    for step in range(230):
        optimizer.param_groups[0]["lr"] = 0.3 if step < 205 else 100  # which is far too high
        classes = torch.randint(4, (16,))
        x = F.one_hot(classes, 8) * 2 + 0.1 * torch.randn(16, 8)
        if TROUBLE.get(step) == "input":
            x[5, 0] = torch.nan
        if TROUBLE.get(step) == "data":
            classes[3] = (classes[3] + 1) % 4  # a wrong label
        run.call(micro_batch, x, classes, TROUBLE.get(step))
        optimizer.step()
        optimizer.zero_grad()

print(guard.incidents[["step", "cause", "layer", "action"]].to_string(index=False))
