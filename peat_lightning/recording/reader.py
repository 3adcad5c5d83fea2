"""What users see of a recording: `Recording`, a lazy view of its folder, and its `Sample`s."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from peat_lightning.ops.call import filled
from peat_lightning.recording.archive import Archive, Steps
from peat_lightning.recording.format import TensorEntry
from peat_lightning.recording.stored_call import StoredCall
from peat_lightning.support.messages import PeatError
from peat_lightning.support.selection import Names

CPU = torch.device("cpu")


class Sample:
    """One call of one layer. Its tensors are read on first use, onto the CPU, with the strides they had in training.

    `function(*sample.args, **sample.kwargs)` repeats the call, where `function` is the op's in `torch.nn.functional`,
    a registered op's reference, or a registered class's `forward`.
    """

    def __init__(self, stored: StoredCall) -> None:
        self._stored = stored
        self.layer: str = stored.layer
        self.op: str = stored.entry.op
        self.epoch: int = stored.step.epoch
        self.step: int = stored.step.step
        self.call: int = stored.entry.call
        self.rank: int = stored.step.rank
        #: The dtype of the autocast region that the layer ran in, if any.
        self.autocast: torch.dtype | None = stored.autocast

    def __repr__(self) -> str:
        return repr(self._stored)

    @property
    def args(self) -> tuple[Any, ...]:
        return tuple(self._arguments[name] for name in self._stored.form.positional)

    @property
    def kwargs(self) -> dict[str, Any]:
        return {name: self._arguments[name] for name in self._stored.form.keywords}

    @cached_property
    def grad_outputs(self) -> dict[str, Tensor]:
        """The dO of each output that a gradient reached, without the loss scale, and in FP32 if there was one."""
        return {name: self._unscaled(tensor) for name, tensor in self._load(self._stored.entry.grad_outputs).items()}

    @property
    def grad_output(self) -> Tensor | None:
        """The first of `grad_outputs`. None if no gradient reached the layer."""
        return next(iter(self.grad_outputs.values()), None)

    @cached_property
    def results(self) -> dict[str, Tensor]:
        """With `results=True`, the outputs and gradients that the call gave. Gradients are as `grad_outputs`."""
        results = self._load(self._stored.entry.results)
        return {name: tensor if name[0] == "O" else self._unscaled(tensor) for name, tensor in results.items()}

    @cached_property
    def _arguments(self) -> dict[str, Any]:
        tensors = self._load(self._stored.entry.tensors)
        return tensors | {name: filled(value, tensors) for name, value in self._stored.entry.settings.items()}

    def _load(self, entries: Mapping[str, TensorEntry]) -> dict[str, Tensor]:
        return {name: self._stored.tensor(entry, CPU) for name, entry in entries.items()}

    def _unscaled(self, gradient: Tensor) -> Tensor:
        scale = self._stored.entry.loss_scale
        return gradient if scale == 1 else gradient.to(torch.promote_types(gradient.dtype, torch.float32)) / scale


class Recording:
    """The steps that were finished when it was opened. Training may still be adding more."""

    def __init__(self, path: str | PathLike[str]) -> None:
        if not isinstance(path, str | PathLike):
            raise PeatError(f"{path!r} is not a recording; give a Recording or the path of its folder")
        self.path = Path(path).expanduser()
        self._archive = Archive(self.path)

    def __repr__(self) -> str:
        return f"Recording({str(self.path)!r}: {len(self.layers)} layers, {len(self.steps)} steps)"

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def layers(self) -> list[str]:
        """The names of the layers that have samples, in the model's order."""
        return list(self._archive.layers)

    @property
    def steps(self) -> list[int]:
        return list(self._archive.step_numbers)

    @property
    def nbytes(self) -> int:
        """The size on disk."""
        return self._archive.nbytes

    def samples(self, layers: Names = None, op: Names = None, *, steps: Steps = None) -> Iterator[Sample]:
        """The samples of the chosen layers, ops and steps (default: all), by step, then rank, then order of call."""
        return map(Sample, self._archive.calls(layers, op, steps))


RecordingLike = Recording | str | PathLike[str]


def open_archive(recording: RecordingLike) -> Archive:
    """The recording, which must have something in it."""
    archive = (recording if isinstance(recording, Recording) else Recording(recording))._archive
    if not archive.layers:
        raise PeatError(f"{str(archive.path)!r} holds no finished step yet; let its run record one")
    return archive
