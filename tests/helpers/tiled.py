"""Small calls in tiny tiles, which stand for large ones."""

from contextlib import contextmanager

import pytest
import torch

from peat_lightning.budgets import tiles
from peat_lightning.budgets.choice import expect
from peat_lightning.budgets.replayed import draws
from peat_lightning.budgets.taped import program, tape
from peat_lightning.checks.options import Options, parse_allowance
from peat_lightning.checks.subjects import ReferenceOp, from_example
from peat_lightning.ops.registry import OPS

CPU, ATTENTION = torch.device("cpu"), "scaled_dot_product_attention"


@contextmanager
def tiles_of(size):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiles, "HOST_TILE", size)
        for name in ("_LAZY", "_LARGE"):
            patch.setattr(draws, name, size)
        for module in (tape, program):
            patch.setattr(module, "LARGE_STORAGE", size // 4)
        yield


def drawn(*shapes, dtype=torch.float32):
    generator = torch.Generator().manual_seed(1)
    return [torch.randn(shape, generator=generator).to(dtype).requires_grad_() for shape in shapes]


def expected_of(truth, args, kwargs=None, allow=()):
    options, op = Options(CPU), OPS[truth] if isinstance(truth, str) else ReferenceOp(truth)
    return expect(from_example(op, args, kwargs or {}, options).load(), parse_allowance(allow))
