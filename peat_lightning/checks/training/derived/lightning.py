"""Lightning's Trainer: its batches, its plain run, and a copy of one that the user has built."""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch.distributed as dist

from peat_lightning.checks.training.derived.feeding import Feeding, Source
from peat_lightning.checks.training.sizes import sizes_of
from peat_lightning.checks.training.trace import LIGHTNING
from peat_lightning.step.patching import around, replaced, replaced_item
from peat_lightning.support.messages import PeatError
from peat_lightning.support.torch_names import uncompiled


@contextmanager
def patched(feeding: Feeding, package: Any) -> Iterator[None]:
    built: WeakSet[Any] = WeakSet()
    loaders: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
    given = package.Trainer.train_dataloader

    def build(initialise: Callable[..., None], trainer: Any, *args: Any, **kwargs: Any) -> None:
        built.add(trainer)
        initialise(trainer, *args, **kwargs)

    def fit(fit: Callable[..., Any], trainer: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        if trainer not in built:
            trainer = _copy_of(trainer, model)
        feeding.tracer.trace.setup.trainer = LIGHTNING
        _choose_processes(trainer, feeding)
        if feeding.is_on:
            trainer.num_sanity_val_steps = trainer.limit_val_batches = 0
        # The side may close over the model, which would keep our Trainer.
        attributes = vars(uncompiled(model))
        with replaced_item(attributes, "_trainer", attributes.get("_trainer")):
            return fit(trainer, model, *args, **kwargs)

    def run(run: Callable[..., Any], loop: Any) -> Any:
        """By now the optimizer and its schedule are made, for the length of the real run."""
        if feeding.is_on:
            loop.setup_data()
            loaders[loop.trainer] = loop.trainer.train_dataloader
            _derive(loop, feeding)
        return run(loop)

    def advance(advance: Callable[..., Any], *args: Any) -> None:
        """What an epoch's end does may need the validation that was left out."""
        advance(*args)
        if feeding.is_on:
            feeding.tracer.end_step()

    def search(*_: Any, **__: Any) -> None:
        feeding.tracer.give_up("a search for a rate or a batch size would be judged in place of the fit; leave it out")

    with (
        around(package.callbacks.LearningRateFinder, "lr_find", search),
        around(package.callbacks.BatchSizeFinder, "scale_batch_size", search),
        # The user's code may ask its loader for a size, or tell its sampler the epoch.
        replaced(
            package.Trainer,
            "train_dataloader",
            property(lambda loop: loaders[loop] if loop in loaders else given.fget(loop)),
        ),
        around(package.Trainer, "__init__", build),
        around(package.Trainer, "fit", fit),
        around(package.loops._FitLoop, "run", run),
        around(package.loops._TrainingEpochLoop, "advance", advance),
    ):
        yield


def _copy_of(trainer: Any, model: Any) -> Any:
    """A Trainer keeps its count of steps, so the user's own would go on from where the check had stopped it."""
    shared = (model, trainer.lightning_module, trainer.datamodule, trainer.fit_loop._data_source.instance)
    try:
        return copy.deepcopy(trainer, {id(value): value for value in shared})
    except Exception as error:
        raise PeatError(f"the Trainer cannot be copied ({error}); build it inside the function") from error


def _choose_processes(trainer: Any, feeding: Feeding) -> None:
    tracer = feeding.tracer
    if trainer.strategy.launcher is None:
        return
    if feeding.is_plain and not tracer.is_a_rank:
        connector = type(trainer._accelerator_connector)
        trainer._accelerator_connector = connector(
            accelerator=trainer.accelerator, devices=1, precision=trainer.precision
        )
        if feeding.joins_ranks and not dist.is_initialized():
            dist.init_process_group()
    elif tracer.is_a_rank:
        trainer.strategy._launcher = None
    elif trainer.num_nodes > 1:
        tracer.give_up(f"the Trainer wants {trainer.num_nodes} nodes; check it on one, or start it with srun")
    elif trainer.num_devices > 1:
        tracer.trace.wants_ranks = trainer.num_devices
        tracer.stop()


def _derive(loop: Any, feeding: Feeding) -> None:
    trainer = loop.trainer
    for scheduler in [callback for callback in trainer.callbacks if hasattr(callback, "get_accumulate_grad_batches")]:
        trainer.callbacks.remove(scheduler)
        trainer.accumulate_grad_batches = max(scheduler.scheduling.values())
    if feeding.is_collecting:
        if not trainer.lightning_module.automatic_optimization and trainer.world_size == 1:
            feeding.tracer.give_up(
                "the module steps its optimizers itself, so its plain run is not known; pass a reference"
            )
        feeding.collect(partial(_source, loop), (), sizes_of(trainer.lightning_module, trainer.strategy.root_device))
    loop._combined_loader, loop._data_source.instance = None, feeding.loader()[0]
    trainer._accelerator_connector.use_distributed_sampler = False
    trainer.limit_train_batches = trainer.val_check_interval = 1.0
    trainer.overfit_batches = trainer.reload_dataloaders_every_n_epochs = 0
    if loop.restarting:  # the batches begin at a window's start
        loop.restarting = False
        loop.epoch_loop.batch_progress.reset_on_run()
    if feeding.is_plain:
        trainer.accumulate_grad_batches = 1


def _source(loop: Any) -> Source:
    """Lightning divides a short window by the full count. That is tried only if the real run has one."""
    trainer = loop.trainer
    count, length = trainer.accumulate_grad_batches, trainer.num_training_batches
    has_an_end = length != math.inf and not 0 <= trainer.max_steps <= length // count
    short = int(length % count) if has_an_end else 0
    return Source(lambda: (batch for batch, *_ in loop._combined_loader), count, short, has_full=length >= count)
