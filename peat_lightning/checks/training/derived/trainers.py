"""Steps in wherever a side starts a Trainer."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

from peat_lightning.checks.training.derived import hugging_face, lightning
from peat_lightning.checks.training.derived.feeding import Feeding
from peat_lightning.checks.training.launching.rank_slots import LOOPBACK_INTERFACE
from peat_lightning.checks.training.watching.tracer import TrainingTracer
from peat_lightning.step.outside_patches import everywhere, once_imported
from peat_lightning.support.torch_names import as_written

#: What `accelerate launch` tells its ranks. A plain run has none of it, and one on the same ranks only its sharding.
_OF_SPLITTING = re.compile(r"ACCELERATE_(DYNAMO_\w+|GRADIENT_ACCUMULATION_STEPS)")
_OF_SHARDING = re.compile(
    r"ACCELERATE_(USE_(FSDP|DEEPSPEED|MEGATRON_LM|PARALLELISM_CONFIG))|(FSDP|PARALLELISM_CONFIG)_\w+"
)
_OF_CHECKPOINT = ("use_reentrant", "preserve_rng_state", "context_fn", "determinism_check", "debug", "early_stop")


@contextmanager
def in_trainers(tracer: TrainingTracer) -> Iterator[None]:
    """The environment is put back with the rest of the process."""
    feeding = Feeding(tracer)
    for name in list(os.environ) if feeding.is_plain else ():
        if _OF_SPLITTING.fullmatch(name) or (_OF_SHARDING.fullmatch(name) and not tracer.is_a_rank):
            del os.environ[name]
    with ExitStack() as inside:
        inside.enter_context(once_imported("transformers.trainer", partial(hugging_face.patched, feeding)))
        for package in ("lightning.pytorch", "pytorch_lightning"):
            inside.enter_context(once_imported(package, partial(lightning.patched, feeding)))
        if feeding.is_simplified and not tracer.plan.mode.sketches:  # a large model needs the memory
            inside.enter_context(everywhere({checkpoint: _without_checkpoint}))
        if feeding.is_simplified:
            inside.enter_context(once_imported("torch._dynamo", lambda _: as_written()))
        if feeding.joins_ranks:
            os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
            inside.enter_context(everywhere({dist.init_process_group: _alone}))
        yield


def _without_checkpoint(_: object, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return function(*args, **{name: value for name, value in kwargs.items() if name not in _OF_CHECKPOINT})


def _alone(start: Callable[..., None], *_: Any, **__: Any) -> None:
    """Code that is written for ranks may call a collective in the plain run too."""
    os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK_INTERFACE
    start("gloo", store=dist.HashStore(), rank=0, world_size=1)
