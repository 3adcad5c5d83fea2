"""The budget of any PyTorch function: its FP64 answer, and how far replays with rounding noise stray from it."""

import math
from collections.abc import Callable, Collection

import torch
from torch import Tensor

from peat_lightning.budgets.budget import Budget
from peat_lightning.budgets.memory_limit import require_memory
from peat_lightning.budgets.replayed.formats import Formats
from peat_lightning.budgets.replayed.noise import NoisePool
from peat_lightning.budgets.replayed.roundings import Rounded
from peat_lightning.budgets.replayed.survey import Survey
from peat_lightning.budgets.replayed.tally import Tally
from peat_lightning.budgets.taped.calls import OpKind, kind_of
from peat_lightning.budgets.taped.program import Program
from peat_lightning.budgets.taped.replay import Exact, undisturbed
from peat_lightning.budgets.taped.tape import UNWRITTEN, Tape, Unreplayable
from peat_lightning.budgets.thresholds import FIRST_DRAWS, MOST_DRAWS
from peat_lightning.budgets.tiles import tile_size
from peat_lightning.support.allocation import Allocator, trim_heap
from peat_lightning.support.messages import listing
from peat_lightning.support.tensors import as_real

#: With a tensor of this many elements, a call starts with few draws, and doubles them for the results in doubt.
_LAZY, _FEWEST_DRAWS = 2**16, 4
#: With a tensor of this many, its draws are in FP32.
_LARGE = 2**19
#: In bytes: what the replays hold for each live element, and for each element of a result.
_LIVE_BYTES, _RESULT_BYTES = 12, 40
#: A batch of draws should fit the processor's cache in a typical call, and 256 MiB at its peak.
_CACHED_ELEMENTS, _HELD_ELEMENTS = 2**17, 2**25
#: So faint a noise flips no decision, and what it does is linear, unless the reference has lost a value altogether.
_FAINT, _FAINT_DRAWS = 2.0**-12, 4


class Replayed:
    """Calls `run` once. It returns named tensors: outputs, gradients, and arguments that were changed in place."""

    def __init__(self, run: Callable[[], dict[str, Tensor]], formats: Formats, seed: int = 0) -> None:
        self._formats, self._seed, dtype = formats, seed, formats.dtype
        self.nominal, self.program = _taped(run, dtype)
        places = list(self.program.places())
        self._device = next((place.device for place in places if place.device.type != "cpu"), torch.device("cpu"))
        is_wide = dtype == torch.float64 or any(place.dtype.to_real() == torch.float64 for place in places)
        self._is_lazy, self._is_large = (max(self.program.sizes(), default=0) >= size for size in (_LAZY, _LARGE))
        self._dtype = torch.float32 if self._is_large and not is_wide else torch.float64
        results = sum(place.size for place in self.program.results.values())
        self._peak = self.program.peak_size()
        self._reserve_memory()
        require_memory(_LIVE_BYTES * self._peak + _RESULT_BYTES * results, self._device)
        self._survey = Survey(self._formats, self.program.calls, is_large=self._dtype == torch.float32)
        self.answers = _answers(self.program, self._survey, self.nominal)
        self._tallies: dict[str, Tally] = {}
        self._widest: dict[str, Tensor] = {}
        self._linear: dict[str, Tensor] = {}

    @property
    def has_products(self) -> bool:
        return any(kind_of(call.op) is OpKind.PRODUCT for call in self.program.calls)

    def budgets(self) -> dict[str, Budget]:
        """Those of the fewest draws. Until a result has had all its first draws, its limits are lower bounds."""
        self._tallies = self._new_tallies(self.answers, self._dtype)
        self._tally(self._tallies, range(_FEWEST_DRAWS if self._is_lazy else FIRST_DRAWS), self._dtype)
        return self._first_budgets(self._tallies)

    def is_provisional(self, name: str) -> bool:
        return self._tallies[name].count < FIRST_DRAWS

    def firm_up(self, names: Collection[str]) -> dict[str, Budget]:
        """Makes more of the first draws, and returns the budgets that have changed."""
        return self._first_budgets(self._doubled([name for name in names if self.is_provisional(name)]))

    def draw_further(self, names: Collection[str]) -> bool:
        """Goes past the first draws, if these results have not had the most. Their `latest_limit` may grow."""
        names = [name for name in names if self._tallies[name].count < MOST_DRAWS]
        for name in self._doubled(names, least=0 if self._is_large else MOST_DRAWS):
            self._widest[name] = self._tallies[name].limit().clamp_(min=self._widest.get(name, 0.0))
        return bool(names)

    def latest_limit(self, name: str) -> Tensor:
        """It never shrinks, so what passes does not depend on how many draws an earlier result called for."""
        return self._widest[name].clone() if name in self._widest else self._tallies[name].limit()

    def _reserve_memory(self) -> None:
        if self._peak > _HELD_ELEMENTS and self._device.type == "cpu":
            trim_heap()

    def _doubled(self, names: Collection[str], least: int = 0) -> dict[str, Tally]:
        """Doubles the draws of those that have had the fewest, and returns them."""
        fewest = min((self._tallies[name].count for name in names), default=0)
        tallies = {name: self._tallies[name] for name in names if self._tallies[name].count == fewest}
        self._tally(tallies, range(fewest, max(2 * fewest, least)), self._dtype)
        return tallies

    def _new_tallies(self, names: Collection[str], dtype: torch.dtype) -> dict[str, Tally]:
        places, terms = {name: self.program.results[name] for name in names}, self._survey.terms
        with undisturbed(self._device, dtype):
            return {
                name: Tally(self.answers[name], place.dtype, self._formats, terms.get(place.storage, 0.0))
                for name, place in places.items()
            }

    def _first_budgets(self, tallies: dict[str, Tally]) -> dict[str, Budget]:
        budgets = {name: tally.budget(self._survey.shrinkage) for name, tally in tallies.items()}
        suspects = [name for name, budget in budgets.items() if tallies[name].may_be_swamped(budget.limit)]
        if not self._linear.keys() >= {*suspects}:
            # These draws are dear. So they also serve the results that the missing first draws may make suspects.
            growth = {name: 1.5 * math.sqrt(FIRST_DRAWS / tally.count) for name, tally in tallies.items()}
            likely = (
                name for name, tally in tallies.items() if tally.may_be_swamped(growth[name] * budgets[name].limit)
            )
            faint = self._new_tallies([name for name in likely if name not in self._linear], torch.float64)
            self._tally(faint, range(-_FAINT_DRAWS, 0), torch.float64, strength=_FAINT)
            self._linear |= {name: tally.deviation(_FAINT_DRAWS).div_(_FAINT) for name, tally in faint.items()}
        for name in suspects:
            budgets[name] = budgets[name]._replace(swamped=tallies[name].swamped(budgets[name], self._linear[name]))
        return budgets

    def _tally(self, tallies: dict[str, Tally], draws: range, dtype: torch.dtype, strength: float = 1.0) -> None:
        if not tallies:
            return
        self._reserve_memory()
        program, sizes, allocator = self.program.only(tallies), self.program.sizes() or [1], Allocator()
        cached = max(_CACHED_ELEMENTS, tile_size(self._device) * (self._device.type != "cpu"))
        step = max(min(cached * len(sizes) // (sum(sizes) + 1), _HELD_ELEMENTS // (program.peak_size() + 1)), 1)
        with undisturbed(self._device, dtype):
            for batch in (draws[start : start + step] for start in range(0, len(draws), step)):
                noise = NoisePool(self._seed, batch, min(max(sizes), tile_size(self._device)), strength)
                results = program.run(Rounded(self._survey, noise, program.outermost), allocator)
                while results:
                    name, rows = results.popitem()
                    tallies[name].add(as_real(rows), len(batch))
                    del rows  # before the next draw


def exact_results(run: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
    """The FP64 answer alone."""
    nominal, program = _taped(run, None)
    return _answers(program, Exact(), nominal)


def _taped(run: Callable[[], dict[str, Tensor]], dtype: torch.dtype | None) -> tuple[dict[str, Tensor], Program]:
    tape = Tape(dtype)
    nominal, places = tape.record(run)
    return nominal, Program(tape, places)


def _answers(program: Program, arithmetic: Exact, nominal: dict[str, Tensor]) -> dict[str, Tensor]:
    with undisturbed(torch.device("cpu")):  # no flag of a device's touches FP64
        answers = {name: as_real(rows)[0].double().contiguous() for name, rows in program.run(arithmetic).items()}
    if any(call.name in UNWRITTEN for call in program.calls):
        unseen = [n for n, t in answers.items() if (t.isnan() & ~as_real(nominal[n]).isnan().to(t.device)).any()]
        if unseen:
            raise Unreplayable(
                f"the reference makes {listing(unseen)} from an empty tensor that no PyTorch op fills, as a Triton "
                "kernel, an extension or NumPy would; write that step in plain PyTorch ops"
            )
    return answers
