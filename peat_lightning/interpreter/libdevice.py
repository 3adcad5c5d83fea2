"""CUDA's libdevice, which Triton's interpreter lacks. Each function is computed in FP64, and rounded once."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import triton.language as tl
from scipy import special

from peat_lightning.interpreter.arithmetic import as_tensor, rounded, saturated, widened


def _away_from_zero(x: Any) -> Any:
    return np.trunc(x + np.copysign(0.5, x))


_IN_NUMPY = "abs floor ceil trunc rint sqrt cbrt exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh hypot"
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in [*_IN_NUMPY.split(), "fmod", "copysign", "isnan", "isinf", "signbit"]},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
    **{name: getattr(special, name) for name in ("erf", "erfc", "erfcx", "erfinv", "erfcinv", "exp10", "j0", "j1")},
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "divide": np.divide,
    "pow": np.power,
    "lgamma": special.gammaln,
    "tgamma": special.gamma,
    "normcdf": special.ndtr,
    "normcdfinv": special.ndtri,
    **dict.fromkeys(("nearbyint", "llrint", "float2int", "float2ll"), np.rint),
    **dict.fromkeys(("round", "llround"), _away_from_zero),
    **dict.fromkeys(("finitef", "isfinited"), np.isfinite),
    **dict.fromkeys(("ldexp", "scalbn"), lambda x, exponent: x * np.exp2(exponent)),
    "rcp": np.reciprocal,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "fma": lambda x, y, z: x * y + z,
    "fdim": lambda x, y: np.maximum(x - y, 0),
    "saturatef": lambda x: np.fmin(np.fmax(x, 0), 1),
    "sinpi": lambda x: np.sin(np.pi * x),
    "cospi": lambda x: np.cos(np.pi * x),
    "cyl_bessel_i0": special.i0,
    "cyl_bessel_i1": special.i1,
}
_RESULTS = {"llrint": tl.int64, "llround": tl.int64, "float2ll": tl.int64, "float2int": tl.int32}
_BIT_CASTS = {"float_as_int": tl.int32, "float_as_uint": tl.uint32, "int_as_float": tl.float32}
_BIT_CASTS |= {"uint_as_float": tl.float32, "double_as_longlong": tl.int64, "longlong_as_double": tl.float64}


def library_function(name: str, semantic: Any) -> Callable[..., Any]:
    if name in _BIT_CASTS:
        return lambda value: semantic.bitcast(semantic.to_tensor(value), _BIT_CASTS[name])
    if (exact := re.sub(r"^fast_(\w+)f$", r"\1", name).removesuffix("_rn")) not in _FUNCTIONS:
        raise NotImplementedError(f"libdevice.{name} has no stand-in")
    return partial(_computed, exact, semantic)


def _computed(name: str, semantic: Any, *arguments: Any) -> Any:
    tensors = [semantic.to_tensor(argument) for argument in arguments]
    values = _FUNCTIONS[name](*(widened(tensor.handle).data.astype(np.float64) for tensor in tensors))
    kind = tl.int1 if values.dtype == bool else _RESULTS.get(name, tensors[0].dtype)
    values = saturated(values.astype(widened(tensors[0].handle).data.dtype), kind) if name in _RESULTS else values
    return as_tensor(rounded(values, kind), values.shape if any(tensor.shape for tensor in tensors) else ())
