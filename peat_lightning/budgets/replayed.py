"""The budget of any PyTorch function: its FP64 answer, and how far replays with rounding noise stray from it."""

from collections.abc import Callable

import torch
from torch import Tensor

from peat_lightning.budgets.budget import Budget
from peat_lightning.budgets.taped.allowance import Allowance
from peat_lightning.budgets.taped.calls import Kind, kind_of
from peat_lightning.budgets.taped.noise import Noise
from peat_lightning.budgets.taped.replay import Exact, Program, undisturbed
from peat_lightning.budgets.taped.roundings import Rounded
from peat_lightning.budgets.taped.survey import Survey
from peat_lightning.budgets.taped.tally import Tally
from peat_lightning.budgets.taped.tape import UNWRITTEN, Tape, Unreplayable
from peat_lightning.messages import listing

__all__ = ["Replayed", "Unreplayable", "exact_results"]

FIRST_DRAWS, MOST_DRAWS = 16, 128
#: A batch of draws should fit the processor's cache in a typical call, and 256 MiB at its peak.
_CACHED_ELEMENTS, _HELD_ELEMENTS = 2**17, 2**25
#: So faint a noise flips no decision, and what it does is linear, unless the reference has lost a value altogether.
_FAINT, _FAINT_DRAWS = 2.0**-12, 4


class Replayed:
    """Calls `run` once. It returns named tensors: outputs, gradients, and arguments that were changed in place."""

    def __init__(
        self,
        run: Callable[[], dict[str, Tensor]],
        *,
        dtype: torch.dtype,
        strict: bool = False,
        allowed_unit: float = 0.0,
        flush_denormals: bool = False,
        backward_stable: bool = False,
    ) -> None:
        self._allowance = Allowance(dtype, strict, allowed_unit, flush_denormals, backward_stable)
        self.nominal, self._program = _taped(run, dtype)
        self._survey = Survey(self._allowance, [call for call, _ in self._program.steps])
        self.answers = _answers(self._program, self._survey, self.nominal)
        self._tallies: dict[str, Tally] = {}
        self._budgets: dict[str, Budget] = {}
        self._drawn = 0

    @property
    def has_products(self) -> bool:
        return any(kind_of(call.op) is Kind.PRODUCT for call, _ in self._program.steps)

    def budgets(self) -> dict[str, Budget]:
        if not self._drawn:
            with undisturbed():
                self._tallies = self._new_tallies()
                self._draw_to(FIRST_DRAWS)
                self._budgets = self._first_budgets()
        return self._budgets

    def draw_more(self) -> bool:
        """A limit only ever grows, so what passed before still passes. False if there is no more to draw."""
        first = self.budgets()
        if self._drawn >= MOST_DRAWS:
            return False
        with undisturbed():
            self._draw_to(MOST_DRAWS)
            limits = {name: torch.maximum(first[name].limit, tally.limit()) for name, tally in self._tallies.items()}
        self._budgets = {name: first[name]._replace(limit=limit) for name, limit in limits.items()}
        return True

    def _new_tallies(self) -> dict[str, Tally]:
        return {
            name: Tally(self.answers[name], place.dtype, self._allowance, self._survey.terms.get(place.storage, 0.0))
            for name, place in self._program.results.items()
        }

    def _first_budgets(self) -> dict[str, Budget]:
        budgets = {name: tally.budget() for name, tally in self._tallies.items()}
        doubtful = [name for name, budget in budgets.items() if self._tallies[name].may_be_swamped(budget.limit)]
        if doubtful:
            faint = self._new_tallies()
            self._tally(faint, _FAINT_DRAWS, seed=-1, strength=_FAINT)
            for name in doubtful:
                swamped = self._tallies[name].swamped(budgets[name], faint[name].deviation() / _FAINT)
                budgets[name] = budgets[name]._replace(swamped=swamped)
        return budgets

    def _draw_to(self, total: int) -> None:
        self._tally(self._tallies, total - self._drawn, seed=total)
        self._drawn = total

    def _tally(self, tallies: dict[str, Tally], count: int, seed: int, strength: float = 1.0) -> None:
        sizes = self._program.sizes() or [1]
        fitting = min(
            _CACHED_ELEMENTS * len(sizes) // (sum(sizes) + 1), _HELD_ELEMENTS // (self._program.peak_size() + 1)
        )
        batch = max(size for size in range(1, count + 1) if count % size == 0 and size <= max(fitting, 1))
        noise = Noise(seed, batch, max(sizes), strength)
        for _ in range(count // batch):
            noise.next_batch()
            for name, rows in self._program.run(Rounded(self._survey, noise, self._program.outermost)).items():
                tallies[name].add(_as_real(rows), batch)


def exact_results(run: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
    """The FP64 answer alone."""
    nominal, program = _taped(run, None)
    return _answers(program, Exact(), nominal)


def _taped(run: Callable[[], dict[str, Tensor]], dtype: torch.dtype | None) -> tuple[dict[str, Tensor], Program]:
    tape = Tape(dtype)
    nominal, places = tape.record(run)
    return nominal, Program(tape, places)


def _as_real(values: Tensor) -> Tensor:
    """A complex result gains a last axis of length two."""
    return torch.view_as_real(values.resolve_conj()) if values.is_complex() else values.double()


def _answers(program: Program, arithmetic: Exact, nominal: dict[str, Tensor]) -> dict[str, Tensor]:
    answers = {name: _as_real(rows)[0].contiguous() for name, rows in program.run(arithmetic).items()}
    if any(call.name in UNWRITTEN for call, _ in program.steps):
        unseen = [name for name, answer in answers.items() if (answer.isnan() & ~_as_real(nominal[name]).isnan()).any()]
        if unseen:
            raise Unreplayable(
                f"the reference makes {listing(unseen)} from an empty tensor that no PyTorch op fills, as a Triton "
                "kernel, an extension or NumPy would; write that step in plain PyTorch ops"
            )
    return answers
