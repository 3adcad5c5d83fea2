"""Torch's global flags that choose among kernels, and let some of them compute in a narrower format."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial, reduce
from typing import Any, NamedTuple

import torch


class Flag(NamedTuple):
    read: Callable[[], Any]
    write: Callable[[Any], None]


def _backend_flag(path: str) -> Flag:
    """Reading it raises AttributeError in a torch that lacks it."""
    *holders, name = path.split(".")
    holder = partial(reduce, getattr, holders, torch.backends)
    return Flag(lambda: getattr(holder(), name), lambda value: setattr(holder(), name, value))


_HAS_PRECISIONS = hasattr(torch.backends.mkldnn, "matmul")
#: By device: each switch for FP32's products, with the older name that users know it by.
_FP32_SWITCHES = {
    "cuda": {"cuda.matmul": "cuda.matmul.allow_tf32", "cudnn.conv": "cudnn.allow_tf32"},
    "cpu": {name: f"{name}.fp32_precision" for name in ("mkldnn.matmul", "mkldnn.conv")},
}
_NARROW_SUMS = {
    torch.float16: ("fp16", ["allow_fp16_reduced_precision_reduction", "allow_fp16_accumulation"]),
    torch.bfloat16: ("bf16", ["allow_bf16_reduced_precision_reduction"]),
}
_MATMUL_PRECISION = Flag(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision)
#: The older spellings come first, since they also set the newer.
_FLAGS = (
    _MATMUL_PRECISION,
    *(_backend_flag(f"cudnn.{name}") for name in ("allow_tf32", "enabled", "benchmark", "deterministic")),
    *(_backend_flag(f"{switch}.fp32_precision") for switches in _FP32_SWITCHES.values() for switch in switches),
    *(_backend_flag(f"cuda.matmul.{name}") for _, names in _NARROW_SUMS.values() for name in names),
    *(
        Flag(getattr(torch.backends.cuda, f"{name}_sdp_enabled"), getattr(torch.backends.cuda, f"enable_{name}_sdp"))
        for name in ("flash", "mem_efficient", "cudnn", "math")
    ),
)


def read_flags() -> dict[Flag, Any]:
    values = {}
    for flag in _FLAGS:
        with suppress(RuntimeError, AttributeError):  # an older spelling refuses once a newer has been set
            values[flag] = flag.read()
    return values


def write_flags(values: dict[Flag, Any]) -> None:
    now = read_flags()
    for flag, value in values.items():
        if now.get(flag) != value:
            flag.write(value)
            now = read_flags()


class _Narrowing(NamedTuple):
    name: str
    precision: str
    flag: Flag
    #: The flag's value for full FP32.
    full: Any


def _narrowings_of_fp32(device: torch.device) -> Iterator[_Narrowing]:
    if _HAS_PRECISIONS:
        for switch, name in _FP32_SWITCHES["cuda" if device.type == "cuda" else "cpu"].items():
            if (precision := (flag := _backend_flag(f"{switch}.fp32_precision")).read()) not in ("ieee", "none"):
                yield _Narrowing(f"torch.backends.{name}", precision, flag, "ieee")
        return
    if (level := _MATMUL_PRECISION.read()) != "highest":
        precision = "bf16" if level == "medium" and device.type != "cuda" else "tf32"
        yield _Narrowing("torch.set_float32_matmul_precision", precision, _MATMUL_PRECISION, "highest")
    if device.type == "cuda" and (flag := _backend_flag("cudnn.allow_tf32")).read():
        yield _Narrowing("torch.backends.cudnn.allow_tf32", "tf32", flag, False)


@contextmanager
def full_fp32(device: torch.device) -> Iterator[None]:
    """FP32 means FP32 in here: TF32 and its kin are off, and are as they were afterwards."""
    with ExitStack() as restore:
        for _, _, flag, full in list(_narrowings_of_fp32(device)):
            restore.callback(flag.write, flag.read())
            flag.write(full)
        yield


def narrowing_flags(device: torch.device, dtype: torch.dtype) -> dict[str, str]:
    """Those that are on and bear on this dtype, each with the precision that it lets PyTorch's kernels work in."""
    if dtype == torch.float32:
        return {narrowing.name: narrowing.precision for narrowing in _narrowings_of_fp32(device)}
    precision, names = _NARROW_SUMS.get(dtype, ("", [])) if device.type == "cuda" else ("", [])
    return {
        f"torch.backends.cuda.matmul.{n}": precision for n in names if getattr(torch.backends.cuda.matmul, n, False)
    }
