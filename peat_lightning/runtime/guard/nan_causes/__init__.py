"""One file for each reason why an op makes a NaN or an infinity from finite operands.

Each has `explain(failed: FailedOp) -> Explanation | None`. They are asked by their `ORDER`, which is 0 unless it is
given, and the first answer holds.
"""
