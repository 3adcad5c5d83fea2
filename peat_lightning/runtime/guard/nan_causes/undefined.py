"""The result is not finite in FP64 either, as the logarithm of 0 is. This is asked last, and always answers."""

import math

import torch

from peat_lightning.runtime.guard.failed_op import Explanation, FailedOp, FaultyCall, floats_in
from peat_lightning.runtime.guard.naming import kind_of
from peat_lightning.support import torch_names as names

ORDER = math.inf


def explain(failed: FailedOp) -> Explanation:
    detail = f"these operands give {kind_of(failed.result)} in FP64 too"
    return Explanation("math", "a result is undefined", detail + _usual_reason(failed.name.lower(), failed.call))


def _usual_reason(op: str, faulty_call: FaultyCall) -> str:
    """Only where the operands show it."""
    floats = floats_in(faulty_call.args) or [torch.ones(())]
    first, has_zero = floats[0], any((tensor == 0).any() for tensor in floats)
    is_number_zero = any(type(arg) in (int, float) and arg == 0 for arg in faulty_call.args[1:2])
    if first.dtype == torch.float16 and has_zero and op.startswith(("div", "recip", "sqrt", "rsqrt", "log")):
        return ", from a 0 in FP16, where an eps below 6e-8 is 0 too; use a larger one, or keep this op in FP32"
    if "softmax" in op and (first == -math.inf).all(-1).any():
        return ", since a row is fully masked; let each row keep one position, or mask with finfo.min"
    if "nll" in op and _are_all_ignored(faulty_call):
        return ", since every label is ignored; drop such samples, or divide a summed loss by at least 1"
    if op == "div" and not first.dim() and first == 0:
        return ", from 0 / 0, as when every label is ignored; drop such samples, or divide by at least 1"
    if "sqrt" in op or "pow" in op:
        return "; a root has no slope at 0 and no value below it, so add a small eps inside" * has_zero
    if op.startswith("log") and has_zero:  # an eps would hide an underflow, and leave no gradient
        return "; if a softmax or a sigmoid before it gave 0, use log_softmax or logsigmoid, or else add a small eps"
    if op.startswith(("div", "recip")) and (has_zero or is_number_zero):
        return ", from a division by 0; add a small eps to the divisor"
    return "; clamp its operand to just inside -1 and 1" if op in ("acos", "asin") else ""


def _are_all_ignored(faulty_call: FaultyCall) -> bool:
    given = names.arguments_of(faulty_call.function, faulty_call.args, faulty_call.kwargs)
    return "ignore_index" in given and bool((given["target"] == given["ignore_index"]).all())
