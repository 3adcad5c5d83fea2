"""The result is finite in FP64, so it was too large for its dtype."""

import torch

from peat_lightning.runtime.guard.failed_op import Explanation, FailedOp

ORDER = 2


def explain(failed: FailedOp) -> Explanation | None:
    if failed.in_fp64 is None or not failed.in_fp64.isfinite().all():
        return None
    dtype = failed.result.dtype
    largest, limit = float(failed.in_fp64.abs().max()), torch.finfo(dtype).max
    detail = f"{_number(largest)} is over {_number(limit)}" if largest > limit else "a value inside it is too large"
    if dtype == torch.float16:
        detail += "; use bf16, or keep this op in FP32"
    elif failed.name == "exp":
        detail += "; keep its input smaller, as log_softmax does"
    return Explanation("overflow", f"{str(dtype).removeprefix('torch.')} overflowed", detail)


def _number(value: float) -> str:
    return f"{value:,.0f}" if value < 1e9 else f"{value:.3g}"
