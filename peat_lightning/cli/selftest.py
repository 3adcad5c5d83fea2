"""`peat selftest`: this machine's own PyTorch kernels, by built-in op and dtype, with planted bugs as controls."""

import platform
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from peat_lightning import __version__
from peat_lightning.checks.kernel.check import check_kernel
from peat_lightning.cli.check import EXIT_CODES
from peat_lightning.cli.outputs import print_json
from peat_lightning.ops.registry import OPS
from peat_lightning.ops.running import graft
from peat_lightning.support.flags import narrowing_flags
from peat_lightning.support.progress import progress_bar
from peat_lightning.support.randomness import private_generator
from peat_lightning.support.work import choose_device
from peat_lightning.verdict.findings import NOTE

DTYPES = ("float32", "float16", "bfloat16")
_TOO_LARGE = 1.03
#: A list stands for a random tensor of that shape.
_ARGUMENTS: dict[str, tuple[Any, ...]] = {
    "linear": ([256, 384], [128, 384], [128]),
    "conv1d": ([16, 16, 64], [32, 16, 3], [32], 1, 1),
    "conv2d": ([16, 16, 12, 12], [16, 16, 3, 3], [16], 1, 1),
    "conv3d": ([4, 8, 6, 6, 6], [8, 8, 3, 3, 3], [8], 1, 1),
    "batch_norm": ([16, 32, 12, 12], None, None, [32], [32], True),
    "layer_norm": ([512, 256], (256,), [256], [256]),
    "rms_norm": ([512, 256], (256,), [256], 1e-6),
    "group_norm": ([16, 32, 12, 12], 8, [32], [32]),
    "scaled_dot_product_attention": (*[[2, 4, 192, 64]] * 3, None, 0.0, True),
}


class Row(NamedTuple):
    op: str
    dtype: str
    status: str
    #: The share of the budget that is used, or what is wrong.
    detail: str
    waivers: tuple[str, ...]
    controls_caught: int


def run_selftest(device: str | None, *, as_json: bool) -> int:
    accelerator = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    chosen, cases = choose_device(device or accelerator or "cpu", "cpu"), [(op, d) for op in _ARGUMENTS for d in DTYPES]
    rows = []
    with progress_bar("Judging") as progress:
        for op, dtype in cases:
            rows.append(_row(op, dtype, chosen))
            progress(len(rows), len(cases))
    machine = _machine(chosen)
    if as_json:
        print_json({"machine": machine, "kernels": [row._asdict() for row in rows]})
    else:
        print("\n".join(_lines(machine, rows)))
    if any(row.controls_caught < len(_CONTROLS) for row in rows):
        return EXIT_CODES["inconclusive"]
    return int(any(row.status in ("fail", "imprecise") for row in rows))


def _row(op: str, dtype: str, device: torch.device) -> Row:
    generator, function = private_generator(1), OPS[op].function
    draw = partial(torch.randn, generator=generator, device="cpu", requires_grad=True)
    args = [draw(given) if isinstance(given, list) else given for given in _ARGUMENTS[op]]
    check = partial(check_kernel, op=op, args=args, dtype=dtype, device=device, vary=False)
    verdict = check(function)
    faults = [finding for finding in verdict.findings if finding.severity != NOTE]
    detail = f"uses {verdict.coverage.budget_used:.0%} of the budget"
    if faults:
        detail = f"{', '.join(dict.fromkeys(str(fault.output or fault.kind) for fault in faults))}: {faults[0].message}"
    caught = 0
    for control, phase in _CONTROLS.items():
        findings = check(partial(control, partial(_in_fp64, function))).findings
        caught += any(finding.severity in ("fail", "imprecise") and finding.phase == phase for finding in findings)
    return Row(op, dtype, verdict.status, detail, verdict.waivers, caught)


def _in_fp64(function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """Right on any machine, so that a control is caught for its own bug."""
    wide = (arg.cpu().double() if isinstance(arg, Tensor) else arg for arg in args)
    return function(*wide, **kwargs).to(args[0].dtype).to(args[0].device)


def _with_one_wrong_element(right: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    output = right(*args, **kwargs)
    wrong = output.detach().flatten().clone()
    wrong[wrong.abs().argmax()] *= 0.75
    return graft(wrong.view(output.shape), gradient_to=output)


def _with_too_large_a_gradient(right: Callable[..., Tensor], first: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return right(graft(first, gradient_to=first * _TOO_LARGE), *args, **kwargs)


#: Each planted bug, and the phase in which it must be found.
_CONTROLS: dict[Callable[..., Tensor], str] = {_with_one_wrong_element: "fwd", _with_too_large_a_gradient: "input_grad"}


def _machine(device: torch.device) -> dict[str, str]:
    name = f"{platform.machine()} CPU, {torch.backends.cpu.get_cpu_capability()}, threads: {torch.get_num_threads()}"
    if device.type == "cuda":
        toolkit = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
        name = f"{torch.cuda.get_device_name(device)}, {toolkit}, cuDNN or MIOpen {torch.backends.cudnn.version()}"
    flags = [flag for dtype in DTYPES for flag in narrowing_flags(device, getattr(torch, dtype))]
    return {
        "device": name if device.type in ("cpu", "cuda") else str(device),
        "software": f"torch {torch.__version__}, Python {platform.python_version()}, peat-lightning {__version__}",
        "flags that narrow": ", ".join(flags) or "none",
    }


def _lines(machine: dict[str, str], rows: list[Row]) -> Iterator[str]:
    """Markdown, to paste into a bug report."""
    yield from (f"- {name}: {value}" for name, value in machine.items())
    table = [("op", "dtype", "planted bugs caught", "PyTorch's kernel"), ("---",) * 4]
    for row in rows:
        waiver = f"; it would pass with allow={list(row.waivers)}" if row.waivers else ""
        caught = f"{row.controls_caught} of {len(_CONTROLS)}"
        table.append((row.op, row.dtype, caught, f"{row.status.upper()}  {row.detail}{waiver}".replace("|", "/")))
    widths = [*(max(len(cells[column]) for cells in table) for column in range(3)), 0]
    yield ""
    yield from (f"| {' | '.join(map(str.ljust, cells, widths))} |" for cells in table)
