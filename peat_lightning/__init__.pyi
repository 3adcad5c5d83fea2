from .analyzer.correlation import correlations as correlations
from .analyzer.ranges import error_ranges as error_ranges
from .campaigns.campaign import campaign as campaign
from .campaigns.random_faults import random_faults as random_faults
from .checks.kernel.check import assert_kernel as assert_kernel
from .checks.kernel.check import check_kernel as check_kernel
from .checks.model.check import assert_model as assert_model
from .checks.model.check import check_model as check_model
from .checks.recording import check_recording as check_recording
from .detector import classify as classify
from .faults.fault import Fault as Fault
from .faults.fault import Swap as Swap
from .faults.window import Window as Window
from .ops.registry import register_op as register_op
from .profiler.compare import compare as compare
from .profiler.playback import playback as playback
from .recording.reader import Recording as Recording
from .recording.reader import Sample as Sample
from .report.html import write_report as write_report
from .support.messages import PeatError as PeatError
from .trainers.loop import attach as attach
from .trainers.peat_callback import PEATCallback as PEATCallback
from .trainers.recorder import PlaybackRecorder as PlaybackRecorder
from .verdict.findings import Coverage as Coverage
from .verdict.findings import Finding as Finding
from .verdict.verdict import Verdict as Verdict

__version__: str
