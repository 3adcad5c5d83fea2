"""Runs one side in this process, under a tracer, and saves its trace."""

import inspect
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from peat_lightning.checks.training.data.fetching import Fetching, Seeding
from peat_lightning.checks.training.derived.trainers import in_trainers
from peat_lightning.checks.training.launching.children import handing_over
from peat_lightning.checks.training.launching.servers import read_on_import, slow_imports
from peat_lightning.checks.training.shrinking.models import standing_in
from peat_lightning.checks.training.shrinking.settings import without_a_gpu
from peat_lightning.checks.training.trace import (
    Ending,
    Places,
    Purpose,
    Trace,
    TrainingPlan,
    load_ending,
    load_trace,
    save_trace,
)
from peat_lightning.checks.training.watching.hooks import TorchHooks
from peat_lightning.checks.training.watching.tracer import Enough, TrainingTracer
from peat_lightning.interpreter.launches import Launches
from peat_lightning.interpreter.running import launching
from peat_lightning.step.closure_state import given_back
from peat_lightning.step.determinism import seeded
from peat_lightning.step.events import Listener, listening
from peat_lightning.step.files.overlay import Overlay
from peat_lightning.step.files.protecting import protecting
from peat_lightning.step.outside_patches import once_imported
from peat_lightning.step.patching import around
from peat_lightning.step.state import process_restored
from peat_lightning.step.streams import streams_rewound
from peat_lightning.step.trackers import without_trackers
from peat_lightning.support.messages import PeatError, one_line

Side = Callable[[], object]
#: Our own frames, and those of the compiler's switch around each of our patches.
_OUR_FOLDERS = (
    Path(__file__).parents[1],
    Path(__file__).parents[2] / "resume",
    Path(inspect.getfile(Listener)).parent,
    Path(torch.__file__).parent / "_dynamo/eval_frame.py",
)
_OTHER_SEED = 7919


def overlay_of(plan: TrainingPlan) -> Overlay:
    return Overlay(plan.folder / "files")


@contextmanager
def contained(ending: Ending, plan: Places, overlay: Overlay, stop: Callable[[], NoReturn]) -> Iterator[None]:
    """What each run of the user's code has around it, whichever check makes it."""

    def refuse(words: str) -> NoReturn:
        ending.obstacle = ending.refusal = words
        stop()

    def begin(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """What it writes from here on may be a checkpoint, and is no download."""
        if not overlay.has_begun and all(
            frame.f_code.co_name != "from_pretrained" for frame, _ in traceback.walk_stack(inspect.currentframe())
        ):
            overlay.training_begins()
        return function(*args, **kwargs)

    def note_imports() -> None:
        ending.imports = slow_imports(variables)

    variables = read_on_import()
    with ExitStack() as inside:
        inside.callback(note_imports)
        inside.enter_context(protecting(overlay))
        inside.enter_context(around(Optimizer, "add_param_group", begin))
        inside.enter_context(around(nn.Module, "state_dict", begin))
        inside.enter_context(handing_over(ending, stop))
        inside.enter_context(without_trackers(plan.folder))
        inside.enter_context(launching(Launches(), fake_cuda=False))
        loading = partial(standing_in, ending=ending, refuse=refuse, shrinks=plan.shrinks)
        inside.enter_context(once_imported("transformers.modeling_utils", loading))
        if plan.shrinks and not torch.accelerator.is_available():
            inside.enter_context(without_a_gpu(ending.not_run))
        yield


def run_side(side: Side, plan: TrainingPlan, rank: int = 0, on_progress: Callable[[], object] | None = None) -> Trace:
    """Each rank gets a seed of its own, as unseeded processes have. Only a process of its own reports its progress."""
    trace, overlay, purpose = Trace(rank), overlay_of(plan), plan.run.purpose
    reference = None if plan.run.is_the_reference or purpose is Purpose.BATCHES else load_trace(plan.reference)

    is_as_written = plan.run.series.is_as_written or plan.derives
    fetching = Fetching(plan.path(rank, "fetches"), Seeding.AS_WRITTEN if is_as_written else Seeding.BY_SAMPLE)

    def on_pass() -> None:
        overlay.training_begins()
        on_progress() if on_progress else None

    with ExitStack() as undo:
        tracer = TrainingTracer(plan, trace, reference, undo)
        try:
            with suppress(Enough), ExitStack() as inside:
                inside.enter_context(process_restored()) if plan.is_borrowed else None
                inside.enter_context(seeded(rank, _OTHER_SEED * (purpose is Purpose.OTHER_SEED)))
                inside.enter_context(contained(trace, plan, overlay, tracer.stop))
                inside.enter_context(streams_rewound())
                inside.enter_context(given_back(side))
                inside.enter_context(in_trainers(tracer))
                if purpose is not Purpose.UNWATCHED:
                    inside.enter_context(fetching.watching())
                    inside.callback(lambda: trace.fetches.extend(fetching.noted()))
                if purpose in (Purpose.UNWATCHED, Purpose.BATCHES):
                    inside.enter_context(listening(_Counter(tracer, on_pass)))
                elif purpose is not Purpose.FIRST_BATCH:
                    inside.enter_context(TorchHooks(tracer, on_pass).standing_in())
                _watched(side, tracer)
        except Exception as error:
            note_failure(trace, error)
            trace.may_be_ours = purpose is not Purpose.UNWATCHED and tracer.has_begun
            if isinstance(error, PeatError) and Path(_frames_of(error)[-1].filename).is_relative_to(_OUR_FOLDERS[0]):
                raise
    if trace.refusal and plan.is_borrowed:
        raise PeatError(trace.refusal)
    save_trace(trace, plan)
    return load_ending(plan, rank, Trace) or trace  # as plain data, which keeps nothing of the run alive


def _frames_of(error: Exception) -> traceback.StackSummary:
    return traceback.extract_tb(error.__traceback__)


def note_failure(trace: Ending, error: Exception) -> None:
    users_frames = [
        frame for frame in _frames_of(error) if not any(map(Path(frame.filename).is_relative_to, _OUR_FOLDERS))
    ]
    trace.failure, trace.stack = f"raised {one_line(error)[:400]}", "".join(traceback.format_list(users_frames))
    if isinstance(exit := error.__cause__, SystemExit):
        trace.failure, trace.has_exited = f"exited with {exit.code!r}", isinstance(exit.code, int)
        sys.stdout.flush()


def to_its_end(side: Side) -> None:
    try:
        side()
    except SystemExit as exit:
        if exit.code:
            raise RuntimeError(f"it exited with {exit.code!r}") from exit


def _watched(side: Side, tracer: TrainingTracer) -> None:
    try:
        to_its_end(side)
    except Exception:
        tracer.after_an_exception()
        raise
    tracer.after_the_end()


class _Counter(Listener):
    """Stops a run that is otherwise left alone. The tracer only notes what it must put back."""

    def __init__(self, tracer: TrainingTracer, on_pass: Callable[[], object]) -> None:
        self._tracer, self._on_pass, self._steps = tracer, on_pass, dict[Optimizer, int]()

    def around_forward(self, call: Callable[..., Any], module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        with suppress(Exception):  # this run must not fail for our sake
            self._tracer.keep_for_the_user(module) if not self._tracer.is_paused else None
        return call(module, *args, **kwargs)

    def before_backward(self, losses: list[Tensor]) -> None:
        self._on_pass()
        if self._tracer.plan.run.purpose is Purpose.BATCHES:  # no Trainer has started
            raise Enough
        if max(self._steps.values(), default=0) >= self._tracer.wanted_steps:
            raise Enough

    def before_update(self, optimizer: Optimizer) -> None:
        self._tracer.keep_optimizer(optimizer)
        self._steps[optimizer] = self._steps.get(optimizer, 0) + 1
