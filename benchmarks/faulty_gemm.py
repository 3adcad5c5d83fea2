"""The paper's figure 19: ResNet-18 trained through PyTorch's convolution, a correct GEMM and a racy one."""

import argparse
import json

import pandas as pd
from matplotlib.figure import Figure
from peat_lightning.recipes import resnet
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import workloads
from tables import show

KERNELS = {"PyTorch": None, "a correct GEMM": "conv2d", "a racy GEMM": "racy_conv2d"}
PANELS = {
    "train_loss": "training loss",
    "val_accuracy": "validation accuracy",
    "peat_ops/conv2d/drift/O/top10_worst": "drift from the PyTorch run, top 10%",
    "peat_verdict/swap-conv2d/budget_used": "error / rounding budget",
}


def train(kernel, args):
    out = args.out / "gemm" / (kernel or "golden")
    flags = ["--limit", "512", "--epochs", "4", "--observe", "layer1.0", "--out", str(out), "--overwrite"]
    flags += ["--data", str(args.data / "cifar10")] if args.data else []
    if kernel:
        flags += ["--kernel", f"peat_lightning.recipes.kernels.gemm:{kernel}", "--op", "conv2d"]
        flags += ["--layers", "layer1", "layer2", "--golden", str(out.with_name("golden"))]
    if not (out / "metrics.json").exists():
        resnet.main(flags)
    return out


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    workloads.add_flags(parser)
    args = parser.parse_args()
    figure, rows = Figure(figsize=(13, 3.3), layout="constrained"), []
    axes = figure.subplots(1, len(PANELS))
    for index, (name, kernel) in enumerate(KERNELS.items()):
        out = train(kernel, args)
        rows.append(
            {"kernel": name} | {k: f"{v:.3f}" for k, v in json.loads((out / "metrics.json").read_text()).items()}
        )
        events = EventAccumulator(str(max((out / "logs").iterdir()))).Reload()
        for axis, (tag, title) in zip(axes, PANELS.items(), strict=True):
            points = events.Scalars(tag) if tag in events.Tags()["scalars"] else []
            axis.plot([p.step for p in points], [p.value for p in points], f"C{index}.-", label=name)
            axis.set(title=title, xlabel="step", yscale="log" if tag.startswith("peat") else "linear")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(args.out / "figure19.png", dpi=100)
    show({f"Validation; the curves are in {args.out / 'figure19.png'}": pd.DataFrame(rows)}, as_json=args.json)


if __name__ == "__main__":
    main()
