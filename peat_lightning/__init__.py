"""Test training kernels in the context of real training (PEAT, arXiv 2609.13544)."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from peat_lightning.analyzer.correlation import correlations
    from peat_lightning.analyzer.ranges import error_ranges
    from peat_lightning.detector.check import assert_kernel, check_kernel
    from peat_lightning.detector.signatures import classify
    from peat_lightning.faults.fault import Fault
    from peat_lightning.faults.swap import Swap
    from peat_lightning.faults.window import Window
    from peat_lightning.ops.custom import register_op
    from peat_lightning.profiler.compare import compare
    from peat_lightning.profiler.playback import playback
    from peat_lightning.recording.reader import Recording
    from peat_lightning.recording.sample import Sample
    from peat_lightning.report.html import write_report
    from peat_lightning.training.peat_callback import PEATCallback
    from peat_lightning.training.recorder import PlaybackRecorder

__version__ = "0.1.0"

# Imported on first use, so that the `peat` command starts without torch or a trainer.
_HOMES = {
    "Fault": "faults.fault",
    "PEATCallback": "training.peat_callback",
    "PlaybackRecorder": "training.recorder",
    "Recording": "recording.reader",
    "Sample": "recording.sample",
    "Swap": "faults.swap",
    "Window": "faults.window",
    "assert_kernel": "detector.check",
    "check_kernel": "detector.check",
    "classify": "detector.signatures",
    "compare": "profiler.compare",
    "correlations": "analyzer.correlation",
    "error_ranges": "analyzer.ranges",
    "playback": "profiler.playback",
    "register_op": "ops.custom",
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
    "check_kernel",
    "classify",
    "compare",
    "correlations",
    "error_ranges",
    "playback",
    "register_op",
    "write_report",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
