"""What a check costs at real sizes: its time in plain steps, and the peak memory that it adds. Each has a process."""

import argparse
import multiprocessing
import statistics

import pandas as pd
import torch
import torch.nn.functional as F

from memory import added_peak
from peat_lightning import check_kernel
from tables import show
from timing import seconds
from zoo.parts import in_fp32

WIDTH, VOCABULARY, HEADS = 576, 49_152, 9


def linear_cross_entropy(hidden, weight, labels):
    return F.cross_entropy(F.linear(hidden, weight).float(), labels)


class FusedLinearCrossEntropy(torch.autograd.Function):
    """As Liger's: a chunk of logits at a time, and the gradients in the forward pass."""

    @staticmethod
    def forward(ctx, hidden, weight, labels):
        loss, d_hidden, d_weight = 0, torch.empty_like(hidden), torch.zeros_like(weight, dtype=torch.float32)
        for rows in torch.arange(len(hidden), device=hidden.device).split(256):
            logits = (hidden[rows] @ weight.T).float()
            log_sum, places = logits.logsumexp(1), (torch.arange(len(rows), device=rows.device), labels[rows])
            loss += (log_sum - logits[places]).sum()
            d_logits = logits.sub_(log_sum[:, None]).exp_()
            d_logits[places] -= 1
            d_hidden[rows] = d_logits.to(weight.dtype) @ weight
            d_weight.addmm_(d_logits.T, hidden[rows].float())
        ctx.save_for_backward(d_hidden, d_weight)
        return loss / len(hidden)

    @staticmethod
    def backward(ctx, gradient):
        d_hidden, d_weight = ctx.saved_tensors
        return *((part * (gradient / len(d_hidden))).to(d_hidden.dtype) for part in (d_hidden, d_weight)), None


def linear(rows, new):
    return F.linear, F.linear, {"op": "linear"}, (new(rows, WIDTH), new(VOCABULARY, WIDTH, scale=0.04))


def fused_loss(rows, new):
    hidden, weight = linear(rows, new)[-1]
    args = hidden, weight, torch.randint(VOCABULARY, (rows,), device=hidden.device)
    return linear_cross_entropy, FusedLinearCrossEntropy, {"reference": linear_cross_entropy}, args


def attention(rows, new):
    function = F.scaled_dot_product_attention
    return function, function, {"op": function.__name__}, tuple(new(1, HEADS, rows, 64) for _ in range(3))


def attention_in_fp32(rows, new):
    """PyTorch's own kernel for the CPU is imprecise in bf16 at this length, so its check also looks for the cause."""
    plain, _, truth, args = attention(rows, new)
    return plain, in_fp32(plain), truth, args


WORKS = {work.__name__: (work, 1024) for work in (linear, fused_loss)}
WORKS |= {work.__name__: (work, 4096) for work in (attention, attention_in_fp32)}


def row_for(work, rows, dtype, device):
    def new(*shape, scale=1.0):
        return (torch.randn(shape, device=device) * scale).to(getattr(torch, dtype)).requires_grad_()

    torch.manual_seed(0)
    plain, kernel, truth, args = WORKS[work][0](rows, new)
    leaves, incoming = [arg for arg in args if arg.requires_grad], torch.randn_like(plain(*args))

    def step():
        torch.autograd.grad(plain(*args), leaves, incoming)

    with added_peak(device) as own:
        steps = [seconds(step) for _ in range(3)][1:]
    verdicts = []
    with added_peak(device) as added:
        taken = seconds(lambda: verdicts.append(check_kernel(kernel, args=args, vary=False, **truth)))
    plain_step = statistics.median([*steps, seconds(step)])
    size = 2 * (incoming.nbytes + sum(leaf.nbytes for leaf in leaves))
    return {
        "work": work,
        "rows": rows,
        "dtype": dtype,
        "status": verdicts[0].status,
        "seconds": f"{taken:.1f}",
        "plain steps": f"{taken / plain_step:.1f}",
        "added GiB": f"{added() / 2**30:.2f}",
        "call sizes": f"{added() / size:.1f}",
        "plain steps' added peaks": f"{added() / own():.1f}",
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--works", nargs="+", choices=WORKS, default=list(WORKS))
    parser.add_argument("--rows", nargs="+", type=int, help="default: 1,024, or 4,096 tokens of attention")
    parser.add_argument("--dtype", nargs="+", default=["float32"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    jobs = [(w, n, d) for w in options.works for d in options.dtype for n in options.rows or [WORKS[w][1]]]
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        rows = [pool.apply(row_for, (*job, options.device)) for job in jobs]
    show({"The cost of a check": pd.DataFrame(rows)}, as_json=options.json)


if __name__ == "__main__":
    main()
