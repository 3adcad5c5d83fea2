"""The paper's figures 5 and 18: how a tolerance, and a kernel's error, depend on the data."""

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from peat_lightning.recipes.kernels import gemm

TOLERANCES = np.logspace(-8, -1, 15)


def draw(recording, layer="layer1.0.conv1"):
    steps = [recording.steps[0], recording.steps[-1]]
    calls = {f"recorded, step {sample.step}": sample.args for sample in recording.samples(layer, steps=steps)}
    x, weight, *settings = next(iter(calls.values()))
    torch.manual_seed(0)
    calls["random, normal"] = (torch.randn_like(x), torch.randn_like(weight), *settings)
    calls["random, uniform"] = (torch.rand_like(x), torch.rand_like(weight), *settings)
    figure = Figure(figsize=(13, 3.8), layout="constrained")
    half, double, errors = figure.subplots(1, 3)
    for name, (x, weight, *settings) in calls.items():
        golden = F.conv2d(x, weight, *settings).double()
        others = {
            half: F.conv2d(x.half().float(), weight.half().float(), *settings).half().double(),
            double: F.conv2d(x.double(), weight.double(), *settings),
        }
        for axis, other in others.items():
            close = [100 * torch.isclose(other, golden, t, t).double().mean().item() for t in TOLERANCES]
            axis.semilogx(TOLERANCES, close, label=name if axis is half else None)
        error = (gemm.conv2d(x, weight, *settings) - golden).abs()
        errors.hist(error[error > 0].log10().numpy(), np.linspace(-10, -3, 29), histtype="step", linewidth=1.5)
    for axis, title in ((half, "FP16 against FP32"), (double, "FP32 against FP64")):
        axis.set(title=title, xlabel="rtol and atol", ylabel="% that torch.isclose passes")
    errors.set(title="A correct GEMM against PyTorch", xlabel="log10 of the error", ylabel="elements")
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    return figure
