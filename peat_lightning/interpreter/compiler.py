"""Compiles a check's launches. The front end runs before each launch, and the rest beside the check, on other cores."""

from __future__ import annotations

import os
import time
from collections.abc import Hashable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakKeyDictionary

from peat_lightning.interpreter.children import Child
from peat_lightning.interpreter.launches import Builds
from peat_lightning.interpreter.targets import (
    SKIPPED,
    TARGETS,
    CompileFailure,
    NotCompiled,
    Problem,
    Problems,
    advice_on,
    described,
    runs_nowhere,
)
from peat_lightning.support.deadline import require_time

if TYPE_CHECKING:
    from peat_lightning.interpreter.builds import Build

_POLL, _MOST_CHILDREN = 0.003, 8
#: By a kernel's function and a signature, a target that takes it. As in Triton, that is not asked again.
_front_ends: WeakKeyDictionary[Any, dict[str, str]] = WeakKeyDictionary()


class Compilation(NamedTuple):
    """Of one launch, under all of its configurations."""

    kernel: str
    #: Whatever was given to `submit`.
    case: Any
    problems: Problems
    #: How many configurations the time did not suffice for.
    missing: int


def require_compilable(build: Build, wanted: Sequence[str]) -> None:
    """Raises unless the front end takes it for one of the `wanted` targets."""
    known = _front_ends.setdefault(build.kernel.fn, {})
    if known.get(build.signature) in wanted:
        return
    problems = _front_end(build, wanted[:1]) and _front_end(build, [*TARGETS])
    if runs_nowhere(problems, wanted):
        raise NotCompiled(described(build.name, problems), problems[wanted[-1]].cause, advice_on(problems))
    known[build.signature] = next(target for target in wanted if not runs_nowhere(problems, [target]))


def _front_end(build: Build, targets: Sequence[str]) -> Problems:
    answers: dict[str, Problem | None] = {}
    while missing := [target for target in targets if target not in answers]:
        child = Child(partial(build.compiled, whole=False), missing)
        try:
            while (new := child.answers()) is None:
                require_time()
                time.sleep(_POLL)
        except BaseException:
            child.stop()
            raise
        answers |= new
    return {target: problem for target, problem in answers.items() if problem}


class _Launch(NamedTuple):
    case: Any
    builds: Sequence[Build]
    has_others: bool
    is_required: bool


class Compiler:
    def __init__(self, wanted: Sequence[str]) -> None:
        self._wanted = wanted
        self._launches: dict[Hashable, _Launch] = {}
        #: By a build's key: each target's answer so far, and the child that works on the others.
        self._answers: dict[Hashable, dict[str, Problem | None]] = {}
        self._children: dict[Hashable, Child] = {}
        self._outlines: set[Hashable] = set()
        self._cores = min(os.cpu_count() or 1, _MOST_CHILDREN)

    def submit(self, case: Any, launches: Sequence[Builds], *, is_required: bool) -> None:
        """Of a required launch, `finish` awaits one configuration that fits, whatever the time."""
        for launch in launches:
            outline = tuple(build.outline for build in launch.each)
            if is_required or outline not in self._outlines:  # or nearly each size would be compiled anew
                key = tuple(build.key for build in launch.each)
                self._launches.setdefault(key, _Launch(case, *launch, is_required))
                self._outlines.add(outline)
        self._advance(self._waiting(), self._cores - 1)

    def finish(self, deadline: float) -> list[Compilation]:
        try:
            while waiting := self._waiting() if time.monotonic() < deadline else self._needed():
                self._advance(waiting, self._cores)
                time.sleep(_POLL)
            return [self._compilation(launch) for launch in self._launches.values()]
        finally:
            self.stop()

    def stop(self) -> None:
        while self._children:
            self._children.popitem()[1].stop()
        self._launches.clear()
        self._outlines.clear()

    def _is_done(self, build: Build) -> bool:
        return len(self._answers.get(build.key, ())) == len(TARGETS)

    def _needed(self) -> list[Build]:
        """The next build of each required launch that has no answer yet."""
        needed = []
        for launch in (launch for launch in self._launches.values() if launch.is_required):
            done, left = ([b for b in launch.builds if self._is_done(b) is wanted] for wanted in (True, False))
            problems = self._problems(done)
            may_fit = any(problems[name].cause in SKIPPED for name in self._wanted if name in problems)
            needed += left[:1] if not done or (may_fit and problems.keys() >= {*self._wanted}) else []
        return needed

    def _waiting(self) -> list[Build]:
        launches = sorted(self._launches.values(), key=lambda launch: not launch.is_required)
        return [*self._needed(), *(b for launch in launches for b in launch.builds if not self._is_done(b))]

    def _advance(self, waiting: Sequence[Build], most: int) -> None:
        for key, child in list(self._children.items()):
            if (answers := child.answers()) is not None:
                self._answers.setdefault(key, {}).update(answers)
                del self._children[key]
        busy = sum(build.key in self._children for build in {build.key: build for build in waiting}.values())
        for build in waiting:
            if busy < most and build.key not in self._children and not self._is_done(build):
                missing = [target for target in TARGETS if target not in self._answers.get(build.key, ())]
                self._children[build.key], busy = Child(partial(build.compiled, whole=True), missing), busy + 1

    def _problems(self, builds: Sequence[Build]) -> dict[str, Problem]:
        """An autotuner needs one configuration that fits, and raises on any that is wrong."""
        found = {}
        for target in TARGETS:
            answers = [self._answers[build.key][target] for build in builds]
            problems = [problem for problem in answers if problem]
            if wrong := [
                problem for problem in problems if problem.cause in (CompileFailure.ERROR, CompileFailure.SIZE)
            ]:
                found[target] = wrong[0]
            elif problems and all(answers):
                found[target] = min(problems, key=lambda problem: problem.cause is not CompileFailure.UNKNOWN)
        return found

    def _compilation(self, launch: _Launch) -> Compilation:
        done = [build for build in launch.builds if self._is_done(build)]
        problems, missing = self._problems(done), len(launch.builds) - len(done)
        if missing or launch.has_others:  # one of those may fit
            late = Problem(CompileFailure.UNKNOWN, "no configuration was found in time that fits it")
            problems = {name: late if problem.cause in SKIPPED else problem for name, problem in problems.items()}
        return Compilation(launch.builds[0].name, launch.case, problems, missing)
