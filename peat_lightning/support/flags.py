"""Torch's global flags that choose among kernels, and let some of them compute in a narrower format."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial, reduce
from typing import Any, NamedTuple

import torch

from peat_lightning.support.torch_names import read_cudnn_tf32, using_libraries, without_autocast, write_cudnn_tf32

_DENORMAL = 1e-40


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
_CUDNN_TF32 = Flag(read_cudnn_tf32, write_cudnn_tf32)
#: Each with its value for full FP32. The older spellings come first, since they also set the newer. Torch refuses to
#: read an older one that disagrees with a newer, as `cudnn.flags()` does, so the two are always set together.
_FULL_FP32 = {_MATMUL_PRECISION: "highest", _CUDNN_TF32: False} | {
    _backend_flag(f"{switch}.fp32_precision"): "ieee"
    for switch in (*_FP32_SWITCHES["cuda"], "cudnn.rnn", *_FP32_SWITCHES["cpu"])
}
_FLAGS = (
    *_FULL_FP32,
    *(_backend_flag(f"cudnn.{name}") for name in ("enabled", "benchmark", "deterministic")),
    *(_backend_flag(f"cuda.matmul.{name}") for _, names in _NARROW_SUMS.values() for name in names),
    *(
        Flag(getattr(torch.backends.cuda, f"{name}_sdp_enabled"), getattr(torch.backends.cuda, f"enable_{name}_sdp"))
        for name in ("flash", "mem_efficient", "cudnn", "math")
    ),
)


def read_flags(flags: Iterable[Flag] = _FLAGS) -> dict[Flag, Any]:
    values = {}
    for flag in flags:
        with suppress(RuntimeError, AttributeError):  # an older spelling refuses once a newer has been set
            values[flag] = flag.read()
    return values


def write_flags(values: dict[Flag, Any]) -> None:
    for flag, value in values.items():
        if read_flags([flag]).get(flag) != value:
            flag.write(value)


def _narrowings_of_fp32(device: torch.device) -> Iterator[tuple[str, str]]:
    if _HAS_PRECISIONS:
        for switch, name in _FP32_SWITCHES["cpu" if device.type == "cpu" else "cuda"].items():
            if (precision := _backend_flag(f"{switch}.fp32_precision").read()) not in ("ieee", "none"):
                yield f"torch.backends.{name}", precision
        return
    if (level := _MATMUL_PRECISION.read()) != "highest":
        yield "torch.set_float32_matmul_precision", "bf16" if level == "medium" and device.type == "cpu" else "tf32"
    if device.type != "cpu" and _CUDNN_TF32.read():
        yield "torch.backends.cudnn.allow_tf32", "tf32"


@contextmanager
def full_fp32(device: torch.device | None = None) -> Iterator[None]:
    """FP32 means FP32 in here, on that device or on all: TF32 and its kin are off, and are as they were afterwards."""
    before = read_flags(_FULL_FP32) if device is None or any(_narrowings_of_fp32(device)) else {}
    try:
        write_flags({flag: _FULL_FP32[flag] for flag, value in before.items() if value != "none"})
        yield
    finally:
        write_flags(before)


def convolutions_allow_tf32() -> bool:
    return any("cudnn" in flag for flag, _ in _narrowings_of_fp32(torch.device("cuda")))


def forbid_tf32_in_convolutions() -> None:
    _CUDNN_TF32.write(False)


def narrowing_flags(device: torch.device, dtype: torch.dtype) -> dict[str, str]:
    """Those that are on and bear on this dtype, each with the precision that it lets PyTorch's kernels work in."""
    if dtype == torch.float32:
        return dict(_narrowings_of_fp32(device))
    precision, names = _NARROW_SUMS.get(dtype, ("", [])) if device.type == "cuda" else ("", [])
    active = (name for name in names if getattr(torch.backends.cuda.matmul, name, False))
    return {f"torch.backends.cuda.matmul.{name}": precision for name in active}


@contextmanager
def plain_arithmetic(device: torch.device) -> Iterator[None]:
    """No autocast, no TF32, no flushed denormals, and no convolution by a transform, which loses small elements."""
    with without_autocast(), full_fp32(device), using_libraries(cudnn=False, nnpack=False), keeping_denormals():
        yield


@contextmanager
def keeping_denormals() -> Iterator[None]:
    with ExitStack() as restore:
        if not torch.tensor(_DENORMAL, dtype=torch.float32, device="cpu").item():  # the flag cannot be read
            torch.set_flush_denormal(False)
            restore.callback(torch.set_flush_denormal, True)
        yield
