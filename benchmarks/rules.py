"""Ours and four rules in use today, each as a function that says whether one call's results are rejected."""

import torch

from peat_lightning.verdict.judge.measure import measure


def assert_close(result, native, exact):
    try:
        torch.testing.assert_close(result, native.to(result.dtype))
    except AssertionError:
        return True
    return False


def kernelbench(result, native, exact):
    tolerance = 1e-4 if native.dtype == torch.float32 else 1e-2
    return not torch.allclose(result, native.to(result.dtype), tolerance, tolerance)


def torchtitan(result, native, exact):
    ours, theirs, rounding = ((tensor - exact).abs().max() for tensor in (result, native, exact.to(native.dtype)))
    return not ours <= 2 * theirs + rounding


def dynamo(result, native, exact):
    if torch.allclose(result, native.to(result.dtype), 1e-4, 1e-4):
        return False
    ours, theirs = ((tensor - exact).square().mean().sqrt() for tensor in (result, native))
    return not ours <= (2 if native.dtype == torch.float32 else 3) * theirs + 1e-5


PEERS = {"assert_close": assert_close, "KernelBench": kernelbench, "torchtitan": torchtitan, "dynamo": dynamo}


def rejections(results, native, reference):
    """{rule: whether it rejects any of the results}. `native` holds those of PyTorch's kernel in the same dtype."""

    verdicts = {"PEAT": any(measure(result, name, reference).is_fault for name, result in results.items())}
    results = {name: result for name, result in results.items() if name in native}
    for rule, rejects in PEERS.items():
        verdicts[rule] = any(rejects(result, native[name], reference.answers[name]) for name, result in results.items())
    return verdicts
