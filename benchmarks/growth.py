"""How a check's time and memory grow when a model, a call or a reference's loop is ten times as large."""

import argparse
import multiprocessing

import pandas as pd
import torch
import torch.nn.functional as F

from memory import added_peak
from peat_lightning import check_kernel, check_model
from tables import show
from timing import seconds


def layers(count):
    from transformers import LlamaConfig, LlamaForCausalLM

    from zoo.model_changes import everything

    sizes = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=count, attn_implementation="eager", **sizes)).train()
    ids = torch.randint(256, (2, 32))
    return lambda: check_model(model, everything, kwargs={"input_ids": ids, "labels": ids})


def arguments(count):
    def plain(weights, gradients, momenta):
        for weight, gradient, momentum in zip(weights, gradients, momenta, strict=True):
            weight.sub_(momentum.mul_(0.9).add_(gradient), alpha=0.1)

    def fused(weights, gradients, momenta):
        torch._foreach_lerp_(momenta, torch._foreach_mul(gradients, 10.0), 0.1)
        torch._foreach_add_(weights, momenta, alpha=-0.1)

    args = tuple([torch.randn(64, 64) for _ in range(count // 3)] for _ in range(3))
    return lambda: check_kernel(fused, reference=plain, args=args, vary=False, backward=False)


def inputs_with_gradients(count):
    def plain(parts):
        return sum(F.silu(part) for part in parts)

    args = ([torch.randn(64, 64, requires_grad=True) for _ in range(count)],)
    return lambda: check_kernel(lambda parts: F.silu(torch.stack(parts)).sum(0), reference=plain, args=args, vary=False)


def _scan(count, reference):
    def kernel(x, decay):
        state, states = torch.zeros_like(x[:, 0]), []
        for step, factor in zip(x.unbind(1), decay.unbind(1), strict=True):
            states.append(state := torch.addcmul(step, state, factor))
        return torch.stack(states, 1)

    args = torch.randn(4, count, 64).requires_grad_(), torch.rand(4, count, 64).requires_grad_()
    return lambda: check_kernel(kernel, reference=reference, args=args, vary=False)


def loop_that_stacks(count):
    def plain(x, decay):
        state, states = torch.zeros_like(x[:, 0]), []
        for step in range(x.shape[1]):
            states.append(state := decay[:, step] * state + x[:, step])
        return torch.stack(states, 1)

    return _scan(count, plain)


def loop_that_writes(count):
    def plain(x, decay):
        state, states = torch.zeros_like(x[:, 0]), torch.zeros_like(x)
        for step in range(x.shape[1]):
            states[:, step] = state = decay[:, step] * state + x[:, step]
        return states

    return _scan(count, plain)


#: Each with its usual size.
WORKS = {layers: 6, arguments: 60, inputs_with_gradients: 20, loop_that_stacks: 64, loop_that_writes: 64}


def measured(work, count):
    torch.manual_seed(0)
    work(3)()  # for the imports
    check, verdicts = work(count), []
    with added_peak("cpu") as added:
        taken = seconds(lambda: verdicts.append(check()))
    return taken, added(), verdicts[0].status


def table(works=tuple(WORKS)):
    rows = []
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for work in works:
            usual, large = (pool.apply(measured, (work, WORKS[work] * factor)) for factor in (1, 10))
            rows.append(
                {
                    "what grows": f"{work.__name__.replace('_', ' ')}, from {WORKS[work]} to {10 * WORKS[work]}",
                    "status": large[2],
                    "seconds": f"{usual[0]:.1f} to {large[0]:.1f}",
                    "time": f"{large[0] / usual[0]:.1f}x",
                    "added MiB": f"{usual[1] / 2**20:.0f} to {large[1] / 2**20:.0f}",
                    "memory": f"{large[1] / usual[1]:.1f}x",
                    "target": "10x",
                }
            )
    return pd.DataFrame(rows)


def main():
    names = {work.__name__: work for work in WORKS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--works", nargs="+", choices=names, default=list(names))
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    show({"At ten times the size": table([names[name] for name in options.works])}, as_json=options.json)


if __name__ == "__main__":
    main()
