"""Algorithm 1 as the paper writes it: dense, slow, and with torch alone. Only the random draws are the product's."""

import math

import torch
import torch.nn.functional as F

from peat_lightning.faults.strike import Strike, derive_seed

WEIGHT_POSITION = {"batch_norm": 3, "layer_norm": 2, "rms_norm": 2, "group_norm": 2}
OUTPUTS = {"fwd": "O", "input_grad": "dA", "weight_grad": "dW"}
SITES = [
    ("fwd", "activation"),
    ("fwd", "weight"),
    ("input_grad", "grad_output"),
    ("input_grad", "weight"),
    ("weight_grad", "grad_output"),
    ("weight_grad", "activation"),
]


def kernels(sample, operands, phases, dtype=torch.float32, rounding=lambda tensor: tensor):
    position = WEIGHT_POSITION.get(sample.op, 1)
    device = operands["activation"].device
    args = list(sample.args)
    args[0], args[position] = operands["activation"], operands["weight"]
    for index, arg in enumerate(args):
        if isinstance(arg, torch.Tensor):
            is_statistic = sample.op == "batch_norm" and index in (1, 2)
            args[index] = (arg.clone() if is_statistic else rounding(arg)).to(device, dtype).detach()
    leaves = {"input_grad": args[0], "weight_grad": args[position]}
    leaves = {phase: leaf.requires_grad_() for phase, leaf in leaves.items() if phase in phases and leaf is not None}
    output = getattr(F, sample.op)(*args)
    results = {"fwd": output.detach()} if "fwd" in phases else {}
    if leaves:
        gradients = torch.autograd.grad(output, list(leaves.values()), rounding(operands["grad_output"]).to(dtype))
        results |= dict(zip(leaves, gradients, strict=True))
    return {phase: rounding(result) for phase, result in results.items()}


def scores(result, golden):
    error = (result - golden).abs().flatten()
    top = torch.topk(error, math.ceil(error.numel() / 10), sorted=False).values
    return [value.item() for value in (error.max(), error.mean(), top.mean(), error.var(correction=0))]


def literal_playback(samples, errors=("fp64", "fp16", "rv", "rz"), *, num_pos=1, trials=1, seed=0, device="cpu"):
    """{(layer, step, error, phase, operand, trial): [max, mean, top10, variance]}"""
    table = {}
    for sample in samples:
        weight = sample.args[WEIGHT_POSITION.get(sample.op, 1)]
        clean = {"activation": sample.args[0], "weight": weight, "grad_output": sample.grad_output}
        clean = {name: None if tensor is None else tensor.to(device) for name, tensor in clean.items()}
        golden = kernels(sample, clean, OUTPUTS)
        for error in errors:
            if error in ("fp64", "fp16"):
                options = {"dtype": torch.float64} if error == "fp64" else {"rounding": lambda t: t.half().float()}
                for phase, result in kernels(sample, clean, OUTPUTS, **options).items():
                    table[sample.layer, sample.step, error, phase, None, 0] = scores(result, golden[phase])
                continue
            for phase, operand in SITES:
                for trial in range(trials) if phase in golden and clean[operand] is not None else ():
                    where = {"step": sample.step, "layer": sample.layer, "rank": 0, "site": (error, phase, operand)}
                    strike = Strike(error, phase, operand, num_pos, seed=derive_seed(seed, **where, draw=trial))
                    result = kernels(sample, clean | {operand: strike.corrupt(clean[operand])}, [phase])[phase]
                    table[sample.layer, sample.step, error, phase, operand, trial] = scores(result, golden[phase])
    return table
