"""Sketches against the tensors themselves."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from peat_lightning.checks.training.sketching.sketches import Sums, difference, moments_of, stand_in, stored

shapes = st.lists(st.integers(1, 70), min_size=0, max_size=3).map(tuple)


def sketch(tensor):
    return stored(*Sums.of("weight", tensor).of_the_whole())


def drawn(shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


@given(shapes, st.integers(0, 99), st.sampled_from([1e-20, 1.0, 1e20]))
def test_a_difference_is_estimated_within_a_third(shape, seed, scale):
    theirs, error = scale * drawn(shape, seed), scale * 1e-3 * drawn(shape, seed + 100)
    assert difference(sketch(theirs + error), sketch(theirs))[0] == pytest.approx(float(error.norm()), rel=0.33)


@given(shapes, st.floats(0.1, 10))
def test_a_factor_comes_out_exactly(shape, factor):
    theirs = drawn(shape, 0)
    along = difference(sketch(factor * theirs), sketch(theirs))[1]
    assert 1 + along / float(theirs.norm()) ** 2 == pytest.approx(factor, rel=1e-5)


@given(st.integers(0, 299), st.integers(0, 199))
def test_one_wrong_element_shows_in_full(row, column):
    (ours := (theirs := drawn((300, 200), 0)).clone())[row, column] += 0.01
    assert difference(sketch(ours), sketch(theirs))[0] == pytest.approx(0.01, rel=0.05)


def test_two_rows_that_change_places_show():
    theirs = drawn((4000, 8), 0)
    ours = theirs[[1, 0, *range(2, 4000)]]
    assert difference(sketch(ours), sketch(theirs))[0] > 0.3 * (ours - theirs).norm()


def test_a_stand_in_has_its_moments_and_full_rank():
    values = stand_in("weight", torch.empty(200, 100), 0.02, 1.0)
    moments = moments_of(values)
    assert (moments.mean, moments.deviation) == pytest.approx((float(values.mean()), float(values.std())), rel=1e-4)
    assert (moments.mean, moments.deviation) == pytest.approx((1.0, 0.02), rel=0.02)
    assert torch.linalg.matrix_rank(values - 1) == 100
