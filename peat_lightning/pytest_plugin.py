"""The pytest plugin: reproducers for failed checks, a summary of what was left out, and three options."""

import hashlib
import os
import shlex
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any, TextIO

import pytest

from peat_lightning.support import testing

FOLDER = "peat-repro"
_TEST = pytest.StashKey[testing.RunningTest]()
_TERMINAL = pytest.StashKey[TextIO]()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("peat", "peat-lightning's checks")
    group.addoption("--peat-seconds", type=float, metavar="S", help="limit each kernel's search to S seconds")
    group.addoption("--peat-case", metavar="ID", help="judge only the given call and the case with this id")
    group.addoption("--peat-update", action="store_true", help="save anew each baseline that a check names")


def pytest_configure(config: pytest.Config) -> None:
    if not (seconds := config.getoption("peat_seconds") or 0) >= 0:
        raise pytest.UsageError(f"--peat-seconds {seconds} is not valid; give 0 or more")
    if os.isatty(2) and not hasattr(config, "workerinput"):  # the workers of xdist would write over each other
        config.stash[_TERMINAL] = terminal = os.fdopen(os.dup(2), "w")
        config.add_cleanup(terminal.close)


def pytest_ignore_collect(collection_path: Path) -> bool | None:
    """A reproducer runs only when it is named."""
    return True if collection_path.name == FOLDER else None


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item: pytest.Item) -> Generator[None, object, object]:
    outer = testing.current
    seconds, case, updates = map(item.config.getoption, ("peat_seconds", "peat_case", "peat_update"))
    terminal = item.config.stash.get(_TERMINAL, None)
    testing.current = item.stash[_TEST] = testing.RunningTest(seconds, case, terminal, updates)
    try:
        return (yield)
    finally:
        testing.current = outer


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item: pytest.Item, call: pytest.CallInfo) -> Generator[None, Any, Any]:
    """What is set on a report reaches the main process of xdist too."""
    report, test = (yield), item.stash.get(_TEST, None)
    if test and test.verdicts:
        verdicts, test.verdicts = test.verdicts, []
        report.peat = [line for verdict in verdicts for line in _left_out(verdict)]
        is_ours = report.failed and call.excinfo and str(call.excinfo.value) == str(verdicts[-1])
        if is_ours and (lines := list(_how_to_reproduce(verdicts[-1], item))):
            report.sections.append(("peat", "\n".join(lines)))
            report.peat = [*lines, *report.peat]
    return report


def pytest_terminal_summary(terminalreporter: Any) -> None:
    reports = [report for table in terminalreporter.stats.values() for report in table if getattr(report, "peat", None)]
    if reports:
        terminalreporter.section("peat")
    for report in sorted(reports, key=lambda report: report.nodeid):
        terminalreporter.line("\n  ".join([report.nodeid, *report.peat]))


def _left_out(verdict: Any) -> Iterator[str]:
    from peat_lightning.support.names import printable
    from peat_lightning.verdict.printing import left_out

    return map(printable, left_out(verdict))


def _how_to_reproduce(verdict: Any, item: pytest.Item) -> Iterator[str]:
    if not verdict.can_reproduce:
        return
    finding, config = verdict._reproducible, item.config
    # Two tests of one kernel must not write to one file.
    suffix = "_" + hashlib.sha256(item.nodeid.encode()).hexdigest()[:6]
    try:
        path = verdict._reproduce(finding, config.rootpath / FOLDER, None, suffix)
        yield f"reproducer: {os.path.relpath(path, config.invocation_params.dir)}"
    except Exception as error:  # the test's own failure matters more
        yield f"no reproducer was written: {error}"
    test = "::".join([os.path.relpath(item.path, config.invocation_params.dir), *item.nodeid.split("::", 1)[1:]])
    yield f"rerun this case: {shlex.join(['pytest', test, f'--peat-case={finding.variation_id}'])}"
