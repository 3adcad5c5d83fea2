"""Both sides from one Hugging Face Trainer. Each run trains a copy of it, which writes and reports nothing."""

import copy
import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader

from peat_lightning.checks.training import batches
from peat_lightning.checks.training.causes import PACKING_REMEDY
from peat_lightning.checks.training.packing import leak_between_documents
from peat_lightning.step.determinism import deterministic
from peat_lightning.support.messages import PeatError, listing
from peat_lightning.verdict.findings import Label
from peat_lightning.verdict.verdict import Verdict

_QUIET: dict[str, Any] = {
    **dict.fromkeys(("save_strategy", "eval_strategy", "logging_strategy"), "no"),
    **dict.fromkeys(("push_to_hub", "load_best_model_at_end", "eval_on_start", "auto_find_batch_size"), False),
    **dict.fromkeys(("logging_first_step", "dataloader_persistent_workers", "group_by_length"), False),
    **dict.fromkeys(("neftune_noise_alpha", "dataloader_prefetch_factor"), None),
    "dataloader_num_workers": 0,
    "skip_memory_metrics": True,
    "report_to": [],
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


def is_trainer(candidate: object) -> bool:
    return all(hasattr(type(candidate), name) for name in ("get_train_dataloader", "training_step", "compute_loss"))


class FromTrainer:
    def __init__(self, trainer: Any, steps: int, folder: Path, *, derives: bool, short: bool) -> None:
        if trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled or trainer.args.world_size > 1:
            raise PeatError("this Trainer is distributed; pass a function that builds and trains it, with processes=")
        self._trainer, self._folder, self._steps = trainer, folder, steps
        self.title = f"{type(trainer).__name__} of {type(trainer.model).__name__}"
        self._windows: list[batches.Window] | None = None
        with deterministic(0):
            own = self._copy()
            self._total = self._total_steps(own)
            if derives:
                self._windows = batches.windows(own, steps, short=short)
            self._leak = self._windows and leak_between_documents(own, self._windows)

    def configured(self) -> None:
        self._train(self._copy(), [batch for window in self._windows or () for batch in window.parts])

    def plain(self) -> None:
        assert self._windows is not None
        trainer = self._copy(_PLAIN)
        model = trainer.model = trainer.model_wrapped = getattr(trainer.model, "_orig_mod", trainer.model)
        for part in model.modules():
            for name in ("activation_checkpointing", "gradient_checkpointing"):
                vars(part).update({name: False} if vars(part).get(name) is True else {})
        self._train(trainer, [window.whole for window in self._windows])

    def misfits_short_window(self, verdict: Verdict) -> bool:
        short = [index for index, window in enumerate(self._windows or ()) if batches.SHORT in window.trigger]
        return verdict.status == "inconclusive" and verdict.findings[0].step in short

    def completed(self, verdict: Verdict) -> Verdict:
        """With what only a Trainer's check knows."""
        tried: dict[Any, str] = {
            index: window.trigger for index, window in enumerate(self._windows or ()) if window.trigger
        }
        hints = [
            f"step {step} was given {tried[step]}, which your first batches may lack"
            for step in {f.step for f in verdict.findings} & tried.keys()
        ]
        findings = verdict.findings
        if self._leak:
            findings = [Label(step=0).finding("samples_interact", "fail", self._leak), *findings]
            hints.append(f"to fix the packing: {PACKING_REMEDY}")
        own = [type(callback) for callback in self._trainer.callback_handler.callbacks]
        unused = [
            kind.__name__ for kind in own if kind.__module__.partition(".")[0] not in ("transformers", "peat_lightning")
        ]
        left_out = (
            *verdict.coverage.left_out,
            *[f"what {listing(unused)} would do (callbacks do not run)"] * bool(unused),
        )
        coverage = replace(verdict.coverage, variations=tuple(tried.values()), left_out=left_out)
        return replace(verdict, findings=findings, hints=(*verdict.hints, *hints), coverage=coverage)

    def _total_steps(self, trainer: Any) -> int:
        """The schedule is that of the whole run."""
        if (args := trainer.args).max_steps > 0:
            return args.max_steps
        in_an_epoch = math.ceil(len(trainer.get_train_dataloader()) / args.gradient_accumulation_steps)
        return math.ceil(args.num_train_epochs * in_an_epoch)

    def _train(self, trainer: Any, given: list[Any]) -> None:
        if given:
            trainer.args.max_steps = max(self._total, self._steps)
            trainer.get_train_dataloader = lambda: DataLoader(given, batch_size=None, collate_fn=copy.deepcopy)  # type: ignore[arg-type]
        trainer.train()

    def _copy(self, changes: Mapping[str, Any] = {}) -> Any:
        original = self._trainer
        trainer = object.__new__(type(original))
        shared = (getattr(original, name, None) for name in (*_SHARED, *_REMADE))
        memo = {id(value): value for value in shared} | {id(original): trainer}
        for name, value in vars(original).items():
            try:
                vars(trainer)[name] = copy.deepcopy(value, memo)
            except Exception as error:
                if name in ("model", "model_wrapped", "optimizer", "lr_scheduler", "args"):
                    raise PeatError(f"the Trainer's {name} cannot be copied ({error}); pass two functions") from error
                vars(trainer)[name] = value
        for name, value in {**_QUIET, **changes}.items():
            if name in vars(trainer.args):
                old = getattr(trainer.args, name)
                setattr(trainer.args, name, type(old)(value) if value == "no" else value)
        trainer.args.output_dir, trainer.neftune_noise_alpha = str(self._folder), None
        trainer.optimizer = getattr(trainer.optimizer, "optimizer", trainer.optimizer)  # Accelerate wraps it anew
        trainer.create_accelerator_and_postprocess()
        trainer.callback_handler = handler = copy.copy(original.callback_handler)
        handler.callbacks = [own for own in handler.callbacks if type(own).__name__ == "DefaultFlowCallback"]
        return trainer
