"""Brings a Trainer's checkpoints and its epochs' ends forward, and resumes it in its own way.

It saves only in the ways that the real run does: by steps, by epochs, or both.
"""

import inspect
import math
import sys
from collections.abc import Callable, Iterator, Sized
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, Subset

from peat_lightning.checks.resume.trace import Option
from peat_lightning.checks.resume.watching.tracer import ResumeTracer
from peat_lightning.checks.training.data.sample_tracker import samplers_in
from peat_lightning.checks.training.derived.hugging_face import on_one_gpu, without_trackers
from peat_lightning.checks.training.trace import HUGGING_FACE, LIGHTNING
from peat_lightning.step.outside_patches import once_imported
from peat_lightning.step.patching import around

#: The steps of an epoch, the steps between checkpoints, and the batches of a validation.
_EPOCH, _INTERVAL, _VALIDATION = 6, 2, 2
#: An epoch that is so short stays as it is.
_SHORT_EPOCH = 8


@contextmanager
def in_trainers(tracer: ResumeTracer) -> Iterator[None]:
    with ExitStack() as inside:
        inside.enter_context(once_imported("transformers.trainer", partial(_in_hugging_face, tracer)))
        for package in ("lightning.pytorch", "pytorch_lightning"):
            inside.enter_context(once_imported(package, partial(_in_lightning, tracer)))
        yield


def _checkpoint(tracer: ResumeTracer, given: Any) -> Any:
    """Code that finds its latest checkpoint for itself is left to do so."""
    plan, life = tracer.plan, tracer.life
    life.argument = str(given) if given else None
    finds_it = given in (True, "last", "hpc") or life.argument != plan.first_argument
    chosen = plan.checkpoint if plan.resumes_trainer and plan.deaths and not finds_it else given
    life.options |= set() if chosen else {Option.NO_CHECKPOINT}
    return chosen


def _spare_steps(tracer: ResumeTracer, steps: int) -> int:
    """Whole steps are cut, so that an epoch keeps its short last batch and its short last window."""
    if steps <= _SHORT_EPOCH or not tracer.plan.run.terms.shortens:
        return 0
    return steps - _EPOCH


@contextmanager
def _in_lightning(tracer: ResumeTracer, package: Any) -> Iterator[None]:
    life, signature = tracer.life, inspect.signature(package.Trainer.fit)

    def fit(fit: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
        life.setup.trainer, call = LIGHTNING, signature.bind(trainer, *args, **kwargs)
        if trainer.strategy.launcher is not None and tracer.plan.processes > 1:
            trainer.strategy._launcher = None
        elif trainer.strategy.launcher is not None and trainer.num_devices * trainer.num_nodes > 1:
            life.wants_ranks = trainer.num_devices
            life.obstacle = (
                f"the Trainer wants {trainer.num_nodes} nodes; check it on one" if trainer.num_nodes > 1 else None
            )
            tracer.end()
        call.arguments["ckpt_path"] = _checkpoint(tracer, call.arguments.get("ckpt_path"))
        return fit(*call.args, **call.kwargs)

    def attach(attach: Callable[..., None], connector: Any) -> None:
        """The module may bring callbacks of its own."""
        attach(connector)
        _save_sooner(tracer, connector.trainer)

    def process(process: Callable[..., Any], trainer: Any, *args: Any) -> Any:
        _shorten_in_lightning(tracer, trainer, loader := process(trainer, *args))
        return loader

    def after_batch(save: Callable[..., None], callback: Any, trainer: Any, module: Any, *args: Any) -> None:
        count = trainer.accumulate_grad_batches
        is_inside = count > 1 and getattr(callback, "goes_by_time", False)  # a clock knows nothing of windows
        is_due = ((args[-1] + 1 - is_inside) % (_INTERVAL * count) == 0 and args[-1]) or (
            trainer.is_last_batch and not is_inside
        )
        save(callback, trainer, module, *args) if is_due else None

    def save(save: Callable[..., None], callback: Any, trainer: Any, path: Any) -> None:
        save(callback, trainer, path)
        has_more = not callback.save_weights_only or life.checkpoint is None
        life.checkpoint = str(path) if has_more else life.checkpoint

    with (
        around(package.Trainer, "fit", fit),
        around(package.trainer.connectors.callback_connector._CallbackConnector, "_attach_model_callbacks", attach),
        around(package.loops.fit_loop, "_process_dataloader", process),
        around(package.callbacks.ModelCheckpoint, "on_train_batch_end", after_batch),
        around(package.callbacks.ModelCheckpoint, "_save_checkpoint", save),
    ):
        yield


def _save_sooner(tracer: ResumeTracer, trainer: Any) -> None:
    callbacks = [
        checkpoint_callback
        for checkpoint_callback in trainer.checkpoint_callbacks
        if hasattr(checkpoint_callback, "_every_n_train_steps")
    ]
    tracer.life.is_brought_forward = bool(callbacks)
    tracer.life.options |= set() if trainer.checkpoint_callbacks else {Option.SAVES_NOTHING}
    if callbacks and all(callback.save_weights_only for callback in callbacks):
        tracer.life.options.add(Option.SAVES_ONLY_THE_MODEL)
    for callback in callbacks:
        # Each keeps the name that its state is saved under, or two might get the same one.
        kept = {"state_key": callback.state_key, "goes_by_time": bool(callback._train_time_interval)}
        callback.__class__ = type(type(callback).__name__, (type(callback),), kept)
        if callback._every_n_train_steps or callback._train_time_interval:
            callback._every_n_train_steps, callback._train_time_interval = 1, None
        callback._every_n_epochs = min(callback._every_n_epochs, 1)
    if tracer.plan.run.terms.shortens:
        trainer.check_val_every_n_epoch = trainer.check_val_every_n_epoch and 1
        limit, interval = trainer.limit_val_batches, trainer.val_check_interval
        trainer.limit_val_batches = limit and (min(limit, _VALIDATION) if isinstance(limit, int) else _VALIDATION)
        if isinstance(interval, int):
            trainer.val_check_interval = _sooner(interval, trainer.accumulate_grad_batches)


def _sooner(batches: int, accumulation: int) -> int:
    """An interval that ends inside an accumulation window still does."""
    return min(batches, _INTERVAL * accumulation + batches % accumulation)


def _shorten_in_lightning(tracer: ResumeTracer, trainer: Any, loader: Any) -> None:
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return
    count, limit = trainer.accumulate_grad_batches, trainer.limit_train_batches
    batches = min(len(loader), limit) if isinstance(limit, int) else int(len(loader) * limit)
    if not (spare := _spare_steps(tracer, batches // count) * count):
        return
    if batches < len(loader) or not _cut(loader, spare):
        if hasattr(loader, "state_dict"):  # it would save a place inside its epoch at the end of ours
            return
        trainer.limit_train_batches = batches - spare
    tracer.life.real_epoch = math.ceil(batches / count)
    if isinstance(share := trainer.val_check_interval, float) and share < 1:
        trainer.val_check_interval = _sooner(max(int(batches * share), 1), count)
    if 0 <= trainer.max_steps <= tracer.life.real_epoch:  # the real run has no second epoch
        trainer.fit_loop.max_epochs = 1


def _cut(loader: DataLoader, batches: int) -> bool:
    """Its sampler gets fewer samples, so that the epoch really ends there. Returns whether it is of a kind that can."""
    sampler, samples = [*samplers_in(loader.batch_sampler)][-1:], batches * (loader.batch_size or 0)
    if not samples:
        return False
    if isinstance(inner := sampler[0], DistributedSampler) and inner.dataset is loader.dataset:
        inner.dataset = range(len(inner.dataset) - samples * inner.num_replicas)  # type: ignore[assignment, arg-type]
        inner.num_samples, inner.total_size = (
            inner.num_samples - samples,
            inner.total_size - samples * inner.num_replicas,
        )
        return True
    if (
        type(inner).__module__.startswith("torch")
        and hasattr(inner, "data_source")
        and len(inner) == len(inner.data_source)
    ):
        vars(inner).update(data_source=range(len(inner) - samples), _num_samples=None)
        return True
    return False


@contextmanager
def _in_hugging_face(tracer: ResumeTracer, module: Any) -> Iterator[None]:
    life = tracer.life

    def train(
        train: Callable[..., Any], trainer: Any, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        arguments, life.setup.trainer = trainer.args, HUGGING_FACE
        on_one_gpu(arguments)
        without_trackers(trainer)
        trainer._train_batch_size, life.is_brought_forward = arguments.train_batch_size, arguments.save_strategy != "no"
        life.setup.asks_for_fsdp |= bool(arguments.fsdp)
        told = {
            Option.SAVES_NOTHING: arguments.save_strategy == "no",
            Option.SAVES_ONLY_THE_MODEL: arguments.save_only_model,
            Option.EVALUATES_LATER: (arguments.save_strategy, arguments.eval_strategy) == ("steps", "epoch"),
            Option.IGNORES_THE_DATA: arguments.ignore_data_skip,
        }
        life.options |= {option for option, holds in told.items() if holds}
        _shorten_in_hugging_face(tracer, trainer)
        return train(trainer, _checkpoint(tracer, resume_from_checkpoint), *args, **kwargs)

    def after_step(
        call: Callable[..., Any], handler: Any, arguments: Any, state: Any, *args: Any, **kwargs: Any
    ) -> Any:
        control, length = call(handler, arguments, state, *args, **kwargs), math.inf
        if module.has_length(handler.train_dataloader):
            length = math.ceil(len(handler.train_dataloader) / arguments.gradient_accumulation_steps)
        if state.global_step % length % _INTERVAL == 0:
            control.should_save |= arguments.save_strategy == "steps"
            # A real checkpoint follows an evaluation if the intervals meet.
            meet = arguments.save_strategy == "best" or not state.save_steps % (state.eval_steps or math.inf)
            control.should_evaluate |= arguments.eval_strategy == "steps" and meet
        return control

    def save(save: Callable[..., None], trainer: Any, *args: Any, **kwargs: Any) -> None:
        save(trainer, *args, **kwargs)
        life.checkpoint = str(Path(trainer.args.output_dir, f"checkpoint-{trainer.state.global_step}"))

    def set_up(finish: Callable[..., None], arguments: Any) -> None:
        arguments.push_to_hub = False
        finish(arguments)

    with (
        around(module.Trainer, "train", train),
        around(module.Trainer, "_save_checkpoint", save),
        around(module.CallbackHandler, "on_step_end", after_step),
        around(module.TrainingArguments, "__post_init__", set_up),
    ):
        yield


def _shorten_in_hugging_face(tracer: ResumeTracer, trainer: Any) -> None:
    arguments, dataset = trainer.args, trainer.train_dataset
    if tracer.plan.run.terms.shortens:
        trainer.eval_dataset = _first(
            trainer.eval_dataset, _VALIDATION * arguments.eval_batch_size * arguments.world_size
        )
    size = arguments.train_batch_size * arguments.gradient_accumulation_steps * arguments.world_size
    if _has_indices(dataset) and (spare := _spare_steps(tracer, len(dataset) // size)):
        trainer.train_dataset, tracer.life.real_epoch = (
            _first(dataset, len(dataset) - spare * size),
            math.ceil(len(dataset) / size),
        )
        if 0 < arguments.max_steps <= tracer.life.real_epoch:  # the real run has no second epoch
            arguments.max_steps = min(arguments.max_steps, _EPOCH)
        elif arguments.num_train_epochs < 1:
            arguments.num_train_epochs = 1


def _has_indices(dataset: Any) -> bool:
    return isinstance(dataset, Sized) and not isinstance(dataset, IterableDataset | dict)


def _first(dataset: Any, count: int) -> Any:
    if isinstance(dataset, dict):
        return type(dataset)({name: _first(split, count) for name, split in dataset.items()})
    if not _has_indices(dataset) or len(dataset) <= count:
        return dataset
    return dataset.select(range(count)) if hasattr(dataset, "select") else Subset(dataset, range(count))


def train_in_a_new_process(trainer: Any) -> None:
    """A Trainer that was sent here lacks what building it does to a process."""
    sys.modules["transformers.trainer"].set_seed(trainer.args.seed)
    trainer.args.push_to_hub = False
    trainer.create_accelerator_and_postprocess()
    trainer.train()
