"""The promises that are about training: the loss, and the gradients under checkpointing."""

from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from peat_lightning.budgets.thresholds import NOISE_MARGIN
from peat_lightning.checks.model.calling import outputs_of
from peat_lightning.checks.model.promises.pairs import Untried
from peat_lightning.checks.model.promises.subject import DECODER, Batch, ModelUnderTest
from peat_lightning.checks.model.rounding_noise import RoundingNoiseMode, finite
from peat_lightning.checks.training.trace import Noise
from peat_lightning.step.module_calls import without_checkpointing
from peat_lightning.step.state import Generators
from peat_lightning.support.randomness import private_generator
from peat_lightning.support.torch_names import in_backward_pass
from peat_lightning.verdict.variations.integers import IGNORED


class Result(NamedTuple):
    #: Of its limit.
    used: float
    words: str = ""
    module: str = ""


def loss_of(subject: ModelUnderTest, batch: Batch) -> Result:
    """Its own loss against ours, from its logits. Some labels are ignored, and more in one row than in the other."""
    if not subject.is_hugging_faces or "labels" not in subject.takes:
        raise Untried("it takes no labels")
    tokens = batch[subject.stream]
    logits = getattr(subject(batch), "logits", None)
    if (
        tokens.is_floating_point()
        or logits is None
        or logits.shape[:-1] != tokens.shape
        or logits.shape[-1] <= tokens.max()
    ):
        raise Untried("it does not predict tokens")
    labels = subject.changed(batch, subject.stream, slice(None), moves_special=True)[subject.stream]
    labels[0, -(labels.shape[1] // 3) :] = IGNORED
    given = {name: value for name, value in batch.items() if name != DECODER}
    returned = subject(given, labels=labels)
    scores, found = finite(returned.logits).double().where(returned.logits > -1e30, -torch.inf), float(returned.loss)
    if (auxiliary := getattr(returned, "aux_loss", None)) is not None:  # a router's, which is no fault
        found -= float(auxiliary) * getattr(subject.config.get_text_config(), "router_aux_loss_coef", 0.0)

    def ours(shift: int) -> float:
        return float(F.cross_entropy(scores[:, : scores.shape[1] - shift].flatten(0, 1), labels[:, shift:].flatten()))

    shift = int(bool(subject.is_causal and not subject.has_decoder))
    limit = NOISE_MARGIN * torch.finfo(returned.logits.dtype).eps * abs(ours(shift))
    words = f"it is {found:.6g}, and that of its logits is {ours(shift):.6g}"
    for other, cause in (
        (shift - 1, "it does not shift its labels"),
        (shift + 1, "it shifts its labels once too often"),
    ):
        words += f"; {cause}" * (other >= 0 and abs(found - ours(other)) <= limit)
    if subject.has_decoder and _sees_its_label(subject, given, labels, returned.logits):
        return Result(torch.inf, "its decoder is given each label at the position that must predict it")
    return Result(abs(found - ours(shift)) / limit, words)


def _sees_its_label(subject: ModelUnderTest, batch: Batch, labels: Tensor, logits: Tensor) -> bool:
    """The model makes its decoder's input from the labels. A label must move the next position more than its own."""
    other = subject.changed(batch | {DECODER: labels}, DECODER, (slice(None), 1), moves_special=True)[DECODER]
    moves = (finite(subject(batch, labels=other).logits) - finite(logits))[:, :3].norm(dim=(0, 2))
    return bool(moves[1] > max(moves[0], moves[2]))


def checkpointing_of(subject: ModelUnderTest, batch: Batch) -> Result:
    """With dropout on, since a block that is computed again must draw the same masks."""
    model: Any = subject.model
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    can_switch = subject.is_hugging_faces and getattr(model, "supports_gradient_checkpointing", False)
    device, recomputed = batch[subject.source].device, list[bool]()

    generators = Generators(device)

    def gradients(noise: Noise | None = None) -> dict[str, Tensor]:
        generators.put_back()
        with torch.enable_grad(), RoundingNoiseMode(model, (), noise) if noise else nullcontext():
            outputs = [output for output in outputs_of(subject(batch)).values() if output.requires_grad][:1]
            if not outputs:
                raise Untried("no output has a gradient")
            draws = torch.randn(outputs[0].shape, generator=private_generator(), device="cpu").to(outputs[0])
            (outputs[0] * draws).nan_to_num(0, 0, 0).sum().backward()
        found = {
            name: torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()
            for name, parameter in trained.items()
        }
        model.zero_grad()
        return found

    def noting() -> Any:
        return torch.nn.modules.module.register_module_forward_pre_hook(
            lambda *_: recomputed.append(in_backward_pass())
        )

    model.train()
    try:
        if can_switch and not model.is_gradient_checkpointing:
            getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
        with noting():
            theirs = gradients()
        if not any(recomputed):
            raise Untried("it does not checkpoint")
        if can_switch:
            getattr(model, "activation_checkpointing_disable", model.gradient_checkpointing_disable)()
        with without_checkpointing():
            recomputed.clear()
            with noting():
                ours = gradients()
            if any(recomputed):
                raise Untried("its checkpointing cannot be turned off")
            apart = {
                name: float((theirs.pop(name) - gradient).norm().nan_to_num(torch.inf))
                for name, gradient in ours.items()
            }
            if not any(apart.values()):
                return Result(0.0)
            with_noise = gradients(Noise(1))
    finally:
        model.eval()
    floors = {name: torch.finfo(gradient.dtype).eps * float(gradient.norm()) for name, gradient in ours.items()}
    used = {
        name: apart[name] / (NOISE_MARGIN * max(float((with_noise[name] - gradient).norm()), floors[name], 1e-30))
        for name, gradient in ours.items()
    }
    # The backward pass meets the last of them first.
    name = next((name for name in reversed(used) if used[name] > 1), max(used, key=used.__getitem__))
    share = apart[name] / (float(ours[name].norm()) or 1)
    words = f"{sum(share > 1 for share in used.values())} of {len(used)} differ"
    words += f", and that of {name!r} by {share:.2g} of its norm"
    return Result(max(used.values()), words, name.rpartition(".")[0])
