"""The model's promises, on the first batch that the run itself gives it."""

import inspect
import json
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from peat_lightning.checks.model.check import check_model
from peat_lightning.checks.training.running.runs import TrainingProgram, TrainingRunner
from peat_lightning.checks.training.running.side import Side
from peat_lightning.checks.training.trace import REFERENCE, Against, Mode, Purpose, Series, TrainingRun
from peat_lightning.step.distributed import is_sharded
from peat_lightning.step.events import Listener, listening
from peat_lightning.support.messages import one_line
from peat_lightning.support.names import is_hugging_face_model
from peat_lightning.support.torch_names import as_written, is_ddp, tree_leaves
from peat_lightning.verdict.verdict import Verdict

_WRAPPERS = ("OptimizedModule", "DeepSpeedEngine", "_FabricModule")


class _Call(NamedTuple):
    model: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class _Seen(BaseException):
    pass


class _FirstCall(Listener):
    """A Hugging Face model says what it promises, so it is preferred to a module around it. Then the largest is."""

    def __init__(self) -> None:
        self.calls, self._depth = list[_Call](), 0

    def around_forward(self, call: Callable[..., Any], module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        is_a_wrapper = is_ddp(module) or type(module).__name__ in _WRAPPERS
        is_wanted = not (self._depth or is_a_wrapper) or (is_hugging_face_model(module) and not is_a_wrapper)
        if is_wanted and torch.is_grad_enabled() and any(parameter.requires_grad for parameter in module.parameters()):
            self.calls.append(
                _Call(module, tuple(map(_copied, args)), {k: _copied(value) for k, value in kwargs.items()})
            )
        self._depth += not is_a_wrapper
        try:
            return call(module, *args, **kwargs)
        finally:
            self._depth -= not is_a_wrapper

    def before_backward(self, losses: list[Tensor]) -> None:
        raise _Seen

    @property
    def chosen(self) -> _Call:
        return max(
            self.calls,
            key=lambda call: (is_hugging_face_model(call.model), sum(p.numel() for p in call.model.parameters())),
        )


def _copied(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, Tensor) else value


def _predicts_the_next_token(tensors: list[Tensor]) -> bool:
    """Then it must not see that token."""
    first, *others = tensors
    if first.dim() != 2 or first.is_floating_point() or first.shape[1] < 4:
        return False
    return any(other.shape == first.shape and torch.equal(other[:, :-1], first[:, 1:]) for other in others)


def _verdict_on(call: _Call, allow: tuple[str, ...]) -> Verdict | str:
    model, causal = call.model, None
    if any(map(is_sharded, model.parameters())):
        return "the script shards its model, which then cannot be copied; call check_model before that"
    if is_hugging_face_model(model):  # a trainer may add keywords that change what the outputs mean
        named = inspect.signature(type(getattr(model, "get_base_model", lambda: model)()).forward).parameters
        call = call._replace(
            kwargs={k: value for k, value in call.kwargs.items() if k in named or isinstance(value, Tensor)}
        )
    else:
        tensors = [leaf for leaf in tree_leaves((call.args, call.kwargs)) if isinstance(leaf, Tensor) and leaf.dim()]
        is_by_position = any(getattr(part, "batch_first", True) is False for part in model.modules())
        if len({len(tensor) for tensor in tensors}) != 1 or is_by_position:
            return "the first axis of the model's inputs may not be the samples; call check_model with such a batch"
        causal = _predicts_the_next_token(tensors) or None
    if "_original_forward" in vars(model):  # Accelerate's autocast
        del vars(model)["forward"], vars(model)["_original_forward"]
    verdict = check_model(model, args=call.args, kwargs=call.kwargs, causal=causal, allow=allow)
    return verdict.findings[0].message if verdict.status == "inconclusive" else verdict


def _up_to_its_first_batch(side: Side, allow: tuple[str, ...], answer: Path) -> None:
    with suppress(_Seen), listening(first := _FirstCall()), as_written():
        side()
    try:
        found = _verdict_on(first.chosen, allow) if first.calls else "no module was called for training"
    except Exception as error:  # the run itself is judged by the other checks
        found = one_line(error)[:300]
    answer.write_text(json.dumps(found if isinstance(found, str) else found.to_dict()))


def promises_of(program: TrainingProgram, allow: tuple[str, ...]) -> Verdict | str:
    """Or why they could not be tried."""
    with program.launcher.folder() as folder:
        side, run = partial(_up_to_its_first_batch, program.side, allow, answer := folder / "promises.json"), _RUN
        trace = TrainingRunner(program._replace(side=side), None, folder, Mode(Against.DERIVED)).record(run)[run][0]
        if not answer.exists():
            return f"in one process, the run {trace.failure or 'could not be watched'}"
        found = json.loads(answer.read_text())
        return found if isinstance(found, str) else Verdict.from_dict(found)


_RUN = TrainingRun(Series(1, is_as_written=True), REFERENCE, Purpose.FIRST_BATCH)
