"""Takes from a Trainer what needs a GPU, where there is none, and notes each such setting."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from peat_lightning.step.outside_patches import once_imported
from peat_lightning.step.patching import around

MOST_RANKS = 2
_ON_A_GPU = re.compile(r"8bit|4bit|paged|bnb|apex")
_NAMES = {
    "fsdp": "FSDP",
    "deepspeed": "DeepSpeed",
    "fp16": "fp16",
    "tf32": "TF32",
    "use_liger_kernel": "Liger's kernels",
}


@contextmanager
def without_a_gpu(not_run: list[str]) -> Iterator[None]:
    def note(setting: str) -> None:
        not_run.append(f"{setting} (it needs a GPU)")

    os.environ["ACCELERATE_USE_CPU"] = "true"
    for name in ("fsdp", "deepspeed"):
        note(_NAMES[name]) if os.environ.pop(f"ACCELERATE_USE_{name.upper()}", "").lower() == "true" else None
    if (precision := os.environ.get("ACCELERATE_MIXED_PRECISION")) in ("fp16", "fp8"):
        os.environ["ACCELERATE_MIXED_PRECISION"] = "no"
        note(precision)
    with ExitStack() as inside:
        inside.enter_context(
            once_imported(
                "transformers.training_args",
                lambda module: around(module.TrainingArguments, "__post_init__", partial(_in_hugging_face, note)),
            )
        )
        for package in ("lightning.pytorch", "pytorch_lightning"):
            inside.enter_context(
                once_imported(package, lambda module: around(module.Trainer, "__init__", partial(_in_lightning, note)))
            )
        yield


def _in_hugging_face(note: Callable[[str], None], finish: Callable[..., None], arguments: Any) -> None:
    for name in (name for name in _NAMES if getattr(arguments, name, None)):
        note(_NAMES[name])
        setattr(arguments, name, False if name in ("fp16", "use_liger_kernel") else None)
    if _ON_A_GPU.search(optimizer := str(getattr(arguments.optim, "value", arguments.optim))):
        note(optimizer)
        arguments.optim = "adamw_torch"
    arguments.use_cpu, arguments.ddp_backend, arguments.fsdp_config = True, None, None
    finish(arguments)


def _in_lightning(note: Callable[[str], None], build: Callable[..., None], trainer: Any, **kwargs: Any) -> None:
    strategy, devices = kwargs.get("strategy", "auto"), kwargs.get("devices", 1)
    name = strategy if isinstance(strategy, str) else type(strategy).__name__
    if re.search("fsdp|deepspeed", name.lower()):
        note(name)
        kwargs["strategy"] = "auto"
    count = len(devices) if isinstance(devices, list) else devices if isinstance(devices, int) and devices > 0 else 1
    if (count := count * kwargs.get("num_nodes", 1)) > MOST_RANKS:
        note(f"each of {count} ranks but the first {MOST_RANKS}")
    build(trainer, **kwargs | {"accelerator": "cpu", "devices": min(count, MOST_RANKS), "num_nodes": 1})
