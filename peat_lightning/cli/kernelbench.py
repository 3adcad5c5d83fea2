"""KernelBench's files: a problem with `Model`, `get_inputs` and `get_init_inputs`, and a solution with `ModelNew`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from peat_lightning.checks.kernel.adapters import ModuleKernel
from peat_lightning.checks.kernel.check import check_kernel
from peat_lightning.checks.kernel.matching import matched
from peat_lightning.cli.user_code import load, load_module, made_by
from peat_lightning.interpreter.fake_cuda import reaches_triton
from peat_lightning.ops.trees import named_tensors
from peat_lightning.support.messages import PeatError, listing
from peat_lightning.verdict.findings import GIVEN, Label, family_of
from peat_lightning.verdict.judge.ruling import NUMERICAL
from peat_lightning.verdict.verdict import Verdict

_NAMES = (("ModelNew",), ("Model", "get_inputs", "get_init_inputs"))


def check_solution(solution: str, problem: str, options: dict[str, Any]) -> tuple[Verdict, str]:
    """Also the kernel's source, as a reproducer names it."""
    modules = {file: load(file, load_module) for file in (problem, solution)}
    for file, wanted in zip((solution, problem), _NAMES, strict=True):
        if missing := [name for name in wanted if not hasattr(modules[file], name)]:
            raise PeatError(f"{file!r} lacks KernelBench's {listing(missing)}; for anything else, write file.py:name")

    def made(file: str, name: str, *arguments: Any) -> Any:
        return made_by(getattr(modules[file], name), f"{file}:{name}", *arguments, kernel=modules[solution])

    settings, inputs = made(problem, "get_init_inputs"), made(problem, "get_inputs")
    options = {"device": "cuda" if torch.cuda.is_available() else "cpu"} | options
    reference = made(problem, "Model", *settings).to(options["device"])
    kernel = made(solution, "ModelNew", *settings).to(options["device"])
    if options.setdefault("backward", _has_backward(modules[solution])):
        for tensor in named_tensors(inputs, "").values():
            tensor.requires_grad_(tensor.is_floating_point())
    match = matched(kernel, reference)
    if match.is_whole:
        verdict = check_kernel(ModuleKernel(kernel, match.names), reference=reference, args=inputs, **options)
        doubt = match.doubtful and f"{listing(match.doubtful)} were matched to the problem's by their order alone"
    else:
        verdict = check_kernel(_closed(kernel), reference=_closed(reference), args=inputs, **options)
        doubt = "the two modules' parameters cannot be matched, so each kept what the same seed gave it"
    if reaches_triton(kernel) and options["device"] == "cpu" and verdict and not verdict.coverage.interpreted:
        left_out = (*verdict.coverage.left_out, "its Triton kernels (none was launched)")
        verdict = replace(verdict, coverage=replace(verdict.coverage, left_out=left_out))
    verdict = _in_doubt(verdict, doubt, for_values=match.is_whole) if doubt else verdict
    return verdict, f"{solution}:ModelNew({repr(list(settings))[1:-1]})"


def _has_backward(module: Any) -> bool:
    """Most solutions are for inference. One that is not has an `autograd.Function` with a `backward` that returns."""
    functions = [
        value
        for value in vars(module).values()
        if isinstance(value, type) and issubclass(value, torch.autograd.Function)
    ]
    codes = [
        vars(function)["backward"].__func__.__code__
        for function in functions
        if isinstance(vars(function).get("backward"), staticmethod)
    ]
    return any("NotImplementedError" not in code.co_names and len(code.co_names) > 0 for code in codes)


def _closed(module: nn.Module) -> Callable[..., Any]:
    """A function of the inputs alone. Each call starts from the same buffers."""

    def function(*inputs: Any) -> Any:
        state = {name: parameter.detach() for name, parameter in module.named_parameters()}
        state |= {name: buffer.clone() for name, buffer in module.named_buffers()}
        return torch.func.functional_call(module, state, inputs)

    function.__name__ = type(module).__name__
    return function


def _in_doubt(verdict: Verdict, doubt: str, *, for_values: bool) -> Verdict:
    """A wrong match would give wrong numbers. Parameters that begin equal show it only once they are varied."""
    families = (GIVEN, "value", "sequence") if for_values else (GIVEN,)
    if not any(f.kind in NUMERICAL and family_of(f.variation_id) in families for f in verdict.findings):
        return replace(verdict, hints=(*verdict.hints, doubt))
    message = f"its results differ, but {doubt}; give the solution's parameters the problem's names and shapes"
    kept = [finding for finding in verdict.findings if finding.kind in ("out_of_bounds", "crash", "shape", "dtype")]
    findings = [*kept, Label().finding("unjudged", "inconclusive", message)]
    return replace(verdict, findings=findings, hints=(), reason=verdict.reason if kept else "")
