"""What a check looked at, and what it could not. Each kind of check has a class of its own."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

import msgspec

from peat_lightning.verdict.findings import OUT_OF_TIME


@dataclass(frozen=True)
class Coverage:
    """What a check looked at, and what it could not. `print` sums it up in one line.

    Each kind of check adds fields of its own. On another kind they read as empty.
    """

    #: The calls or steps that were chosen, and how many were judged.
    calls: int = 0
    judged: int = 0
    #: The elements of their results that were judged.
    elements: int = 0
    #: The recorded layers, or a model's changed modules. 0 for example arguments.
    layers: int = 0
    dtypes: tuple[str, ...] = ()
    device: str = ""
    #: The variations that were judged, in words.
    variations: tuple[str, ...] = ()
    allowed: tuple[str, ...] = ()
    #: The largest share of its budget that an element of a given call used.
    budget_used: float = 0.0
    #: In words: what was looked at, and what else a pass must say that it left out.
    scope: tuple[str, ...] = ()
    left_out: tuple[str, ...] = ()

    def __getattr__(self, name: str) -> Any:
        if name not in _EMPTY:
            raise AttributeError(name)
        return _EMPTY[name].copy() if isinstance(_EMPTY[name], dict) else _EMPTY[name]

    def __str__(self) -> str:
        return "; ".join([*self.scope, *self._details(), *[f"allowed: {', '.join(self.allowed)}"] * bool(self.allowed)])

    def _details(self) -> Iterator[str]:
        return iter(())

    def to_dict(self) -> dict[str, Any]:
        """Every kind has the same keys."""
        return {name: getattr(self, name) for name in _EMPTY}


@dataclass(frozen=True)
class StageCoverage(Coverage):
    """Of a check that goes by stages: a training set-up, a resume, a port or a model's promises."""

    #: Those that were judged.
    stages: tuple[str, ...] = ()

    def _details(self) -> Iterator[str]:
        yield from [f"also with {' and with '.join(self.variations)}"] * bool(self.variations)


@dataclass(frozen=True)
class ElementCoverage(Coverage):
    """Of a check that holds each element to a budget."""

    #: The calls that the kernel stopped, and those that were beyond judging.
    refused: int = 0
    unjudged: int = 0
    #: The phases that were judged. `untested` has the others.
    phases: tuple[str, ...] = ()
    untested: tuple[str, ...] = ()
    #: Whether the budget was replayed from the op's reference, and not derived.
    estimated: bool = False
    #: Whether a large call passed on a lower bound of its budget, so that it uses at most `budget_used`.
    is_upper_bound: bool = False
    #: Whether the calls pass under `strict=True`. None in FP32, and where that was not found out.
    strict: bool | None = None

    def __str__(self) -> str:
        return (
            super().__str__()
            + "; the budget was estimated by rerunning the reference with rounding noise" * self.estimated
        )

    def _details(self) -> Iterator[str]:
        untested = f" ({', '.join(self.untested)} untested)" * bool(self.untested)
        yield f"phases {', '.join(self.phases) or 'none'}{untested}"
        yield from [f"{' and '.join(self.dtypes)} on {self.device}"] * bool(self.dtypes)


@dataclass(frozen=True)
class ModelCoverage(ElementCoverage):
    """Of a model and a changed copy."""

    #: Each changed module's class, in the order in which they finish.
    modules: dict[str, str] = field(default_factory=dict, hash=False)


@dataclass(frozen=True)
class KernelCoverage(ElementCoverage):
    """Of a kernel or a recording. Start with `variations`, `refused_variations` and `untried_variations`."""

    #: Those on which the kernel raised on purpose.
    refused_variations: tuple[str, ...] = ()
    #: Each variation that could not be built or judged, with the reason.
    untried_variations: dict[str, str] = field(default_factory=dict, hash=False)
    #: How many of those the time did not suffice for.
    out_of_time: int = 0
    #: Optional arguments that stayed None in every variation.
    never_given: tuple[str, ...] = ()
    #: The lines of the kernel and of the reference that no case reached.
    never_run: tuple[str, ...] = ()
    #: Whether Triton's kernels ran in its interpreter, and the GPUs that the given calls compile for.
    interpreted: bool = False
    compiled_for: tuple[str, ...] = ()

    def _details(self) -> Iterator[str]:
        yield from super()._details()
        untried = f", {len(self.untried_variations)} not tried" * bool(self.untried_variations)
        yield f"{len(self.variations)} variations judged, {len(self.refused_variations)} refused{untried}"
        yield from [f"compiled for {', '.join(self.compiled_for)}"] * bool(self.compiled_for)


_EMPTY = {field.name: getattr(KernelCoverage(), field.name) for field in fields(KernelCoverage)}
_EMPTY |= {"modules": None, "stages": None}


def coverage_from(document: Mapping[str, Any]) -> Coverage:
    """From what `to_dict` gave. The first format did not count the variations that were out of time."""
    is_staged, is_a_model = (document.get(name) is not None for name in ("stages", "modules"))
    late = [*document.get("untried_variations", {}).values()].count(OUT_OF_TIME)
    kind = StageCoverage if is_staged else ModelCoverage if is_a_model else KernelCoverage
    return msgspec.convert({"out_of_time": late, **document}, kind, strict=False)
