import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import spearmanr

from peat_lightning import classify, correlations, error_ranges
from peat_lightning.analyzer.grouping import block_positions
from peat_lightning.profiler.profile import METRICS
from peat_lightning.support.messages import PeatError


def made_up(relative, *, op="linear", mean_to_top10=0.1, **columns):
    """A profile from {layer: [relative error at each epoch]}."""
    rows = [
        {"layer": layer, "epoch": epoch, "step": epoch, "relative": value, "top10": value * 1e-7}
        for layer, values in relative.items()
        for epoch, value in enumerate(values)
    ]
    frame = pd.DataFrame(rows).assign(op=op, error="mine", phase="fwd", operand="weight", **dict.fromkeys(METRICS, 1.0))
    return frame.assign(mean=frame["top10"] * mean_to_top10, **columns)


def test_ranges_are_logs_of_the_mean_and_the_variance():
    profile = made_up({"a": [90.0, 100.0, 110.0], "b": [9e3, 1e4, 1.1e4]})
    (row,) = error_ranges(profile).itertuples()
    assert [row.xmin, row.xmax, row.rmin, row.rmax, row.layers] == pytest.approx([2, 4, 2, 6, 2])
    assert list(error_ranges(profile, by="layer")["xmin"]) == pytest.approx([2, 4])


def test_ranges_keep_errors_and_sites_apart(profile):
    table = error_ranges(profile)
    assert len(table) == 4 * (3 + 3 + 6 + 6)
    rows = profile.query("op == 'linear' and error == 'rz' and phase == 'input_grad' and operand == 'weight'")
    means = [np.log10(np.mean(layer["relative"])) for _, layer in rows.groupby("layer")]
    row = table.query("op == 'linear' and error == 'rz' and phase == 'input_grad' and operand == 'weight'")
    assert [row["xmin"].item(), row["xmax"].item()] == pytest.approx(sorted(means))


def test_a_nan_does_not_vanish_from_the_ranges():
    (row,) = error_ranges(made_up({"a": [90.0, 110.0], "b": [1.0, np.nan, 2.0]})).itertuples()
    assert (row.xmin, row.xmax) == (2, np.inf)


def test_squeeze_and_excitation_has_a_row_of_its_own():
    layers = {"features.1.0.block.1.fc1": [1.0, 2.0], "features.7.0.block.2.0": [3.0, 4.0]}
    table = error_ranges(made_up(layers, op="conv2d", input_shape="8x32x1x1"))
    assert list(table["op"]) == ["squeeze_excitation", "conv2d"]


@pytest.mark.parametrize(
    ("pattern", "block", "position"),
    [
        ("model.layer3.{}.downsample.0", "model.layer3.[1-3]", "downsample.0"),
        ("features.{}.conv.0.1", "features.[1-3]", "conv.0.1"),
        ("features.{}.0.1", "features.[1-3]", "0.1"),
        ("features.5.{}.block.2.fc1", "features.5.[1-3]", "block.2.fc1"),
        ("transformer.encoder.block.{}.layer.1.layer_norm", "transformer.encoder.block.[1-3]", "layer.1.layer_norm"),
        ("model.layers.{}.self_attn.q_proj", "model.layers.[1-3]", "self_attn.q_proj"),
    ],
)
def test_blocks_are_found_from_names_and_shapes(pattern, block, position):
    layers = [pattern.format(index) for index in range(4)]
    shapes = ["8x4", "8x8", "8x8", "8x8", "8x8"]
    table = block_positions(pd.DataFrame({"layer": [*layers, "head"], "op": "linear", "weight_shape": shapes}))
    assert list(table["block"]) == [block.replace("[1-3]", "0"), block, block, block, ""]
    assert list(table["position"]) == [position] * 4 + ["head"]


@pytest.mark.filterwarnings("ignore::scipy.stats.ConstantInputWarning")
@given(st.lists(st.tuples(st.integers(0, 6), st.integers(0, 6)), min_size=5, max_size=12))
def test_correlations_agree_with_scipy(pairs):
    scores, metric = np.array(pairs, dtype=float).T
    table = correlations(made_up({"a": scores}, weight_var=metric)).set_index("metric")
    expected = spearmanr(scores, metric)
    row = table.loc["weight_var"]
    assert [row.rho, row.pvalue, row.n] == pytest.approx([*expected, len(pairs)], nan_ok=True, abs=1e-9)
    assert np.isnan(table.loc["weight_mean", "rho"])


def test_few_observations_have_no_correlation():
    assert correlations(made_up({"a": [1.0, 2.0, 3.0]}, weight_var=[1.0, 2.0, 3.0]))["rho"].isna().all()


STEADY, ERRATIC = np.array([0.97, 1.0, 1.03, 1.0]), np.array([0.1, 2.5, 0.4, 1.0])


@pytest.mark.parametrize(
    ("values", "op", "mean_to_top10", "signature"),
    [
        (3e3 * STEADY, "linear", 0.3, "FP16-like"),
        (1e5 * STEADY, "rms_norm", 0.3, "FP16-like"),
        (1e5 * STEADY, "batch_norm", 0.1, "RZ-like"),
        (1e4 * ERRATIC, "batch_norm", 0.1, "RV-like"),
        (1e4 * ERRATIC, "linear", 0.1, "ambiguous"),
        (3e3 * STEADY[:2], "linear", 0.3, "ambiguous"),
        (STEADY, "linear", 0.3, "rounding"),
    ],
)
def test_signatures(values, op, mean_to_top10, signature):
    (row,) = classify(made_up({"a": values, "b": 1.1 * values}, op=op, mean_to_top10=mean_to_top10)).itertuples()
    assert row.signature == signature
    assert "over layers" in row.evidence


def test_the_norm_rule_takes_its_thresholds():
    profile = made_up({"a": 1e5 * ERRATIC, "b": 2e5 * ERRATIC}, op="layer_norm")
    signatures = [classify(profile, **rule)["signature"].item() for rule in ({}, {"th1": 0.1}, {"th2": 11})]
    assert signatures == ["RZ-like", "RV-like", "RV-like"]


def test_classify_does_not_read_the_errors_name(profile):
    swapped = classify(
        profile.assign(error=profile["error"].map({"fp64": "rz", "fp16": "rv", "rv": "fp16", "rz": "x"}))
    )
    assert swapped[["signature", "evidence"]].equals(classify(profile)[["signature", "evidence"]])
    assert set(swapped.query("error == 'rv' and phase == 'fwd' and op == 'conv2d'")["signature"]) == {"FP16-like"}


@pytest.mark.parametrize("analysis", [error_ranges, correlations, classify])
def test_analyses_take_only_profiles_and_may_be_empty(analysis, profile):
    assert analysis(profile.iloc[:0]).empty
    with pytest.raises(PeatError, match="lacks the columns"):
        analysis(pd.DataFrame({"a": [1]}))


def test_a_layer_that_masked_every_error_is_counted_apart():
    (row,) = error_ranges(made_up({"a": [90.0, 110.0], "b": [0.0, 0.0]})).itertuples()
    assert (row.xmin, row.layers, row.masked) == (2, 2, 1)
