import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from peat_lightning.profiler.scores import moments, score

values = st.one_of(st.sampled_from([0.0, 1.0, -1.0]), st.floats(width=32))


def by_numpy(result, golden):
    with np.errstate(all="ignore"):
        error = np.abs(result.astype(np.float64) - golden).ravel()
        return [error.max(), error.mean(), np.sort(error)[-math.ceil(error.size / 10) :].mean(), error.var()]


def check(result, golden):
    expected = by_numpy(result, golden)
    actual = score(torch.from_numpy(result), torch.from_numpy(golden))
    assert actual[:3] == pytest.approx(expected[:3], rel=1e-6, abs=0, nan_ok=True)
    slack = 1e-6 * expected[1] ** 2 if np.isfinite(expected[1]) else 0
    assert actual.variance == pytest.approx(expected[3], rel=1e-6, abs=1e-6 * slack, nan_ok=True)


@given(arrays.arrays(np.float32, st.tuples(st.just(2), st.integers(1, 7), st.integers(1, 7)), elements=values))
def test_scores_agree_with_numpy(pair):
    check(pair[0], pair[1])


@given(
    st.integers(0, 100),
    st.sampled_from([1000, 70_001, 300_000]),
    st.sampled_from(["normal", "ties", "sparse", "sorted", "periodic", "tiny", "nan", "inf", "zero"]),
)
def test_large_errors_agree_with_numpy(seed, size, kind):
    random = np.random.default_rng(seed)
    error = random.standard_normal(size)
    error = {
        "normal": error,
        "ties": error.round(),
        "sparse": error * (random.random(size) < 0.01),
        "sorted": np.sort(np.abs(error)),
        "periodic": error * np.where(np.arange(size) % (2 + seed) == 0, 100, 1),
        "tiny": error * 1e-30,
        "nan": np.where(np.arange(size) == size - seed - 1, np.nan, error),
        "inf": np.where(np.arange(size) == seed, np.inf, error),
        "zero": 0 * error,
    }[kind]
    check(error.astype(np.float32), np.zeros(size, np.float32))


def test_layout_does_not_matter():
    result, golden = torch.randn(2, 8, 5, 5, 3, generator=torch.Generator().manual_seed(0))
    expected = by_numpy(result.numpy(), golden.numpy())
    assert score(result.to(memory_format=torch.channels_last), golden) == pytest.approx(expected)


@given(st.integers(0, 100), st.sampled_from([1, 10, 200_000]), st.sampled_from([0, 1e4]))
def test_moments_agree_with_numpy(seed, size, shift):
    array = (np.random.default_rng(seed).standard_normal(size) + shift).astype(np.float32)
    exact = array.astype(np.float64)
    assert moments(torch.from_numpy(array)) == pytest.approx((exact.mean(), exact.var(), np.abs(exact).max()))


def test_a_threshold_that_proves_too_high_changes_nothing(monkeypatch):
    monkeypatch.setattr("peat_lightning.profiler.scores._CANDIDATE_SHARE", 0.01)
    check(np.random.default_rng(0).standard_normal(100_000).astype(np.float32), np.zeros(100_000, np.float32))


@given(st.sampled_from([3, 50, 20_000]), st.sampled_from([1, 2, 9, 11, 300]))
def test_a_part_scores_as_the_whole_with_zeros_around_it(length, times):
    part = np.random.default_rng(length).standard_normal(length).astype(np.float32)
    whole = np.pad(part, (0, length * (times - 1)))
    scores = score(torch.from_numpy(part), torch.zeros(length), size=whole.size)
    assert scores == pytest.approx(by_numpy(whole, np.zeros_like(whole)))
