"""Notes that a rank is one stage of a pipeline, and keeps the pipeline's trial pass out of the step."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from peat_lightning.checks.training.trace import PIPELINE, Setup
from peat_lightning.step.outside_patches import once_imported
from peat_lightning.step.patching import around


def noting_pipelines(setup: Setup) -> Any:
    def forward(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        setup.wrappers += [PIPELINE] * (PIPELINE not in setup.wrappers)
        setup.splits_the_model = True
        return forward(*args, **kwargs)

    @contextmanager
    def patched(module: Any) -> Iterator[None]:
        with ExitStack() as patches:
            patches.enter_context(around(module._PipelineStageBase, "forward_one_chunk", forward))
            yield

    return once_imported("torch.distributed.pipelining.stage", patched)
