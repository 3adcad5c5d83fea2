"""Correct kernels on which a budget could raise a false alarm: flips, equal values, long sums and quantisation."""

import torch
import torch.nn.functional as F

from zoo.fused_ops_parts import FusedOp, in_fp32


def trap_tensors(shrink=1):
    """Random, with the long axes `shrink` times shorter."""
    generator = torch.Generator().manual_seed(0)

    def drawn(rows, *shape):
        return torch.randn(rows // shrink if rows >= 1000 else rows, *shape, generator=generator)

    equal = drawn(1, 64).repeat(2000 // shrink, 1)
    return {
        "x": drawn(256, 64),
        "w1": drawn(256, 64) / 8,
        "w2": drawn(64, 256) / 16,
        "b1": drawn(256),
        "new": drawn(30000) / 4,
        "old": drawn(30000) / 4,
        "gain": drawn(30000),
        "tokens": drawn(2000, 32),
        "gates": drawn(8, 32) / 6,
        "a": drawn(1000, 1000),
        "b": drawn(1000, 1000),
        "equal": equal,
        "zeros": equal * 0,
        "constant": torch.full_like(equal, 0.37),
        "channels": drawn(64),
        "signal": drawn(4, 64, 200),
        "taps": drawn(64, 1, 4),
        "image": drawn(4, 32, 16, 16),
        "filters": drawn(16, 32, 3, 3),
        "table": drawn(20, 64),
        "values": drawn(200, 500),
        "ids": torch.randint(20, (5000 // shrink,), generator=generator),
    }


def relu_mlp(x, first, second, bias):
    return F.relu(x @ first.T + bias) @ second.T


def clipped_ratio(new, old, gain):
    return -torch.minimum((new - old).exp() * gain, (new - old).exp().clamp(0.8, 1.2) * gain)


def router(x, weight):
    shares = (x @ weight.T).float().softmax(-1).topk(2).values
    return (shares / shares.sum(-1, True)).to(x.dtype)


def rms_norm(x, weight):
    return weight * (x.float() * x.float().pow(2).mean(-1, True).add(1e-6).rsqrt()).to(x.dtype)


def causal_taps(x, weight):
    return F.silu(sum(F.pad(x, (3, 0))[..., i : i + x.shape[-1]] * weight[:, :, i] for i in range(4)))


def round_trip(largest, quantise, inverse):
    def function(x):
        top = x.float().abs().amax(-1, True)
        if inverse:
            return (quantise(x.float() * (largest / top)) / (largest / top)).to(x.dtype)
        return (quantise(x.float() / (top / largest)) * (top / largest)).to(x.dtype)

    return function


def to_fp8(x):
    return x.to(torch.float8_e4m3fn).float()


def trap(reference, arguments, kernel=None, upstream=""):
    """The reference counts as a kernel too, but for a convolution: PyTorch's own in half precision may be wrong."""
    own = {} if "filters" in arguments or "taps" in arguments else {"itself": reference}
    return FusedOp(reference, own | {"another": kernel or in_fp32(reference)}, {}, arguments, upstream)


TRAPS = {
    "ReLU MLP": trap(relu_mlp, "x* w1* w2* b1*"),
    "clipped ratio": trap(clipped_ratio, "new* old gain"),
    "top-k router": trap(router, "tokens* gates*"),
    "equal rows": trap(rms_norm, "equal* channels*", upstream="constant"),
    "equal gradients": trap(lambda x, bias: F.gelu(x + bias), "zeros* channels*", upstream="constant"),
    "a million elements": trap(lambda a, b: F.silu(a) * b, "a* b*"),
    "causal conv": trap(
        lambda x, w: F.silu(F.conv1d(x, w, padding=3, groups=64)[..., :-3]), "signal* taps*", in_fp32(causal_taps)
    ),
    "conv2d": trap(
        lambda x, w: F.conv2d(x, w, padding=1),
        "image* filters*",
        in_fp32(lambda x, w: (w.flatten(1) @ F.unfold(x, 3, padding=1)).view(4, 16, 16, 16)),
    ),
    "embedding": trap(
        lambda table, ids: F.embedding(ids, table.float()).to(table.dtype) * 8,
        "table* ids",
        in_fp32(lambda table, ids: F.one_hot(ids, 20).float() @ table * 8),
    ),
    "FP8 round trip": trap(round_trip(448, to_fp8, False), "values", round_trip(448, to_fp8, True)),
    "int8 round trip": trap(round_trip(127, torch.round, False), "values", round_trip(127, torch.round, True)),
}
