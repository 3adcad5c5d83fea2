"""Notes that a rank is one stage of a pipeline, and keeps the pass in which that learns its shapes out of the step."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from peat_lightning.checks.training.trace import PIPELINE
from peat_lightning.checks.training.watching.tracer import TrainingTracer
from peat_lightning.step.outside_patches import once_imported
from peat_lightning.step.patching import around, replaced


def noting_pipelines(tracer: TrainingTracer) -> AbstractContextManager[None]:
    setup = tracer.trace.setup

    def forward(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        setup.wrappers += [PIPELINE] * (PIPELINE not in setup.wrappers)
        setup.splits_the_model = True
        return forward(*args, **kwargs)

    def prepare(prepare: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with replaced(tracer, "is_paused", True):
            return prepare(*args, **kwargs)

    @contextmanager
    def patched(module: Any) -> Iterator[None]:
        with (
            around(module._PipelineStageBase, "forward_one_chunk", forward),
            around(module.PipelineStage, "_prepare_forward_infra", prepare),
        ):
            yield

    return once_imported("torch.distributed.pipelining.stage", patched)
