"""A kernel that we cannot run in FP64 has failed: another library's, or one of torch's for half precision."""

from peat_lightning.runtime.guard.failed_op import Explanation, FailedOp
from peat_lightning.runtime.guard.naming import kind_of

ORDER = 1


def explain(failed: FailedOp) -> Explanation | None:
    if failed.call.function.namespace != "aten" or (failed.in_fp64 is None and failed.result.itemsize == 2):
        return Explanation("kernel", "a kernel failed", f"it gives {kind_of(failed.result)} from finite operands")
    return None
