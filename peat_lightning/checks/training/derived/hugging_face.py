"""Hugging Face's Trainer and its subclasses: their batches, their plain run, and a copy of a built one."""

import copy
import math
from collections.abc import Callable, Iterator, Sized
from contextlib import contextmanager
from functools import cache, partial
from itertools import cycle, islice
from typing import Any
from weakref import WeakSet

import torch.distributed as dist
from torch import Tensor

from peat_lightning.checks.training.derived.batches import are_equal
from peat_lightning.checks.training.derived.feeding import Feeding, Source
from peat_lightning.checks.training.sizes import sizes_of
from peat_lightning.checks.training.trace import HUGGING_FACE
from peat_lightning.step.patching import around
from peat_lightning.support.copying import rebind_closures
from peat_lightning.support.messages import PeatError, listing
from peat_lightning.support.torch_names import uncompiled

_QUIET: dict[str, Any] = {
    **dict.fromkeys(("save_strategy", "eval_strategy", "logging_strategy"), "no"),
    **dict.fromkeys(("load_best_model_at_end", "eval_on_start", "auto_find_batch_size", "logging_first_step"), False),
    "dataloader_persistent_workers": False,
    "skip_memory_metrics": True,
}
_PLAIN = {
    **dict.fromkeys(("activation_checkpointing", "gradient_checkpointing", "activation_offloading"), False),
    **dict.fromkeys(("torch_compile", "use_liger_kernel"), False),
    **dict.fromkeys(("torch_compile_backend", "torch_compile_mode"), None),
    "gradient_accumulation_steps": 1,
}
#: They are large or cannot be copied, and training does not change them.
_SHARED = ("train_dataset", "eval_dataset", "processing_class", "data_collator")
#: Each copy gets its own.
_REMADE = ("accelerator", "gather_function", "callback_handler")
#: The Trainers that a run has built or copied, with the callbacks that a copy lacks. Any other is the user's.
_OWN = "_peat_callbacks_left_out"


def is_trainer(candidate: object) -> bool:
    return all(hasattr(type(candidate), name) for name in ("get_train_dataloader", "training_step", "compute_loss"))


def train_a_copy(original: Any, *args: Any, **kwargs: Any) -> Any:
    """The copy saves, reports and calls back nothing."""
    if original.is_deepspeed_enabled or original.is_fsdp_enabled or original.args.world_size > 1:
        raise PeatError("this Trainer is distributed; pass a function that builds and trains it, with processes=")
    trainer = object.__new__(type(original))
    shared = (getattr(original, name, None) for name in (*_SHARED, *_REMADE))
    memo = {id(value): value for value in shared} | {id(original): trainer}
    for name, value in vars(original).items():
        try:
            vars(trainer)[name] = copy.deepcopy(value, memo)
        except Exception as error:
            if name in ("model", "model_wrapped", "optimizer", "lr_scheduler", "args"):
                raise PeatError(f"the Trainer's {name} cannot be copied ({error}); build it in a function") from error
            vars(trainer)[name] = value
    rebind_closures(memo)
    _set(trainer.args, _QUIET | {"push_to_hub": False})
    on_one_gpu(trainer.args)
    trainer.optimizer = getattr(trainer.optimizer, "optimizer", trainer.optimizer)  # Accelerate wraps it anew
    trainer.create_accelerator_and_postprocess()
    trainer.callback_handler = handler = copy.copy(original.callback_handler)
    kinds = [type(callback) for callback in handler.callbacks]
    handler.callbacks = [callback for callback in handler.callbacks if type(callback).__name__ == "DefaultFlowCallback"]
    vars(trainer)[_OWN] = [
        kind.__name__ for kind in kinds if not kind.__module__.startswith(("transformers.", "peat_lightning."))
    ]
    return trainer.train(*args, **kwargs)


def _set(arguments: Any, changes: dict[str, Any]) -> None:
    for name, value in changes.items():
        if name in vars(arguments):
            setattr(arguments, name, type(getattr(arguments, name))(value) if value == "no" else value)


def on_one_gpu(arguments: Any) -> None:
    """On several it would run `nn.DataParallel`, whose threads cannot be watched. The global batch stays as it is."""
    if (count := arguments.n_gpu) > 1:
        arguments._n_gpu = 1
        arguments.per_device_train_batch_size *= count


def without_trackers(trainer: Any) -> None:
    handler = trainer.callback_handler
    handler.callbacks = [
        callback
        for callback in handler.callbacks
        if not type(callback).__module__.startswith("transformers.integrations")
    ]


@contextmanager
def patched(feeding: Feeding, module: Any) -> Iterator[None]:
    built: WeakSet[Any] = WeakSet()

    def build(initialise: Callable[..., None], trainer: Any, *args: Any, **kwargs: Any) -> None:
        built.add(trainer)
        initialise(trainer, *args, **kwargs)

    def train(train: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
        if trainer not in built and _OWN not in vars(trainer):
            return train_a_copy(trainer, *args, **kwargs)
        trainer.args = copy.copy(trainer.args)  # the side may close over them
        on_one_gpu(trainer.args)
        trainer._train_batch_size = trainer.args.train_batch_size
        feeding.tracer.trace.setup.trainer = HUGGING_FACE
        feeding.tracer.trace.setup.has_own_loss = type(trainer).compute_loss is not module.Trainer.compute_loss
        feeding.tracer.trace.setup.asks_for_fsdp |= bool(trainer.args.fsdp)
        without_trackers(trainer)
        if feeding.is_on:
            _derive(trainer, feeding, module.Trainer)
        return train(trainer, *args, **kwargs)

    def set_up(finish: Callable[..., None], arguments: Any) -> None:
        _set(
            arguments,
            {"push_to_hub": False}
            | ({"fsdp": None, "fsdp_config": None, "deepspeed": None} if feeding.joins_ranks else {}),
        )
        finish(arguments)

    with (
        around(module.Trainer, "__init__", build),
        around(module.Trainer, "train", train),
        around(module.TrainingArguments, "__post_init__", set_up),
    ):
        yield


def _generates(trainer: Any) -> bool:
    """As GRPO does. It turns a batch of prompts into those of several steps, and hands them out in turn."""
    return hasattr(trainer, "_buffered_inputs")


def _derive(trainer: Any, feeding: Feeding, base: Any) -> None:
    arguments = trainer.args
    _set(arguments, _QUIET | {"ignore_data_skip": True, "neftune_noise_alpha": None})
    has_noise, trainer.neftune_noise_alpha = trainer.neftune_noise_alpha, None
    if feeding.is_collecting:
        sizes = sizes_of(trainer.model, arguments.device)
        sizes.needs_its_ranks = "optimizer" in _deepspeeds_settings(arguments)
        if sizes.needs_its_ranks and arguments.world_size == 1:
            feeding.tracer.give_up("DeepSpeed builds the optimizer, which a plain run would lack; pass a reference")
        unused = vars(trainer).get(_OWN)
        left_out = [f"what {listing(unused)} would do (callbacks do not run)"] if unused else []
        feeding.collect(partial(_source, trainer), [*left_out, *["NEFTune's noise"] * bool(has_noise)], sizes)
    loader, (total_steps, counts) = feeding.loader()
    real, trainer.get_train_dataloader = cache(trainer.get_train_dataloader), lambda: loader
    handler = trainer.callback_handler
    handler.callbacks = [
        callback for callback in handler.callbacks if type(callback).__name__ != "EarlyStoppingCallback"
    ]
    if any(not type(callback).__module__.startswith("transformers.") for callback in handler.callbacks):
        begin = handler.on_train_begin

        def with_the_real_loader(*args: Any, **kwargs: Any) -> Any:
            """The user's callbacks may ask it for a size."""
            handler.train_dataloader = real()
            return begin(*args, **kwargs)

        handler.on_train_begin = with_the_real_loader
    arguments.max_steps = max(total_steps, feeding.tracer.plan.run.series.steps)
    if _generates(trainer):
        trainer._prepare_inputs = partial(base._prepare_inputs, trainer)
        each = cycle(pair[feeding.is_plain] for pair in counts)
        trainer.get_batch_samples = lambda batches, size, device: (
            list(islice(batches, size)),
            _moved(next(each), device),
        )
    if feeding.is_plain:
        _make_plain(trainer, keeps_checkpointing=feeding.tracer.plan.mode.sketches)
    if feeding.joins_ranks and not dist.is_initialized():
        dist.init_process_group()


def _moved(count: Any, device: Any) -> Any:
    return count.to(device) if isinstance(count, Tensor) else count


def _deepspeeds_settings(arguments: Any) -> dict[str, Any]:
    return getattr(getattr(getattr(arguments, "deepspeed_plugin", None), "hf_ds_config", None), "config", {})


def _make_plain(trainer: Any, *, keeps_checkpointing: bool) -> None:
    arguments = trainer.args
    if _generates(trainer) and hasattr(
        arguments, "steps_per_generation"
    ):  # its loss is divided by the share of one generation that a step takes
        arguments.steps_per_generation /= arguments.gradient_accumulation_steps
    is_checkpointed = any(vars(arguments).get(f"{kind}_checkpointing") for kind in ("activation", "gradient"))
    _set(
        arguments,
        {name: value for name, value in _PLAIN.items() if not (keeps_checkpointing and "checkpointing" in name)},
    )
    if settings := _deepspeeds_settings(arguments):
        settings |= {
            "gradient_accumulation_steps": 1,
            "train_batch_size": arguments.world_size * arguments.train_batch_size,
        }
    model = trainer.model = trainer.model_wrapped = uncompiled(trainer.model)
    if is_checkpointed and hasattr(getattr(model, "config", None), "use_cache"):
        model.config.use_cache = False  # as checkpointing has it
    if _OWN in vars(trainer) and not keeps_checkpointing:
        for part in model.modules():
            vars(part).update(
                {name: False for name in _PLAIN if name.endswith("checkpointing") and vars(part).get(name) is True}
            )
    trainer.create_accelerator_and_postprocess()


def _source(trainer: Any) -> Source:
    arguments, loader = trainer.args, trainer.get_train_dataloader()
    count, total_steps = arguments.gradient_accumulation_steps, arguments.max_steps
    if total_steps <= 0 and isinstance(loader, Sized):
        total_steps = math.ceil(arguments.num_train_epochs * math.ceil(len(loader) / count))

    padding = getattr(getattr(trainer.model, "config", None), "pad_token_id", None) or 0
    notes = total_steps, list[tuple[Any, Any]]()
    if _generates(trainer):
        return Source(partial(_generated, trainer, loader, notes[1]), count, 0, notes, padding, can_lose_labels=False)
    return Source(lambda: loader, count, (count + 1) // 2 * (count > 1), notes, padding)


def _generated(trainer: Any, loader: Any, counts: list[tuple[Any, Any]]) -> Iterator[Any]:
    """`counts` gets each step's `num_items_in_batch`: as it is counted, and with a repeated batch counted once."""
    batches, size, device = iter(loader), trainer.args.gradient_accumulation_steps, trainer.args.device
    trainer.model.train()
    while len((window := trainer.get_batch_samples(batches, size, device))[0]) == size:
        distinct = [batch for i, batch in enumerate(window[0]) if not any(are_equal(batch, b) for b in window[0][:i])]
        usual, once = (trainer._get_num_items_in_batch(batches, device) for batches in (window[0], distinct))
        counts.append((window[1], once if window[1] == usual else window[1]))  # a subclass may count otherwise
        for batch in window[0]:
            step = getattr(trainer, "_step", 0)
            yield trainer._prepare_inputs(batch)
            trainer._step = step + 1  # most count it in their training_step
