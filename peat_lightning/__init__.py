"""Test training kernels in the context of real training (PEAT, arXiv 2609.13544)."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from peat_lightning.analyzer.correlation import correlations
    from peat_lightning.analyzer.ranges import error_ranges
    from peat_lightning.campaigns.campaign import campaign
    from peat_lightning.campaigns.random_faults import random_faults
    from peat_lightning.checks.kernel.check import assert_kernel, check_kernel
    from peat_lightning.checks.model.check import assert_model, check_model
    from peat_lightning.checks.recording import check_recording
    from peat_lightning.detector import classify
    from peat_lightning.faults.fault import Fault
    from peat_lightning.faults.swap import Swap
    from peat_lightning.faults.window import Window
    from peat_lightning.ops.registered import register_op
    from peat_lightning.profiler.compare import compare
    from peat_lightning.profiler.playback import playback
    from peat_lightning.recording.reader import Recording
    from peat_lightning.recording.sample import Sample
    from peat_lightning.report.html import write_report
    from peat_lightning.support.messages import PeatError
    from peat_lightning.trainers.loop import attach
    from peat_lightning.trainers.peat_callback import PEATCallback
    from peat_lightning.trainers.recorder import PlaybackRecorder
    from peat_lightning.verdict.findings import Coverage, Finding
    from peat_lightning.verdict.verdict import Verdict

__version__ = "0.1.0"

# Imported on first use, so that the `peat` command starts without torch or a trainer.
_HOMES = {
    "Coverage": "verdict.findings",
    "Fault": "faults.fault",
    "Finding": "verdict.findings",
    "PEATCallback": "trainers.peat_callback",
    "PeatError": "support.messages",
    "PlaybackRecorder": "trainers.recorder",
    "Recording": "recording.reader",
    "Sample": "recording.sample",
    "Swap": "faults.swap",
    "Verdict": "verdict.verdict",
    "Window": "faults.window",
    "assert_kernel": "checks.kernel.check",
    "assert_model": "checks.model.check",
    "attach": "trainers.loop",
    "campaign": "campaigns.campaign",
    "check_kernel": "checks.kernel.check",
    "check_model": "checks.model.check",
    "check_recording": "checks.recording",
    "classify": "detector",
    "compare": "profiler.compare",
    "correlations": "analyzer.correlation",
    "error_ranges": "analyzer.ranges",
    "playback": "profiler.playback",
    "random_faults": "campaigns.random_faults",
    "register_op": "ops.registered",
    "write_report": "report.html",
}

__all__ = [
    "Coverage",
    "Fault",
    "Finding",
    "PEATCallback",
    "PeatError",
    "PlaybackRecorder",
    "Recording",
    "Sample",
    "Swap",
    "Verdict",
    "Window",
    "assert_kernel",
    "assert_model",
    "attach",
    "campaign",
    "check_kernel",
    "check_model",
    "check_recording",
    "classify",
    "compare",
    "correlations",
    "error_ranges",
    "playback",
    "random_faults",
    "register_op",
    "write_report",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
