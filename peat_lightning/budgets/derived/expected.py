"""What a built-in op should give. Of a large call it keeps no answer and no budget."""

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from peat_lightning.budgets.allowance import Allowance
from peat_lightning.budgets.budget import FP32_UNIT, Budget, Tile, allowed_drift, swamped
from peat_lightning.budgets.derived.rounding import FP32_STEP, Rounding
from peat_lightning.budgets.derived.tiled import TiledCall
from peat_lightning.budgets.expected import Expected
from peat_lightning.budgets.tiles import tile_size
from peat_lightning.ops.builtin.attention import Attention
from peat_lightning.ops.builtin.norm import Norm
from peat_lightning.ops.call import Call, Results
from peat_lightning.ops.op import OUTPUT
from peat_lightning.support.allocation import empty
from peat_lightning.support.precisions import PRECISIONS

#: Results of up to this many tiles in all are kept, for the variations that are judged by the same answers.
_KEPT_TILES = 4
#: Attention's results are small for the work that they take.
_KEPT_TILES_OF_ATTENTION = 12


class _Outline:
    """What is remembered of an answer once its tiles are gone."""

    def __init__(self, shape: torch.Size, device: torch.device) -> None:
        self.live = torch.empty(shape, dtype=torch.bool, device=device)
        self.lost: Tensor | None = None
        self.root, self.largest = 0.0, 0.0

    def add(self, tile: Tile, unit: float) -> None:
        answer, sizes = tile.answer, tile.answer.abs()
        self.live[tile.where] = answer != 0
        if not math.isfinite(root := float(torch.linalg.vector_norm(answer))):
            self.live[tile.where] &= answer.isfinite()
            root = float(torch.linalg.vector_norm(answer.nan_to_num(0.0, 0.0, 0.0)))
        largest = float(sizes.add_(tile.budget.limit).amax()) if sizes.numel() else 0.0
        self.root, self.largest = math.hypot(self.root, root), max(self.largest, largest if largest >= 0 else math.inf)
        if (lost := swamped(answer, tile.budget, unit)) is not None:
            self.lost = torch.zeros_like(self.live) if self.lost is None else self.lost
            self.lost[tile.where] = lost


class DerivedExpected(Expected):
    def __init__(self, call: Call, allowance: Allowance) -> None:
        super().__init__(call, allowance)
        self._tiled, self.has_products = TiledCall(call), not isinstance(call.op, Norm)
        self.updated = list(call.op.written(call)) if call.arguments.get("training") else []
        models = {operand.gradient: call[operand.argument] for operand in call.differentiable if call.grad_outputs}
        models |= {name: call[name] for name in self.updated}
        self.forms = {OUTPUT: torch.empty(self._tiled.output_shape, dtype=call.input.dtype, device="meta")}
        self.forms |= {name: torch.empty(t.shape, dtype=t.dtype, device="meta") for name, t in models.items()}
        self._outlines: dict[str, _Outline] = {}
        self.is_streamed = True
        tiles = sum(form.numel() for form in self.forms.values()) / tile_size(call.device)
        self._is_rough = self.has_products and tiles > 1
        self._is_kept = tiles <= (_KEPT_TILES_OF_ATTENTION if isinstance(call.op, Attention) else _KEPT_TILES)
        if self._is_kept and not self._is_rough:
            self._whole  # noqa: B018

    def is_provisional(self, name: str) -> bool:
        return self._is_rough

    def firm_up(self, names: Collection[str]) -> None:
        if self._is_rough:
            self._is_rough, self.is_streamed, self._outlines = False, True, {}
            for name in ("_whole", "answers", "budgets", "_out_of_range"):
                vars(self).pop(name, None)

    @cached_property
    def answers(self) -> Results:  # type: ignore[override]
        return self._whole[0]

    @cached_property
    def budgets(self) -> dict[str, Budget]:  # type: ignore[override]
        return self._whole[1]

    def tiles(self, names: Collection[str], *, surer: bool = False) -> Iterator[Tile]:
        if not self.is_streamed:
            yield from super().tiles(names)
        elif names:
            yield from (tile for tile in self._pass(self.forms if self._is_kept else names) if tile.name in names)

    def is_zero(self, name: str) -> bool:
        outline = self._outline(name)
        return outline.largest < math.inf and not outline.live.any()

    def size(self, name: str) -> float:
        return self._outline(name).root / math.sqrt(max(self.forms[name].numel(), 1))

    def live(self, name: str) -> Tensor:
        return self._outline(name).live

    def lost(self, name: str) -> Tensor | None:
        return self._outline(name).lost

    @cached_property
    def _out_of_range(self) -> list[str]:  # type: ignore[override]
        return [name for name, form in self.forms.items() if self._outline(name).largest > torch.finfo(form.dtype).max]

    def _outline(self, name: str) -> _Outline:
        if name not in self._outlines:
            for _ in self.tiles(self.forms.keys() - self._outlines.keys()):
                pass
        return self._outlines[name]

    @cached_property
    def _whole(self) -> tuple[Results, dict[str, Budget]]:
        self._is_kept = True
        for _ in self._pass(self.forms):
            pass
        return self._whole

    def _pass(self, names: Collection[str]) -> Iterator[Tile]:
        """Only a pass that reaches its end leaves anything behind."""
        outlines: dict[str, _Outline] = {}
        answers: Results = {}
        budgets: dict[str, Budget] = {}
        unwanted = {operand.argument for operand in self.call.operands if operand.gradient not in names}
        call = self.call.but(constants=self.call.constants | unwanted)
        for tile in self._computed(call if call.differentiable else call.but(grad_outputs={})):
            if tile.name not in self._outlines:
                if tile.name not in outlines:
                    outlines[tile.name] = _Outline(self.forms[tile.name].shape, tile.answer.device)
                outlines[tile.name].add(tile, self.unit)
            if self._is_kept:
                _put(tile, self.forms[tile.name].shape, answers, budgets)
            yield tile
        self._outlines |= outlines
        if self._is_kept:
            self._whole, self.is_streamed = ({name: answers[name] for name in self.forms}, budgets), False

    def _computed(self, call: Call) -> Iterator[Tile]:
        changes = [] if self._is_rough else self._accepted_changes()
        moved = [_changed(call, change) for change, _ in changes]
        for tile, answers in self._tiled.tiles(call, replace(self._rounding(), is_rough=self._is_rough), moved):
            limit, summation, *_ = tile.budget
            for answer, (_, floor) in zip(answers if tile.name not in self.updated else (), changes, strict=False):
                moved_by = (answer - tile.answer).abs_().nan_to_num_(0.0, 0.0).add_(floor)
                limit, summation = limit + moved_by, summation + moved_by if floor else summation  # flushing leans
            if self.allowance.strict and tile.name not in self.updated:
                limit = limit + _half_step(tile.answer.abs() + limit, self.forms[tile.name].dtype)
            drift = allowed_drift(self.allowed_unit, self.unit)
            yield tile._replace(budget=tile.budget._replace(limit=limit, summation=summation, drift=drift))

    def _rounding(self) -> Rounding:
        call, allowance = self.call, self.allowance
        formats = [torch.finfo(dtype) for dtype in call.dtypes if dtype.itemsize > 1]  # FP8 is exact as given
        step = max(info.smallest_normal * info.eps for info in formats or [torch.finfo(self.dtype)])
        transformed = "winograd" in allowance.allow
        if self.allowed_unit:
            step = max(step, PRECISIONS[allowance.precision or ""].step)
            return Rounding(self.allowed_unit, step, self.allowed_unit, transformed, scaled_step=self.scaled_step)
        # Given wider parameters, a product's kernel narrows them first, as autocast does.
        is_mixed = len(formats) > 1 and not isinstance(call.op, Norm)
        plain = Rounding(self.unit, step, self.unit if is_mixed else 0.0, transformed)
        if not allowance.strict:
            return plain
        in_fp32 = replace(plain, unit=FP32_UNIT, step=FP32_STEP, operand_unit=0.0)
        return replace(in_fp32, narrow_operands=self.unit > FP32_UNIT, of_state=plain)

    def _accepted_changes(self) -> list[tuple[Callable[[Tensor], Tensor], float]]:
        """What `allow` lets the kernel do to its operands, each with what it may take from any result."""
        changes: list[tuple[Callable[[Tensor], Tensor], float]] = []
        if self.allowance.precision:
            changes.append((PRECISIONS[self.allowance.precision].round, 0.0))
        if "flush_denormals" in self.allowance.allow:
            floor = max(torch.finfo(dtype).smallest_normal for dtype in self.call.dtypes)
            changes.append((lambda tensor: tensor * (tensor.abs() >= torch.finfo(tensor.dtype).smallest_normal), floor))
        return changes


def _put(tile: Tile, shape: torch.Size, answers: Results, budgets: dict[str, Budget]) -> None:
    name, where, answer, budget = tile
    if answer.shape == shape:
        answers[name], budgets[name] = answer, budget
        return
    if name not in answers:
        answers[name], *parts = (empty(shape, answer.dtype, answer.device) for _ in range(4))
        budgets[name] = budget._replace(limit=parts[0], summation=parts[1], scale=parts[2])
    for whole, part in zip((answers[name], *budgets[name][:3]), (answer, *budget[:3]), strict=True):
        whole[where] = part


def _changed(call: Call, change: Callable[[Tensor], Tensor]) -> Call:
    moved = call.replace({o.argument: call.op.rounded(o.argument, call[o.argument], change) for o in call.operands})
    return moved.but(grad_outputs={name: change(tensor) for name, tensor in call.grad_outputs.items()})


def _half_step(sizes: Tensor, dtype: torch.dtype) -> Tensor:
    """What rounding to nearest may take from a value of each size."""
    info = torch.finfo(dtype)
    return sizes.clamp(min=info.smallest_normal).log2_().floor_().exp2_().mul_(info.eps / 2)
