"""`check_kernel` and `assert_kernel`: a verdict on a kernel, with no tolerance to pick."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch

from peat_lightning.detector.examination import Examination, examine
from peat_lightning.detector.judgement import judge
from peat_lightning.detector.options import Dtype, Options, parse_allow, parse_dtype
from peat_lightning.detector.trial import Kernel
from peat_lightning.detector.verdict import Verdict
from peat_lightning.messages import PeatError
from peat_lightning.ops.base import Op
from peat_lightning.profiler.work import Device, Progress, choose_device, map_samples
from peat_lightning.recording.reader import RecordingLike, Steps, choose_samples, open_recording, warn_unless_golden
from peat_lightning.recording.sample import Sample
from peat_lightning.selection import Names, spread

#: Variations are tried on one call of each shape and setting, up to this many.
MAX_VARIED_CALLS = 12


def check_kernel(
    kernel: Kernel,
    recording: RecordingLike,
    *,
    op: str,
    dtype: Dtype = None,
    param_dtype: Dtype = None,
    device: Device = None,
    layers: Names = None,
    backward: bool = True,
    allow: str | Sequence[str] = (),
    steps: Steps = None,
    progress: Progress = None,
    distributed: bool = False,
) -> Verdict:
    """Runs `kernel` on a recording's calls and on variations of them, and judges every element of every result.

    Args:
        kernel: A drop-in for the op's function in `torch.nn.functional`. Gradients come through autograd.
        recording: A `Recording` or its path.
        op: The op that the kernel computes.
        dtype: float32, float16 or bfloat16, for every floating operand. The default is what each layer ran in.
        param_dtype: Another dtype for the parameters and running statistics.
        device: The default is the kind it was recorded on, if present, and otherwise the CPU.
        layers: Globs over the recorded layers.
        backward: False for a kernel without a backward pass.
        allow: Any of `"mutation"`, `"refusal"`, `"flush_denormals"`, `"winograd"`, or a precision such as `"tf32"`.
        steps: Only these of the recorded steps.
        progress: Called with the samples done and their total.
        distributed: Share the samples among the default process group. Every process must make the call.
    """
    if not isinstance(op, str) or op == "all":
        raise PeatError(f"op={op!r} is not valid; name the one op that the kernel computes, such as 'linear'")
    dtypes = parse_dtype("dtype", dtype), parse_dtype("param_dtype", param_dtype)
    opened = open_recording(recording)
    samples = choose_samples(opened, layers, op, steps)
    known = samples[0]._known_op()
    check_signature(kernel, known)
    options = Options(choose_device(device, samples[0]._entry.device), *dtypes, backward, parse_allow(allow))
    warn_unless_golden(opened)
    varied = _representatives(samples)

    def job(sample: Sample) -> Examination:
        return examine(kernel, sample, options, vary=sample in varied)

    with torch.inference_mode(False):
        examinations = map_samples(job, samples, progress, distributed=distributed)
        return judge(kernel, known, list(zip(samples, examinations, strict=True)), options)


def assert_kernel(kernel: Kernel, recording: RecordingLike, *, op: str, **options: Any) -> Verdict:
    """`check_kernel` for pytest: raises `AssertionError` with the diagnosis unless the status is `"pass"`."""
    __tracebackhide__ = True
    verdict = check_kernel(kernel, recording, op=op, **options)
    if verdict.status != "pass":
        raise AssertionError(str(verdict))
    return verdict


def check_signature(kernel: Kernel, op: Op) -> None:
    """A kernel that cannot take the op's call is a mistake in its use, and not a refusal."""
    if not callable(kernel):
        raise PeatError(f"kernel={kernel!r} is not a function")
    if not inspect.isfunction(kernel):
        return
    positional = [name for name in op.arguments if name not in op.keyword_only]
    try:
        inspect.signature(kernel, follow_wrapped=False).bind(*positional, **dict.fromkeys(op.keyword_only))
    except TypeError as error:
        call = ", ".join([*positional, *(["*", *op.keyword_only] if op.keyword_only else [])])
        raise PeatError(f"{kernel.__name__} cannot be called as {op.name}({call}): {error}; wrap it") from None


def _representatives(samples: Sequence[Sample]) -> set[Sample]:
    """The latest call of each kind, and one with a gradient if there is one."""
    kinds = {}
    for sample in sorted(samples, key=lambda sample: sample._entry.grad_output is not None):
        tensors = sample._entry.tensors  # inputs' shapes vary with the batch, so only the weight's counts
        weight = tensors["weight"].shape if "weight" in tensors else None
        kinds[repr((list(tensors), weight, sample._entry.settings))] = sample
    return {kinds[kind] for kind in spread(list(kinds), MAX_VARIED_CALLS)}
