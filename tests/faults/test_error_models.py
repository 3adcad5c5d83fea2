import struct

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from peat_lightning.faults.strike import Strike
from peat_lightning.support.precisions import PRECISIONS

seeds = st.integers(0, 2**53)
shapes = st.lists(st.integers(2, 5), min_size=2, max_size=4)


def distinct(shape):
    return torch.arange(1.0, np.prod(shape) + 1).reshape(shape).transpose(0, -1)


def strike(error, tensor, **options):
    before = tensor.clone()
    struck = Strike(error, "fwd", "weight", **options).corrupt(tensor)
    assert torch.equal(tensor, before)
    return struck


@given(shapes, st.integers(1, 4), seeds)
def test_rz_and_nan_strike_exactly_num_pos_elements(shape, num_pos, seed):
    tensor = distinct(shape)
    zeroed, poisoned = (strike(error, tensor, num_pos=num_pos, seed=seed) for error in ("rz", "nan"))
    assert (zeroed == 0).sum() == (zeroed != tensor).sum() == num_pos
    assert poisoned.isnan().sum() == (poisoned != tensor).sum() == num_pos


@given(shapes, st.integers(1, 4), seeds)
def test_random_values_come_from_the_tensor(shape, num_pos, seed):
    tensor = distinct(shape) ** 3
    for error in ("rv", "rv_stealthy"):
        struck = strike(error, tensor, num_pos=num_pos, seed=seed)
        assert set(struck.flatten().tolist()) <= set(tensor.flatten().tolist())
        assert (struck != tensor).sum() <= num_pos
    assert (np.abs(struck[struck != tensor].numpy() - tensor.numpy().mean()) <= tensor.numpy().std() * 1.0001).all()


def test_every_element_is_struck_about_equally_often():
    counts = sum(strike("rz", torch.ones(2, 5), seed=seed) == 0 for seed in range(2000))
    assert counts.min() > 150
    assert counts.max() < 250


@given(shapes, seeds)
def test_a_seed_strikes_the_same_elements_in_any_layout(shape, seed):
    tensor = distinct(shape)
    assert torch.equal(strike("rv", tensor, seed=seed), strike("rv", tensor.contiguous(), seed=seed))


@given(st.floats(width=32, allow_nan=False), st.integers(0, 31))
def test_bitflip_flips_the_chosen_bit(value, bit):
    struck = strike("bitflip", torch.tensor([value]), bit=bit)
    assert struck.numpy().view(np.uint32)[0] == struct.unpack("I", struct.pack("f", value))[0] ^ (1 << bit)


@given(seeds, st.sampled_from([torch.bfloat16, torch.float16, torch.float32, torch.float64]))
def test_bitflip_flips_one_random_bit_of_each_position(seed, dtype):
    tensor = torch.ones(20, dtype=dtype)
    difference = strike("bitflip", tensor, num_pos=3, seed=seed).view(torch.uint8) ^ tensor.view(torch.uint8)
    assert sorted(np.unpackbits(difference.numpy()).reshape(20, -1).sum(1)) == [0] * 17 + [1] * 3


def to_bits(value, bits):
    mantissa, exponent = np.frexp(value)
    return np.ldexp(np.round(mantissa * 2**bits), exponent - bits)


@given(st.floats(2**-10, 2**15, width=32), st.sampled_from([("fp16", 11), ("bf16", 8), ("tf32", 11), ("fp64", 53)]))
def test_formats_round_to_nearest(value, format):
    name, bits = format
    assert PRECISIONS[name].round(torch.tensor([value, -value])).tolist() == [
        to_bits(value, bits),
        -to_bits(value, bits),
    ]


@pytest.mark.parametrize(("name", "bits", "limit"), [("fp8_e4m3", 4, 448), ("fp8_e5m2", 3, 57344)])
def test_fp8_is_scaled_per_tensor(name, bits, limit):
    values = np.array([1.0, -0.37, 0.11, 0.0]) * 1e-9
    expected = to_bits(values / 1e-9 * limit, bits) * 1e-9 / limit
    assert PRECISIONS[name].round(torch.tensor(values).float()).numpy() == pytest.approx(expected, rel=1e-6, abs=0)


@pytest.mark.parametrize("name", PRECISIONS)
def test_formats_keep_zeros_and_non_finite_values(name):
    for tensor in (torch.zeros(3), torch.tensor([torch.nan, torch.inf, -torch.inf, 1.0])):
        torch.testing.assert_close(PRECISIONS[name].round(tensor).float(), tensor, equal_nan=True)
