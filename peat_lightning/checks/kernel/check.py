"""`check_kernel` and `assert_kernel`: a verdict on a kernel, with no tolerance to pick."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from peat_lightning.checks.kernel.adapters import ModuleKernel, as_kernel, require_fit
from peat_lightning.checks.kernel.cases import KernelCases
from peat_lightning.checks.kernel.reasons import reason_for
from peat_lightning.checks.options import (
    Choices,
    Dtype,
    Options,
    parse_allowance,
    parse_dtype,
    parse_seconds,
    parse_vary,
)
from peat_lightning.checks.subjects import ReferenceOp, Subject, device_of, from_examples, from_recording
from peat_lightning.ops.call import Call
from peat_lightning.ops.function import name_of
from peat_lightning.ops.op import Op
from peat_lightning.ops.registry import choose_ops
from peat_lightning.recording.archive import Steps
from peat_lightning.recording.reader import RecordingLike, open_archive
from peat_lightning.recording.stored_call import StoredCall
from peat_lightning.support import testing
from peat_lightning.support.messages import PeatError, listing
from peat_lightning.support.progress import progress_bar
from peat_lightning.support.selection import Names
from peat_lightning.support.threads import one_at_a_time
from peat_lightning.support.work import Device, Progress, Work, choose_device
from peat_lightning.verdict.coverage import KernelCoverage
from peat_lightning.verdict.decide import checking_on, decide
from peat_lightning.verdict.findings import DEFAULT_FAMILIES, Finding, Label
from peat_lightning.verdict.reproducer.writing import write_reproducer
from peat_lightning.verdict.run import Kernel
from peat_lightning.verdict.verdict import Verdict, asserting


@one_at_a_time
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
    seconds: float = 30,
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
        args: Example arguments. Tensors may lie in tuples, lists and dicts. They are never changed.
            `args` may also be a list of tuples, one for each of several examples.
        kwargs: Example keyword arguments.
        strict: The kernel must stay in FP32 inside, and round once.
        vary: False, or some of the families `layout`, `size`, `value`, `option`, `sequence` and `shape`.
            A finding's `variation_id` replays that one case.
        seconds: The time limit of the search through variations. The given call is always judged.
        dtype: float32, float16 or bfloat16, for every floating operand. The default is what each call has.
        param_dtype: Another dtype for the parameters and running statistics.
        device: The default is the arguments', or the kind that the recording was made on, if present.
        layers: Globs over the recorded layers.
        backward: False for a kernel without a backward pass.
        allow: Any of `"mutation"`, `"refusal"`, `"nan_lost"`, `"stale_state"`, `"flush_denormals"`, `"winograd"`,
            `"undefined_load"`, `"amd_only"`, or a precision such as `"tf32"`.
        steps: Only these of the recorded steps.
        progress: Called with the calls done and their total. The default is a bar, on a terminal.
        distributed: Share the calls among the default process group. Every process must make the call.
    """
    _check_sources(recording, op, reference, args is not None or kwargs is not None, layers or steps is not None)
    dtypes = parse_dtype("dtype", dtype), parse_dtype("param_dtype", param_dtype)
    if test := testing.current:
        vary, seconds = test.case or vary, seconds if test.seconds is None else test.seconds
    settings = *dtypes, bool(backward), parse_allowance(allow, strict), parse_vary(vary), parse_seconds(seconds)
    with torch.inference_mode(False), torch.enable_grad(), progress_bar(f"Checking {name_of(kernel)}") as bar:
        reference_op = None if reference is None else ReferenceOp(reference)
        if recording is None:
            options = Options(choose_device(device or device_of(args, kwargs, reference), "cpu"), *settings)
            truth = reference_op or choose_ops(op)[0]
            with checking_on(options.device):
                subjects = from_examples(truth, () if args is None else args, kwargs or {}, options)
        else:
            calls = _recorded(recording, layers, op, steps, reference_op)
            options, truth = (
                Options(choose_device(device, calls[0].entry.device), *settings),
                reference_op or calls[0].op,
            )
            subjects = [from_recording(call, options, reference_op) for call in calls]
        name = op or (name_of(kernel) if truth.name == "function" else truth.name)
        verdict = check_subjects(kernel, truth, name, subjects, options, Work(progress or bar, distributed))
        own_name = "your kernel" if name_of(kernel) == "function" else name_of(kernel)
        is_named = op or name_of(kernel) == name
        return verdict if is_named else replace(verdict, title=f"{own_name} against {verdict.title}")


assert_kernel = asserting(check_kernel)


def check_subjects(given: Any, op: Op, name: str, subjects: Sequence[Subject], options: Options, work: Work) -> Verdict:
    kernel = as_kernel(given, op)
    cases = KernelCases(kernel, subjects, options)

    def reproduce(finding: Finding, folder: Path, source: str | None, suffix: str) -> Path:
        with checking_on(options.device):
            return write_reproducer(given, cases.find(finding), finding, folder, source, suffix, cases.fakes_cuda)

    with checking_on(options.device):
        _require_fit(kernel, op, subjects[0].load())
    verdict = decide(name, cases.given, options.device, options.backward, work, cases.follow, cases.clock.for_causes)
    if not work.distributed:  # each process knows only its own share
        if verdict and cases.unknown_ids:
            message = f"{cases.unknown_ids[0]!r} is not a case of this call; copy a finding's variation_id whole"
            verdict = replace(
                verdict, findings=[Label().finding("unjudged", "inconclusive", message), *verdict.findings]
            )
        assert isinstance(verdict.coverage, KernelCoverage)
        verdict = replace(verdict, coverage=replace(verdict.coverage, never_run=cases.never_run()))
    if {*options.vary} & {*DEFAULT_FAMILIES} and (
        off := [family for family in DEFAULT_FAMILIES if family not in options.vary]
    ):
        left_out = (*verdict.coverage.left_out, f"{' and '.join(off)} variations (left out of vary)")
        verdict = replace(verdict, coverage=replace(verdict.coverage, left_out=left_out))
    return replace(verdict, reason=reason_for(verdict), _reproduce=reproduce)


def _require_fit(kernel: Kernel, op: Op, call: Call) -> None:
    if isinstance(kernel, ModuleKernel):
        kernel.require_match(call)
    require_fit(kernel, op.name, *call.form)


def _check_sources(recording: object, op: object, reference: object, has_arguments: bool, has_scope: object) -> None:
    if op is not None and (not isinstance(op, str) or op == "all"):
        raise PeatError(f"op={op!r} is not valid; name the one op that the kernel computes, such as 'linear'")
    if callable(recording):
        raise PeatError("the second argument is a recording; pass the reference as reference=")
    if (recording is None) == (not has_arguments):
        problem = "both a recording and args" if has_arguments else "no calls to judge"
        raise PeatError(f"there are {problem}; give example arguments in args= and kwargs=, or a recording")
    if op is None and reference is None:
        raise PeatError(
            "there is nothing to compare with; pass reference= with a PyTorch function, or op= with an op's name"
        )
    if recording is None and has_scope:
        raise PeatError("layers= and steps= choose among a recording's calls; drop them, since args= gives the call")


def _recorded(
    recording: RecordingLike, layers: Names, op: Names, steps: Steps, reference_op: Op | None
) -> list[StoredCall]:
    archive = open_archive(recording)
    calls = [replace(call, stand_in=reference_op) for call in archive.choose(layers, op, steps)]
    if len(ops := sorted({call.entry.op for call in calls})) > 1:
        raise PeatError(f"the chosen layers are {listing(ops)}; say with op= or layers= which the reference computes")
    archive.warn_unless_golden()
    return calls
