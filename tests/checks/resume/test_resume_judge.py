"""The pure parts of `check_resume`, against plain counting."""

import random
import re
from collections import Counter

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

from peat_lightning.checks.resume.epochs import epochs_of
from peat_lightning.checks.resume.judging.data import data_lost
from peat_lightning.checks.resume.judging.losses import Kind
from peat_lightning.checks.resume.watching.inventory import values_of
from peat_lightning.checks.training.data.records import Seen, row_digests

pytestmark = pytest.mark.cpu_only
SHAPES = {
    "length": st.integers(3, 9),
    "batch": st.integers(2, 6),
    "seed": st.integers(0, 999),
    "has_loader": st.booleans(),
}


def epoch(length, batch, seed, has_loader):
    order = random.Random(seed).sample(range(length * batch), length * batch)
    batches = [order[start : start + batch] for start in range(0, len(order), batch)]
    loaded = ({"indices": own, "dataset": 1, "begins_epoch": not step} for step, own in enumerate(batches))
    return [Seen(rows=own, **more if has_loader else {}) for own, more in zip(batches, loaded, strict=True)]


def run(length, batch, seed, has_loader):
    return [seen for number in range(3) for seen in epoch(length, batch, seed + number, has_loader)]


@given(**SHAPES)
def test_epochs_are_found_with_a_loader_and_without(length, batch, seed, has_loader):
    assert epochs_of(run(length, batch, seed, has_loader)) == ([0, length, 2 * length], False)


@given(**SHAPES, done=st.integers(1, 8))
def test_the_samples_that_come_twice_or_never_are_counted(length, batch, seed, has_loader, done):
    """The epoch goes on at the right step, in another order."""
    assume(done < length)
    whole, at = run(length, batch, seed, has_loader), length + done
    resumed = epoch(length, batch, seed + 5000, has_loader)[done:] + whole[2 * length :]
    assume(all(seen.rows != other.rows for seen in resumed[:1] for other in whole))
    counts = Counter(row for seen in (*whole[length:at], *resumed[: length - done]) for row in seen.rows)
    twice, never = sum(count > 1 for count in counts.values()), length * batch - len(counts)
    (lost,) = data_lost(whole, resumed, at)
    assert lost.kind is (Kind.PLACE if twice else Kind.SHUFFLE)
    assert [*map(int, re.findall(r"(\d+) samples? (?:twice|never)", lost.message))] == [twice, never] * bool(twice)
    assert not [*data_lost(whole, whole[at:], at)]


@given(**SHAPES)
def test_a_new_shuffle_at_an_epochs_start_is_only_random(length, batch, seed, has_loader):
    whole, resumed = run(length, batch, seed, has_loader), run(length, batch, seed + 5000, has_loader)[length:]
    assume(all(resumed[0].rows != other.rows for other in whole))
    assert [lost.kind for lost in data_lost(whole, resumed, length)] == [Kind.SHUFFLE]


@given(st.integers(0, 999), st.sampled_from([1, 7, 10_000]))
def test_sums_tell_the_norm_of_a_difference(seed, changed):
    generator = torch.Generator().manual_seed(seed)
    weights, difference = torch.randn(2, 10_000, generator=generator, dtype=torch.float64)
    difference[torch.randperm(10_000, generator=generator)[changed:]] = 0
    found = values_of(weights.chunk(3)).distance(values_of((weights + difference / 1000).chunk(3)))
    assert 0.3 < found / (difference.norm() / 1000 / weights.norm()) < 2


def test_padding_does_not_change_a_row():
    short, long = row_digests(torch.tensor([[5, 6, 0, 0], [5, 7, 0, 0]])), row_digests(torch.tensor([[5, 6, 0, 0, 0]]))
    assert short[0] == long[0] != short[1]
