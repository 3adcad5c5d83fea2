"""Correct kernels pass, and each mechanism of a real bug is caught for what it is."""

import zlib
from functools import partial

import pytest

from peat_lightning import check_kernel
from zoo.correct import CORRECT
from zoo.faulty import FAULTY
from zoo.fused import FUSED

CASES = [
    pytest.param(specimen, dtype, id=f"{specimen.name}, {dtype}")
    for specimen in (*CORRECT, *FAULTY, *FUSED)
    for dtype in specimen.dtypes
    if "torch.compile" not in specimen.name  # the detection benchmark has it; here it would take minutes
]


def has_its_turn(specimen, dtype):
    """Variations take most of the time, so each kernel meets them all in one dtype. The benchmark has all three."""
    return dtype == specimen.dtypes[zlib.crc32(specimen.name.encode()) % len(specimen.dtypes)]


def is_as_expected(verdict, specimen):
    phases = {finding.phase for finding in verdict.findings if finding.severity == specimen.status}
    return verdict.status == specimen.status and (not specimen.phase or specimen.phase in phases)


@pytest.mark.parametrize(("specimen", "dtype"), CASES)
def test_the_verdict(every_op, fused_ops, specimen, dtype):
    recording = fused_ops if specimen in FUSED else every_op
    check = partial(check_kernel, specimen.kernel, recording, op=specimen.op, dtype=dtype)
    verdict = check(vary=has_its_turn(specimen, dtype))
    for family in ("option", "layout", "sequence", "size", "value") if specimen.status != "pass" else ():
        if not is_as_expected(verdict, specimen) and not has_its_turn(specimen, dtype):
            verdict = check(vary=family)
    assert is_as_expected(verdict, specimen), str(verdict)
    assert verdict.coverage.judged == verdict.coverage.calls
