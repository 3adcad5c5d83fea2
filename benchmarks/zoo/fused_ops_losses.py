"""Losses, and an optimizer's step."""

from functools import partial

import torch
import torch.nn.functional as F

from zoo.fused_ops_parts import FusedOp, by_hand, in_fp32

SMOOTHING, BETA = 0.1, 0.1
as_loss = partial(in_fp32, result=torch.float32)
loss_by_hand = partial(by_hand, result=torch.float32)


def picked(values, labels):
    return values.gather(-1, labels.clamp(min=0)[..., None])[..., 0]


def smoothed_loss(logits, labels, counted=None):
    kept = labels != -100
    losses = logits.logsumexp(-1) - (1 - SMOOTHING) * picked(logits, labels) - SMOOTHING * logits.mean(-1)
    return (losses * kept).sum() / (counted or kept.sum())


def smoothed_backward(logits, labels, grad, spread=SMOOTHING):
    kept = labels != -100
    target = F.one_hot(labels.clamp(min=0), logits.shape[-1]) * (1 - SMOOTHING) + spread / logits.shape[-1]
    return ((logits.softmax(-1) - target) * (kept * grad / kept.sum())[:, None],)


def linear_loss(hidden, head, labels):
    return F.cross_entropy(F.linear(hidden, head).float(), labels, reduction="none")


def linear_loss_online(hidden, head, labels, blocks=slice(None)):
    """Never holds all logits: the log of the sum grows a block of the vocabulary at a time."""
    total = torch.full(labels.shape, -torch.inf, device=labels.device)
    for block in head.chunk(16)[blocks]:
        total = torch.logaddexp(total, (hidden @ block.T).logsumexp(-1))
    return (total - (hidden * head[labels.clamp(min=0)]).sum(-1)) * (labels != -100)


def linear_loss_backward(hidden, head, labels, grad, tokens=slice(None), total=torch.float32):
    weights = grad[tokens] * (labels != -100)
    d_logits = ((hidden @ head.T).softmax(-1) - F.one_hot(labels.clamp(min=0), len(head))) * weights[:, None]
    d_head = torch.zeros_like(head)
    for rows, grads in zip(hidden.split(2), d_logits.split(2), strict=True):
        d_head = (d_head + grads.T @ rows).to(total).float()
    return d_logits @ head, d_head


def distillation(student, teacher, temperature=2.0):
    logs = [F.log_softmax(x.float() / temperature, -1) for x in (student, teacher)]
    return F.kl_div(*logs, log_target=True, reduction="batchmean") * temperature**2


def distillation_by_sums(student, teacher):
    student, teacher = student / 2, teacher / 2
    gap = (teacher.softmax(-1) * (teacher - student)).sum(-1)
    return 4 * (gap - teacher.logsumexp(-1) + student.logsumexp(-1)).mean()


def distillation_backward(student, teacher, grad, factor=2):
    return (((student / 2).softmax(-1) - (teacher / 2).softmax(-1)) * (factor * grad / len(student)),)


def preference(logits, teacher, labels):
    """DPO, with each pair of neighbouring stretches of four tokens as chosen and rejected."""
    gains = picked(logits.float().log_softmax(-1) - teacher.float().log_softmax(-1), labels) * (labels != -100)
    chosen, rejected = gains.view(-1, 2, 4).sum(-1).unbind(1)
    return -F.logsigmoid(BETA * (chosen - rejected))


def preference_by_softplus(logits, teacher, labels, masked=True):
    gains = picked(logits - teacher, labels) - logits.logsumexp(-1) + teacher.logsumexp(-1)
    gains = gains.where(labels != -100, 0) if masked else gains
    return F.softplus(gains.view(-1, 8) @ gains.new_tensor([-BETA] * 4 + [BETA] * 4))


def preference_by_cross_entropy(logits, teacher, labels):
    ours, theirs = (F.cross_entropy(x, labels, reduction="none").view(-1, 2, 4).sum(-1) for x in (logits, teacher))
    return F.cross_entropy(BETA * (theirs - ours), labels.new_zeros(len(ours)), reduction="none")


RATE, DECAY, BETAS, EPS, STEPS = 0.01, 0.1, (0.9, 0.95), 1e-8, (500, 2)


def adamw(*tensors):
    """PyTorch's own step, on two parameters that have had different numbers of steps."""
    parameters, grads, means, squares = (list(tensors[i : i + 2]) for i in range(0, 8, 2))
    steps = [torch.tensor(step - 1.0) for step in STEPS]
    options = {"beta1": BETAS[0], "beta2": BETAS[1], "lr": RATE, "weight_decay": DECAY, "eps": EPS}
    torch.optim._functional.adamw(
        parameters, grads, means, squares, [], steps, foreach=True, amsgrad=False, maximize=False, **options
    )


def fused_adamw(*tensors, steps=STEPS, folded=False, decay=DECAY, under_root=0.0):
    for i, step in enumerate(steps):
        parameter, grad, mean, square = (tensor.float() for tensor in tensors[i::2])
        mean = BETAS[0] * mean + (1 - BETAS[0]) * grad
        square = BETAS[1] * square + (1 - BETAS[1]) * grad * grad
        first, second = (1 - beta**step for beta in BETAS)
        if folded:
            update = second**0.5 / first * mean / (square.sqrt() + EPS * second**0.5)
        else:
            update = mean / first / ((square / second + under_root).sqrt() + EPS)
        for index, value in ((i, parameter - RATE * (update + decay * parameter)), (i + 4, mean), (i + 6, square)):
            tensors[index].copy_(value)


LOSSES = {
    "smoothed cross-entropy": FusedOp(
        lambda logits, labels: F.cross_entropy(logits.float(), labels, label_smoothing=SMOOTHING),
        {"by hand": loss_by_hand(smoothed_loss, smoothed_backward), "by logsumexp": as_loss(smoothed_loss)},
        {
            "mean counts ignored tokens": as_loss(lambda logits, labels: smoothed_loss(logits, labels, len(labels))),
            "backward does not smooth": loss_by_hand(smoothed_loss, partial(smoothed_backward, spread=0)),
        },
        "logits* labels",
        "loss_scale",
    ),
    "linear cross-entropy": FusedOp(
        linear_loss,
        {"by hand": loss_by_hand(linear_loss, linear_loss_backward), "online": as_loss(linear_loss_online)},
        {
            "first token's dO": loss_by_hand(linear_loss, partial(linear_loss_backward, tokens=slice(1))),
            "dW summed in bf16": loss_by_hand(linear_loss, partial(linear_loss_backward, total=torch.bfloat16)),
            "skips the last block": as_loss(partial(linear_loss_online, blocks=slice(-1))),
        },
        "hidden* head* labels",
    ),
    "distillation": FusedOp(
        distillation,
        {"by hand": loss_by_hand(distillation, distillation_backward), "by sums": as_loss(distillation_by_sums)},
        {
            "backward lacks the temperature": loss_by_hand(distillation, partial(distillation_backward, factor=4)),
            "reversed": as_loss(lambda student, teacher: distillation(teacher, student)),
        },
        "logits* teacher",
        "loss_scale",
    ),
    "DPO": FusedOp(
        preference,
        {"by softplus": as_loss(preference_by_softplus), "by cross-entropy": as_loss(preference_by_cross_entropy)},
        {"counts ignored tokens": as_loss(partial(preference_by_softplus, masked=False))},
        "logits* teacher labels",
    ),
    "AdamW on lists": FusedOp(
        adamw,
        {"fused": fused_adamw, "corrections folded": partial(fused_adamw, folded=True)},
        {
            "one step count for all": partial(fused_adamw, steps=(500, 500)),
            "no weight decay": partial(fused_adamw, decay=0),
            "eps under the root": partial(fused_adamw, under_root=EPS),
        },
        "projection norm_weight d_projection| d_norm_weight| mean_0| mean_1| square_0| square_1|",
    ),
}
