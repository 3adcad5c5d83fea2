"""Test training kernels in the context of real training (PEAT, arXiv 2609.13544)."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from peat_lightning.analyzer.correlation import correlations
    from peat_lightning.analyzer.ranges import error_ranges
    from peat_lightning.campaigns.campaign import campaign
    from peat_lightning.campaigns.random_faults import random_faults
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
    from peat_lightning.trainers.loop import attach
    from peat_lightning.trainers.peat_callback import PEATCallback
    from peat_lightning.trainers.recorder import PlaybackRecorder
    from peat_lightning.verdict.check import assert_kernel, check_kernel
    from peat_lightning.verdict.check_recording import check_recording
    from peat_lightning.verdict.models.check_model import check_model

__version__ = "0.1.0"

# Imported on first use, so that the `peat` command starts without torch or a trainer.
_HOMES = {
    "Fault": "faults.fault",
    "PEATCallback": "trainers.peat_callback",
    "PlaybackRecorder": "trainers.recorder",
    "Recording": "recording.reader",
    "Sample": "recording.sample",
    "Swap": "faults.swap",
    "Window": "faults.window",
    "assert_kernel": "verdict.check",
    "attach": "trainers.loop",
    "campaign": "campaigns.campaign",
    "check_kernel": "verdict.check",
    "check_model": "verdict.models.check_model",
    "check_recording": "verdict.check_recording",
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
    "Fault",
    "PEATCallback",
    "PlaybackRecorder",
    "Recording",
    "Sample",
    "Swap",
    "Window",
    "assert_kernel",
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
