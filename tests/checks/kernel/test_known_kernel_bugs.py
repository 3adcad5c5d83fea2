"""Correct kernels pass, and each mechanism of a real bug is caught for what it is."""

import zlib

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


@pytest.mark.slow
@pytest.mark.parametrize(("specimen", "dtype"), CASES)
def test_the_verdict(every_op, fused_ops, specimen, dtype):
    recording = fused_ops if specimen in FUSED else every_op
    vary = has_its_turn(specimen, dtype) or specimen.shown_by
    verdict = check_kernel(specimen.kernel, recording, op=specimen.op, dtype=dtype, vary=vary)
    assert specimen.fits(verdict.status), str(verdict)
    assert specimen.phase in {None, *(finding.phase for finding in verdict.findings if finding.severity != "note")}
    assert verdict.coverage.judged == verdict.coverage.calls
