"""The plain words that stand before the paper's tables: what was done, what was found, and what to do next."""

import math
from collections.abc import Iterator

import numpy as np
import pandas as pd

from peat_lightning.detector import AMBIGUOUS
from peat_lightning.profiler.profile import typed
from peat_lightning.profiler.replay import DRIFT
from peat_lightning.report import tables
from peat_lightning.report.run_curves import accuracy_gap, loss_course, loss_problem, of_last_fit
from peat_lightning.support.messages import counted, listing

_ERRORS = {
    "fp16": "rounding to half precision",
    "rv": "an element takes another's value",
    "rv_stealthy": "an element takes another's typical value",
    "rz": "an element becomes zero",
    "nan": "an element becomes NaN",
    "bitflip": "one bit flips",
}
_RESULTS = {"fwd": "its output", "input_grad": "its input's gradient", "weight_grad": "its weight's gradient"}
#: Two correct kernels add in other orders. From the same operands their results lie within this many roundings.
_OF_ONE_CALL = 8
#: Roundings add up from layer to layer. This many are allowed for a call's operands, and for each earlier difference.
_OF_OPERANDS, _OF_EACH_LAYER = 32, 16
RANGES_LEGEND = (
    "xmin, xmax: the error's size in the best and the worst layer, as a power of ten. 0 is FP32's own rounding error, "
    "and 3 is 1,000 times that.",
    "rmin, rmax: the variance of that ratio over the steps, as a power of ten. It takes two steps or more.",
    "masked: the layers in which the error never changed the result. They are left out of x and r.",
)
SIGNATURES_LEGEND = (
    "signature: what the paper's detector takes the error for, from its scores alone. FP16-like is a loss of "
    "precision, RV-like a wrong value, and RZ-like a zeroed one.",
    "decades: powers of ten, so +2 decades is 100 times as large.",
)
DRIFT_LEGEND = (
    "O, dA, dW: the drift of a layer's output, input gradient and weight gradient, each in its worst layer. The drift "
    "is the mean of the largest tenth of the differences from the clean run.",
    "relative: the largest drift of an output, as a share of that output's own size. worst layer: where that is.",
    "fault_active: whether a fault's window was open at that step.",
)


def of_profile(profile: pd.DataFrame) -> list[str]:
    """Of a playback, a comparison, or a run with a `PEATCallback`."""
    found = [*_injected(profile), *of_drift(profile)]
    found = found or list(_simulated(profile))
    return [f"This covers {scope_of(profile)}.", *found]


def of_curves(profile: pd.DataFrame) -> Iterator[str]:
    if losses := of_last_fit(profile.attrs.get("loss", []), profile.attrs.get("fit", [])):
        yield f"This run has a problem: {problem}." if (problem := loss_problem(losses)) else loss_course(losses)
    if gap := accuracy_gap(profile.attrs.get("accuracy", []), profile.attrs.get("golden_accuracy", [])):
        yield gap


def scope_of(profile: pd.DataFrame) -> str:
    return f"{counted(profile['layer'].nunique(), 'layer')} at {counted(profile['step'].nunique(), 'step')}"


def _injected(profile: pd.DataFrame) -> Iterator[str]:
    rows = profile[profile["fault"].notna() & profile["fault_active"] & (profile["error"] != "kernel")]
    if len(rows):
        yield (
            f"The run was struck on purpose by {listing(rows['fault'].unique(), most=3)}, first seen at step "
            f"{rows['step'].min()}, which changed a result by up to {_size(rows['max'].max(skipna=False))}."
        )


def _simulated(profile: pd.DataFrame) -> Iterator[str]:
    rows = profile[~profile["error"].isin(["fp64", "kernel"]) & profile["error"].notna()]
    if rows.empty:
        return
    names = ", ".join(f"{name} ({_ERRORS[name]})" if name in _ERRORS else name for name in rows["error"].unique())
    yield f"These errors were simulated in each layer, and none of them happened in your run: {names}."
    if len(broken := rows[~np.isfinite(rows["top10"])]):
        first = broken.iloc[0]
        layers = broken.loc[broken["error"] == first["error"], "layer"].unique()
        yield (
            f"{first['error']} would give NaN or infinity in {listing(layers, most=3)}, first at step {first['step']}."
        )
    elif len(sizes := rows[rows["phase"] == "fwd"].groupby(["error", "layer"], sort=False)["relative"].mean().dropna()):
        error, layer = sizes.idxmax()
        times = _two_digits(sizes.max())
        yield (
            f"The most harmful in the forward pass would be {error} in {layer!r}, at {times} times FP32's own rounding."
        )
    if len(signatures := tables.usual_site(tables.signatures_table(profile))):
        known = int((signatures["signature"] != AMBIGUOUS).sum())
        yield (
            f"From the scores alone, the paper's detector can name the kind of error in {known} of "
            f"{len(signatures)} rows of its table."
        )


def of_drift(profile: pd.DataFrame, *, began_before: bool | None = None) -> Iterator[str]:
    """`began_before` says whether the weights were apart already at the first step that differs, if that is known."""
    rows = typed(profile[profile["error"] == DRIFT])
    if rows.empty:
        return
    steps, apart = sorted(rows["step"].unique()), rows[rows["top10"] != 0]
    if apart.empty:
        yield (
            "The two runs are identical at every recorded step. A fault may have changed nothing, or struck after "
            f"step {steps[-1]}, or harmed only what is not recorded, such as a norm's running statistics."
        )
        return
    first = _in_order_of_computing(apart).iloc[0]
    before = max((step for step in steps if step < first["step"]), default=-1)
    place = _place(first)
    if began_before is False or before == first["step"] - 1:
        yield f"The runs first differ {place}."
    elif before < 0:
        yield f"The runs differ from the first recorded step on, {place}, and may have differed before it."
    else:
        yield (
            f"The first difference {'lies' if began_before else 'may lie'} between two recorded steps: the runs are "
            f"identical at step {before} and differ {place}, which need not be where it began."
        )
    yield from _against_rounding(apart)
    if len(broken := rows[~np.isfinite(rows["top10"])]):
        yield f"From step {broken['step'].min()} on, some results are NaN or infinite."
    elif len(last := rows[(rows["step"] == steps[-1]) & (rows["phase"] == "fwd")]):
        has_sizes = bool(last["relative_to_size"].notna().all())
        worst = last.iloc[last["relative_to_size" if has_sizes else "top10"].argmax()]
        share = f", which is {100 * worst['relative_to_size']:.3g}% of its size" * has_sizes
        furthest = f"the output of {worst['layer']!r} is furthest off, by {worst['top10']:.2g}{share}"
        yield (
            f"At the last recorded step, {steps[-1]}, {furthest}."
            if worst["top10"]
            else "No output differs at the end."
        )


def _in_order_of_computing(rows: pd.DataFrame) -> pd.DataFrame:
    """A step's rows follow its forward pass. The backward pass comes after that, and goes the other way."""
    is_backward, place = (rows["phase"] != "fwd").to_numpy(), np.arange(len(rows))
    return rows.iloc[np.lexsort((np.where(is_backward, -place, place), is_backward, rows["step"]))]


def _place(row: pd.Series) -> str:
    return f"at step {row['step']}, in {row['layer']!r} ({_RESULTS[row['phase']]})"


def _against_rounding(apart: pd.DataFrame) -> Iterator[str]:
    """Once outputs differ at all, a ReLU may switch and move a gradient a long way. So then only outputs count."""
    if apart["roundings"].isna().all() and apart["top10"].notna().any():
        return
    is_forward = apart["phase"] == "fwd"
    rows = _in_order_of_computing(apart[is_forward | ~apart["step"].isin(apart.loc[is_forward, "step"])])
    inherited = _OF_OPERANDS + _OF_EACH_LAYER * rows.groupby(["step", "rank"]).cumcount().to_numpy()
    limits = np.where(rows["operand_drift"] == 0, _OF_ONE_CALL, inherited)
    beyond, start = rows[~(rows["roundings"] <= limits)], rows["step"].iloc[0]
    if beyond.empty:
        yield f"No difference is beyond rounding: the largest is {rows['roundings'].max():.2g} roundings."
    elif (first := beyond.iloc[0])["step"] == start:
        where = "That is beyond rounding" if first.equals(rows.iloc[0]) else f"It is beyond rounding {_place(first)}"
        yield where + (f": {_two_digits(first['roundings'])} roundings." if np.isfinite(first["roundings"]) else ".")
    else:
        yield (
            f"That is no more than rounding can give. It is beyond rounding {_place(first)}, "
            "but training alone can make a small difference grow so far."
        )


def _two_digits(value: float) -> str:
    return f"{float(f'{value:.2g}'):,.0f}" if value < 1e9 else f"{value:.2g}"


def _size(value: float) -> str:
    return f"{value:.2g}" if math.isfinite(value) else "NaN or infinity"
