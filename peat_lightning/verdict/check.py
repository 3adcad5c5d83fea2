"""`check_kernel` and `assert_kernel`: a verdict on a kernel, with no tolerance to pick."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache, partial
from itertools import chain
from typing import Any

import torch
from torch import nn

from peat_lightning.ops.op import Op
from peat_lightning.ops.registry import OPS
from peat_lightning.ops.trees import named_tensors
from peat_lightning.recording.archive import Steps
from peat_lightning.recording.reader import RecordingLike, open_archive
from peat_lightning.recording.stored_call import StoredCall
from peat_lightning.support.messages import PeatError, listing, require_choice
from peat_lightning.support.randomness import own_randomness
from peat_lightning.support.selection import Names, spread
from peat_lightning.support.work import Device, Progress, choose_device, map_samples
from peat_lightning.verdict.examination import Examination
from peat_lightning.verdict.judgement import Located, judge
from peat_lightning.verdict.kernels import Kernel, ModuleKernel, as_kernel, name_of, require_fit
from peat_lightning.verdict.options import Choices, Dtype, Options, parse_allow, parse_dtype, parse_vary
from peat_lightning.verdict.reproducer import write_reproducer
from peat_lightning.verdict.retrial import Retrial
from peat_lightning.verdict.subjects import ReferenceOp, Subject, from_example, from_recording
from peat_lightning.verdict.trial import run_kernel
from peat_lightning.verdict.varying import call_again, examine, options_for
from peat_lightning.verdict.verdict import Verdict

#: Variations are tried on one call of each shape and setting, up to this many.
MAX_VARIED_CALLS = 12


def check_kernel(
    kernel: Kernel,
    recording: RecordingLike | None = None,
    *,
    op: str | None = None,
    reference: Callable[..., Any] | None = None,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    strict: bool = False,
    vary: bool | Choices = True,
    dtype: Dtype = None,
    param_dtype: Dtype = None,
    device: Device = None,
    layers: Names = None,
    backward: bool = True,
    allow: Choices = (),
    steps: Steps = None,
    progress: Progress = None,
    distributed: bool = False,
) -> Verdict:
    """Runs `kernel` on some calls and on variations of them, and judges every element of every result.

    The calls come from `recording`, or from `args` and `kwargs`. The truth comes from `reference`, or else from `op`.
    The results are every tensor returned, each gradient, and every argument that the reference changes in place.

    Args:
        kernel: A function, a module or an `autograd.Function`. Gradients come through autograd.
        recording: A `Recording` or its path.
        op: The op that the kernel computes. The kernel is then a drop-in for its function in `torch.nn.functional`.
        reference: Any deterministic PyTorch function or module that takes the same arguments as the kernel.
        args, kwargs: Example arguments. Tensors may lie in tuples, lists and dicts. They are never changed.
        strict: The kernel must stay in FP32 inside, and round once.
        vary: False, or some of the families `layout`, `size`, `value`, `option`, `sequence` and `shape`.
        dtype: float32, float16 or bfloat16, for every floating operand. The default is what each call has.
        param_dtype: Another dtype for the parameters and running statistics.
        device: The default is the arguments', or the kind that the recording was made on, if present.
        layers: Globs over the recorded layers.
        backward: False for a kernel without a backward pass.
        allow: Any of `"mutation"`, `"refusal"`, `"flush_denormals"`, `"winograd"`, or a precision such as `"tf32"`.
        steps: Only these of the recorded steps.
        progress: Called with the calls done and their total.
        distributed: Share the calls among the default process group. Every process must make the call.
    """
    _check_sources(recording, op, reference, args is not None or kwargs is not None, layers or steps is not None)
    dtypes = parse_dtype("dtype", dtype), parse_dtype("param_dtype", param_dtype)
    settings = partial(Options, backward=bool(backward), allow=parse_allow(allow), strict=strict, vary=parse_vary(vary))
    with torch.inference_mode(False), torch.enable_grad():
        own = None if reference is None else ReferenceOp(reference)
        if recording is None:
            options = settings(choose_device(device or device_of(args, kwargs, reference), "cpu"), *dtypes)
            truth = own or _known(op)
            with checking_on(options.device):
                subjects = [from_example(truth, () if args is None else args, kwargs or {}, options)]
        else:
            calls = _recorded_calls(recording, layers, op, steps, own)
            options, truth = settings(choose_device(device, calls[0].entry.device), *dtypes), own or calls[0].op
            subjects = [from_recording(call, options, own) for call in calls]
        name = op or (name_of(kernel) if truth.name == "function" else truth.name)
        verdict = check_subjects(kernel, truth, name, subjects, options, progress=progress, distributed=distributed)
        return verdict if op or name_of(kernel) in (name, "function") else replace(verdict, _kernel=name_of(kernel))


def assert_kernel(kernel: Kernel, recording: RecordingLike | None = None, **options: Any) -> Verdict:
    """`check_kernel` for pytest: raises `AssertionError` with the diagnosis unless the status is `"pass"`."""
    __tracebackhide__ = True
    verdict = check_kernel(kernel, recording, **options)
    if verdict.status != "pass":
        raise AssertionError(str(verdict))
    return verdict


def check_subjects(
    given: Any,
    op: Op,
    name: str,
    subjects: Sequence[Subject],
    options: Options,
    *,
    progress: Progress = None,
    distributed: bool = False,
) -> Verdict:
    kernel, varied = as_kernel(given, op), _representatives(subjects)

    def job(subject: Subject) -> Examination:
        return examine(kernel, subject, options, vary=subject in varied)

    def retry(subject: Subject, found: Examination, variation: str) -> Retrial:
        again = cache(lambda: call_again(subject, found, options, variation))
        poison = variation in found.poisoned

        def run(call: Any, reference: Any) -> Any:
            return run_kernel(kernel, call, reference, procedure=again()[1], poison=poison).results

        own = options_for(variation, found.variations.get(variation), again()[0], options)
        return Retrial(lambda: again()[0], run, own, is_live=True)

    def reproduce(worst: Located) -> Any:
        return partial(_reproduce, given, kernel, worst, options)

    with checking_on(options.device):
        _require_fit(kernel, op, subjects[0])
        examined = list(zip(subjects, map_samples(job, subjects, progress, distributed=distributed), strict=True))
        return judge(name, examined, options, retry, reproduce)


@contextmanager
def checking_on(device: torch.device) -> Iterator[None]:
    """Triton launches on the current device, whichever holds its tensors. The user's random state stays as it is."""
    with ExitStack() as inside:
        inside.enter_context(torch.inference_mode(False))
        inside.enter_context(own_randomness(device))
        if device.type == "cuda":
            inside.enter_context(torch.cuda.device(device))
        yield


def _reproduce(given: Any, kernel: Kernel, worst: Located, options: Options, folder: Any, source: str | None) -> Any:
    with checking_on(options.device):
        return write_reproducer(given, kernel, worst, options, folder, source)


def _check_sources(recording: object, op: object, reference: object, has_arguments: bool, has_scope: object) -> None:
    if op is not None and (not isinstance(op, str) or op == "all"):
        raise PeatError(f"op={op!r} is not valid; name the one op that the kernel computes, such as 'linear'")
    if callable(recording):
        raise PeatError("the second argument is a recording; pass the reference as reference=")
    if (recording is None) == (not has_arguments):
        problem = "both a recording and args" if has_arguments else "no calls to judge"
        raise PeatError(f"there are {problem}; give example arguments in args= and kwargs=, or a recording")
    if op is None and reference is None:
        raise PeatError("nothing says what is right; pass reference= with a PyTorch function, or op= with an op's name")
    if recording is None and has_scope:
        raise PeatError("layers= and steps= choose among a recording's calls; drop them, since args= gives the call")


def _known(op: str | None) -> Op:
    require_choice("op", op, OPS)
    return OPS[str(op)]


def device_of(args: object, kwargs: object, reference: object) -> torch.device:
    own = chain(reference.parameters(), reference.buffers()) if isinstance(reference, nn.Module) else ()
    given = named_tensors((args, dict(kwargs) if isinstance(kwargs, Mapping) else None), "").values()
    devices = (tensor.device for tensor in chain(given, own) if tensor.device.type not in ("cpu", "meta"))
    return next(devices, torch.device("cpu"))


def _recorded_calls(
    recording: RecordingLike, layers: Names, op: str | None, steps: Steps, reference: ReferenceOp | None
) -> list[StoredCall]:
    archive = open_archive(recording)
    calls = [replace(call, stand_in=reference) for call in archive.choose(layers, op, steps)]
    if len(ops := sorted({call.entry.op for call in calls})) > 1:
        raise PeatError(f"the chosen layers are {listing(ops)}; say with op= or layers= which the reference computes")
    archive.warn_unless_golden()
    return calls


def _require_fit(kernel: Kernel, op: Op, subject: Subject) -> None:
    call = subject.load()
    if isinstance(kernel, ModuleKernel):
        kernel.require_match(call)
    require_fit(kernel, op.name, *call.form)


def _representatives(subjects: Sequence[Subject]) -> set[Subject]:
    """The latest call of each kind, and one with a gradient if there is one."""
    kinds = {}
    for subject in sorted(subjects, key=lambda subject: bool(subject.stored and subject.stored.entry.grad_outputs)):
        entry = subject.stored and subject.stored.entry
        # Inputs' shapes vary with the batch, so only the weights' count.
        weights = entry and [t.shape for name, t in entry.tensors.items() if name in ("weight", *entry.parameters)]
        plain = entry and {name: value for name, value in entry.settings.items() if name != "self"}
        kinds[repr(entry and (list(entry.tensors), weights, plain))] = subject
    return {kinds[kind] for kind in spread(list(kinds), MAX_VARIED_CALLS)}
