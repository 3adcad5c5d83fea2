"""The budget of any PyTorch function: its FP64 answer, and how far replays with rounding noise stray from it."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from peat_lightning.budgets.budget import Budget
from peat_lightning.budgets.replayed.formats import Formats
from peat_lightning.budgets.replayed.noise import Noise
from peat_lightning.budgets.replayed.roundings import Rounded
from peat_lightning.budgets.replayed.survey import Survey
from peat_lightning.budgets.replayed.tally import Tally
from peat_lightning.budgets.room import require_room
from peat_lightning.budgets.taped.calls import Kind, kind_of
from peat_lightning.budgets.taped.program import Program
from peat_lightning.budgets.taped.replay import Exact, undisturbed
from peat_lightning.budgets.taped.tape import UNWRITTEN, Tape, Unreplayable
from peat_lightning.budgets.thresholds import FIRST_DRAWS, MOST_DRAWS
from peat_lightning.budgets.tiles import tile_size
from peat_lightning.support.messages import listing
from peat_lightning.support.tensors import as_real

#: With a tensor of so many elements a call is large. Its draws are in FP32, start with few, and double while in doubt.
_LARGE, _FEWEST_DRAWS = 2**19, 4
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
        self._is_large = max(self.program.sizes(), default=0) >= _LARGE
        self._dtype = torch.float32 if self._is_large and not is_wide else torch.float64
        results = sum(place.size for place in self.program.results.values())
        require_room(_LIVE_BYTES * self.program.peak_size() + _RESULT_BYTES * results, self._device)
        calls = [call for call, _ in self.program.steps]
        self._survey = Survey(self._formats, calls, is_large=self._dtype == torch.float32)
        self.answers = _answers(self.program, self._survey, self.nominal)
        self._tallies: dict[str, Tally] = {}
        self._budgets: dict[str, Budget] = {}
        self._linear: dict[str, Tensor] = {}
        self._widest: dict[str, Tensor] = {}
        self._drawn = 0

    @property
    def has_products(self) -> bool:
        return any(kind_of(call.op) is Kind.PRODUCT for call, _ in self.program.steps)

    def budgets(self) -> dict[str, Budget]:
        """Those of the first draws. Until all of these are made, each limit is a lower bound of what it will be."""
        if not self._drawn:
            self._tallies = self._new_tallies(self._dtype)
            self._draw_to(_FEWEST_DRAWS if self._is_large else FIRST_DRAWS)
        self._budgets = self._budgets or self._first_budgets()
        return self._budgets

    @property
    def is_provisional(self) -> bool:
        return self._is_large and self._drawn < FIRST_DRAWS

    def firm_up(self) -> None:
        """Makes more of the first draws."""
        self.budgets()
        self._budgets = {}
        self._draw_to(2 * self._drawn)

    def further_draws(self) -> Iterator[None]:
        """Once the first budgets are made, goes past their draws, and yields whenever `latest_limit` has changed."""
        if self._drawn > FIRST_DRAWS:
            yield
        while self._drawn < MOST_DRAWS:
            self._draw_to(2 * self._drawn if self._is_large else MOST_DRAWS)
            for name, tally in self._tallies.items():
                self._widest[name] = tally.limit().clamp_(min=self._widest.get(name, 0.0))
            yield

    def latest_limit(self, name: str) -> Tensor:
        """It never shrinks, so what passes does not depend on how many draws an earlier result called for."""
        return self._widest[name].clone() if name in self._widest else self._tallies[name].limit()

    def _new_tallies(self, dtype: torch.dtype) -> dict[str, Tally]:
        with undisturbed(self._device, dtype):
            return {
                name: Tally(self.answers[name], place.dtype, self._formats, self._survey.terms.get(place.storage, 0.0))
                for name, place in self.program.results.items()
            }

    def _first_budgets(self) -> dict[str, Budget]:
        budgets = {name: tally.budget(self._survey.shrinkage) for name, tally in self._tallies.items()}
        for name in [name for name, budget in budgets.items() if self._tallies[name].may_be_swamped(budget.limit)]:
            swamped = self._tallies[name].swamped(budgets[name], self._linear_deviation(name))
            budgets[name] = budgets[name]._replace(swamped=swamped)
        return budgets

    def _linear_deviation(self, name: str) -> Tensor:
        if not self._linear:
            faint = self._new_tallies(torch.float64)
            self._tally(faint, range(-_FAINT_DRAWS, 0), torch.float64, strength=_FAINT)
            self._linear = {name: tally.deviation(_FAINT_DRAWS).div_(_FAINT) for name, tally in faint.items()}
        return self._linear[name]

    def _draw_to(self, total: int) -> None:
        self._tally(self._tallies, range(self._drawn, total), self._dtype)
        self._drawn = total

    def _tally(self, tallies: dict[str, Tally], draws: range, dtype: torch.dtype, strength: float = 1.0) -> None:
        sizes = self.program.sizes() or [1]
        cached = max(_CACHED_ELEMENTS, tile_size(self._device) * (self._device.type != "cpu"))
        fitting = min(cached * len(sizes) // (sum(sizes) + 1), _HELD_ELEMENTS // (self.program.peak_size() + 1))
        step = max(fitting, 1)
        with undisturbed(self._device, dtype):
            for batch in (draws[start : start + step] for start in range(0, len(draws), step)):
                noise = Noise(self._seed, batch, min(max(sizes), tile_size(self._device)), strength)
                results = self.program.run(Rounded(self._survey, noise, self.program.outermost))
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
    if any(call.name in UNWRITTEN for call, _ in program.steps):
        unseen = [n for n, t in answers.items() if (t.isnan() & ~as_real(nominal[n]).isnan().to(t.device)).any()]
        if unseen:
            raise Unreplayable(
                f"the reference makes {listing(unseen)} from an empty tensor that no PyTorch op fills, as a Triton "
                "kernel, an extension or NumPy would; write that step in plain PyTorch ops"
            )
    return answers
