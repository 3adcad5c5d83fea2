"""The faster ways to a slice or an FP64 result agree with torch's functions and autograd."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from peat_lightning.faults.slices import Slicer
from peat_lightning.faults.strike import Strike
from peat_lightning.faults.striking import run_phases
from peat_lightning.ops.builtin.conv_products import by_products
from peat_lightning.ops.registry import OPS
from peat_lightning.ops.running import run


def normal(seed):
    generator = torch.Generator().manual_seed(seed)
    return lambda *shape: torch.randn(shape, generator=generator, dtype=torch.float64)


def by_autograd(function, x, weight, draw):
    leaves = [x.clone().requires_grad_(), weight.clone().requires_grad_()]
    output = function(*leaves)
    grad_output = draw(*output.shape)
    gradients = torch.autograd.grad(output, leaves, grad_output)
    return grad_output, dict(zip(("O", "dA", "dW"), (output.detach(), *gradients), strict=True))


def assert_shortcuts_agree(call, grad_output, expected):
    for dtype, tolerance in ((torch.float64, 1e-11), (torch.float32, 1e-3)):
        narrow = call.but(grad_outputs={"O": grad_output}).to(dtype)
        for outputs in (["O"], ["dA"], ["dW"], ["O", "dA", "dW"]):
            results = call.op.shortcut(narrow, outputs)
            for name in outputs:
                torch.testing.assert_close(results[name], expected[name].to(dtype), rtol=tolerance, atol=tolerance)


@st.composite
def dimensions(draw):
    kernel, stride, padding, dilation = (draw(st.integers(low, 3)) for low in (1, 1, 0, 1))
    size = max(dilation * (kernel - 1) + 1 - 2 * padding, 1) + draw(st.integers(0, 3))
    return size, kernel, stride, padding, dilation


@settings(max_examples=150)
@given(
    st.lists(dimensions(), min_size=1, max_size=3),
    st.sampled_from([(1, 1), (1, 27), (2, 54), (5, 1), (5, 2), (4, 3)]),
    st.integers(1, 3),
    st.booleans(),
    st.booleans(),
)
def test_convolutions_of_any_geometry(geometry, sizes, samples, has_bias, channels_last):
    (image, kernel, *options), (filters, channels), draw = zip(*geometry, strict=True), sizes, normal(0)
    x = draw(samples, *image, channels).movedim(-1, 1) if channels_last else draw(samples, channels, *image)
    weight, bias, op = draw(filters, channels, *kernel), draw(filters) if has_bias else None, OPS[f"conv{len(image)}d"]
    grad_output, expected = by_autograd(lambda x, weight: op.function(x, weight, bias, *options), x, weight, draw)
    assert_shortcuts_agree(op.bind(x, weight, bias, *options), grad_output, expected)


@pytest.mark.parametrize(
    ("filters", "channels", "dtype", "output"),
    [(1, 9, torch.float32, "O"), (8, 1, torch.float32, "dA"), (8, 1, torch.float32, "dW"), (8, 8, torch.float64, "O")],
)
def test_slices_and_small_fp64_maps_are_computed_as_products(filters, channels, dtype, output):
    call = OPS["conv2d"].bind(
        torch.ones(2, channels, 4, 4, dtype=dtype), torch.ones(filters, channels, 3, 3, dtype=dtype)
    )
    assert list(by_products(call.but(grad_outputs={"O": torch.ones(2, filters, 2, 2, dtype=dtype)}), [output])) == [
        output
    ]


@pytest.mark.parametrize("poisoned", [None, "weight", "grad_output"])
def test_taps_that_read_only_padding_are_left_out_unless_they_meet_a_nan(poisoned):
    draw = normal(0)
    x, tensors = draw(2, 3, 1, 1), {"weight": draw(4, 3, 3, 3), "grad_output": draw(2, 4, 1, 1)}
    if poisoned:
        tensors[poisoned][0, 0, 0, 0] = torch.nan
    call = OPS["conv2d"].bind(x, tensors["weight"], padding=1).but(grad_outputs={"O": tensors["grad_output"]})
    expected = run(call)
    assert any(result.isnan().any() for result in expected.values()) == bool(poisoned)
    torch.testing.assert_close(by_products(call, list(expected)), expected, equal_nan=True)


@given(st.sampled_from([(5, 3), (4, 1, 6), (3, 2, 2, 3)]), st.integers(0, 20))
def test_batch_norm(shape, seed):
    draw = normal(seed)
    x, (weight, bias, mean) = draw(*shape), draw(3, shape[1])
    grad_output, expected = by_autograd(
        lambda x, weight: F.batch_norm(x, None, None, weight, bias, True), x, weight, draw
    )
    call = OPS["batch_norm"].bind(x, mean.clone(), mean.abs(), weight, bias, True)
    assert_shortcuts_agree(call, grad_output, expected)
    assert torch.equal(call["running_mean"], mean)


@given(st.sampled_from([(4,), (3, 4), (2, 3, 4), (0, 4)]), st.integers(0, 20))
def test_linear(shape, seed):
    draw = normal(seed)
    x, weight, bias = draw(*shape), draw(5, 4), draw(5)
    grad_output, expected = by_autograd(lambda x, weight: F.linear(x, weight, bias), x, weight, draw)
    assert_shortcuts_agree(OPS["linear"].bind(x, weight, bias), grad_output, expected)


@given(st.integers(0, 1000), st.sampled_from(["rv", "rz", "nan"]), st.sampled_from(["fwd", "input_grad"]))
def test_a_weight_that_meets_only_padding_changes_no_bit(seed, error, phase):
    draw = normal(seed)
    x, weight, grad_output = draw(4, 32, 1, 1).float(), draw(8, 32, 3, 3).float(), draw(4, 8, 1, 1).float()
    inputs, strike = (
        OPS["conv2d"].bind(x, weight, padding=1).but(grad_outputs={"O": grad_output}),
        Strike(error, phase, "weight", seed=seed),
    )
    slicer = Slicer.for_strike(inputs, strike)
    (patch,), clean = slicer.patches([strike]), run_phases(inputs, [phase])[slicer.output]
    centre_is_struck = not torch.equal(strike.corrupt(weight)[..., 1, 1], weight[..., 1, 1])
    assert centre_is_struck == (patch is not None and not torch.equal(patch.over(clean), clean[patch.where]))
