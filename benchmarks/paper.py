"""Trains ResNet-18 and T5-small, plays them back, and prints our rows and findings beside the paper's."""

import argparse

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F

import workloads
from peat_lightning import Recording, classify, correlations, error_ranges, playback
from peat_lightning.profiler.scores import score
from tables import show
from zoo.matrix_units import unit_product

CORNER = 16
ERRORS = ["fp16", "rv", "rz"]
#: xmin, xmax, rmin and rmax for FP16, RV and RZ, from Tables II and III of arXiv 2609.13544.
PAPER = {
    ("ResNet-18", "conv2d"): [(2.65, 3.66, 1.66, 4.54), (2.22, 5.36, 4.22, 10.41), (2.02, 5.08, 3.66, 9.76)],
    ("ResNet-18", "linear"): [(3.59, 3.59, 4.81, 4.81), (4.86, 4.86, 9.48, 9.48), (4.67, 4.67, 8.94, 8.94)],
    ("ResNet-18", "batch_norm"): [(3.72, 3.80, 4.36, 4.98), (2.24, 4.52, 4.18, 8.85), (4.96, 5.88, 7.01, 9.60)],
    ("T5-small", "linear"): [(3.05, 3.70, 2.07, 7.61), (2.39, 5.04, 6.04, 11.81), (1.94, 4.75, 5.28, 11.79)],
    ("T5-small", "rms_norm"): [(4.04, 4.09, 8.05, 8.61), (3.03, 4.29, 7.37, 11.09), (4.96, 5.24, 10.76, 13.16)],
}


def papers_site(table):
    return table[(table["phase"] == "fwd") & (table["operand"] != "activation") & table["error"].isin(ERRORS)]


def ranges(profiles):
    ours = {model: papers_site(error_ranges(profile)).set_index(["op", "error"]) for model, profile in profiles.items()}
    for (model, op), published in PAPER.items():
        for error, paper in zip(ERRORS, published, strict=True):
            row = ours[model].loc[op, error]
            yield {
                "model": model,
                "op": op,
                "error": error,
                "x, paper": "{:.2f}..{:.2f}".format(*paper[:2]),
                "x, ours": f"{row.xmin:.2f}..{row.xmax:.2f}",
                "largest x gap": f"{max(abs(row.xmin - paper[0]), abs(row.xmax - paper[1])):.2f}",
                "r, paper": "{:.2f}..{:.2f}".format(*paper[2:]),
                "r, ours": f"{row.rmin:.2f}..{row.rmax:.2f}",
            }


def share(holds):
    return f"{int(holds.sum())} of {len(holds)}"


def findings(profile):
    layers = papers_site(error_ranges(profile, by="layer")).eval("variation = std / mean")
    wide = layers.pivot_table(["xmin", "rmin", "variation"], ["layer", "op"], "error").reset_index()
    is_norm = wide["op"].str.endswith("_norm")
    x, r, variation = wide["xmin"], wide["rmin"], wide["variation"]
    blocks = papers_site(error_ranges(profile, by="block")).query("layers > 1 and error == 'fp16'")
    by_op = papers_site(error_ranges(profile)).query("layers > 1").eval("width = xmax - xmin")
    norms = by_op[by_op["op"].str.endswith("_norm")].set_index("error")
    others = by_op[~by_op["op"].str.endswith("_norm")].set_index("error")
    rows = profile[profile["error"].isin(ERRORS)]
    sides = rows.groupby(["layer", "error", rows["phase"] == "fwd"])["top10"].median().unstack()
    gap = np.log10(sides[True] / sides[False]).replace([np.inf, -np.inf], np.nan).dropna()
    rho = correlations(papers_site(profile).query("error == 'fp16'")).query("metric == 'activation_var'")["rho"]
    picked = norms[(norms["width"] < 1) & (norms["rmin"] > 10)]
    return {
        "Analysis 1: layers where FP16's variance is below RV's and RZ's": share(
            r["fp16"] < r[["rv", "rz"]].min(axis=1)
        ),
        "Analysis 2: norm layers where RZ's mean is the highest": share(
            (x["rz"] > x[["fp16", "rv"]].max(axis=1))[is_norm]
        ),
        "Analysis 3: FP16's xmax - xmin among twin layers (median)": f"{(blocks.xmax - blocks.xmin).median():.2f}",
        "Analysis 3: the same among all conv or linear layers": f"{others.loc['fp16', 'width']:.2f}",
        "Analysis 4: layers and errors where forward exceeds backward": share(gap > 0),
        "Rule 1: std / mean over epochs in conv and linear layers, FP16, RV, RZ (median)": ", ".join(
            f"{variation[error][~is_norm].median():.2f}" for error in ERRORS
        ),
        "Rule 2: errors that the norm rule picks, as published": ", ".join(picked.index) or "none",
        "Rule 2: RZ's xmax - xmin and rmin in norms": f"{norms.loc['rz', 'width']:.2f}, {norms.loc['rz', 'rmin']:.2f}",
        "Rule 3: decades from backward to forward (10%, median, 90%)": ", ".join(
            f"{value:.1f}" for value in gap.quantile([0.1, 0.5, 0.9])
        ),
        "Figure 15: layers where FP16's Spearman with the activation's variance is 0.7 or more": share(rho >= 0.7),
    }


def confusion(profiles):
    """The errors are renamed first, so that `classify` cannot know them."""
    disguise = {error: f"kernel {index}" for index, error in enumerate(ERRORS)}
    judged = pd.concat(
        classify(profile[profile["error"].isin(ERRORS)].replace({"error": disguise})) for profile in profiles.values()
    ).replace({"error": {alias: error for error, alias in disguise.items()}})
    tables = []
    for name, rows in {"the paper's": papers_site(judged), "all": judged}.items():
        counts = rows.groupby(["error", "signature"]).size().unstack(fill_value=0)
        columns = ["FP16-like", "RV-like", "RZ-like", "ambiguous", "rounding"]
        tables.append(counts.reindex(columns=columns, fill_value=0).reset_index().assign(sites=name))
    return pd.concat(tables).set_index("sites").reset_index()


def as_product(sample):
    """The operands of a corner of the layer's output, with its whole sum."""
    x, weight = sample.args[:2]
    if sample.op == "conv2d":
        stride, padding, dilation = sample.args[3:6]
        x = F.unfold(x, weight.shape[2:], dilation, padding, stride).mT
    rows = x.flatten(0, -2)
    return rows[:: len(rows) // CORNER or 1][:CORNER], weight.flatten(1)[:CORNER].T


def simulated(model, recording):
    """The FP16 rows again, with the products summed as each of the paper's devices sums them."""
    rows = []
    for sample in Recording(recording).samples(op=["linear", "conv2d"], steps=Recording(recording).steps[::3]):
        a, b = as_product(sample)
        floor = score(a @ b, a.double() @ b.double()).top10
        for device in ("CPU", "V100", "MI250"):
            halves = a.half().float(), b.half().float()
            product = torch.mm(*halves) if device == "CPU" else unit_product(device, "fp16", *halves)
            rows.append((sample.op, device, sample.layer, score(product.half(), a @ b).top10 / floor))
    means = pd.DataFrame(rows, columns=["op", "device", "layer", "x"]).groupby(["op", "device", "layer"])["x"].mean()
    spans = np.log10(means).groupby(["op", "device"]).agg(lambda x: f"{x.min():.2f}..{x.max():.2f}").unstack()
    papers = ["{:.2f}..{:.2f}".format(*PAPER[model, op][0][:2]) for op in spans.index]
    return spans.reset_index().assign(model=model, paper=papers)[["model", "op", "paper", "CPU", "V100", "MI250"]]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    workloads.add_flags(parser)
    parser.add_argument("--simulated", action="store_true", help="only the FP16 rows on simulated matrix units")
    args = parser.parse_args()
    if args.simulated:
        table = pd.concat(simulated(model, workloads.recording(model, args)) for model in ("ResNet-18", "T5-small"))
        show({"x of the FP16 error, on simulated matrix units": table}, as_json=args.json)
        return
    profiles = {}
    for model in ("ResNet-18", "T5-small"):
        profiles[model] = playback(workloads.recording(model, args), device=args.device)
        profiles[model].to_parquet(args.out / model / "profile.parquet")
    found = pd.DataFrame({model: findings(profile) for model, profile in profiles.items()})
    tables = {
        "Error ranges": pd.DataFrame(ranges(profiles)),
        "Analyses and rules": found.reset_index(names="measure"),
        "Confusion matrix of classify": confusion(profiles),
    }
    show(tables, as_json=args.json)


if __name__ == "__main__":
    main()
