"""How fast playback and scoring are beside the literal Algorithm 1, and how they grow with the steps.

With one trial, the dense passes that the literal algorithm makes too take over half of the time. The scores run on one
core, and mostly gather the candidates for the top tenth and sum in FP64. Peak memory is read from Linux's `/proc`.
"""

import argparse
import json
import statistics
import subprocess
import sys
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F

from memory import peak_memory
from peat_lightning import Recording, check_kernel, playback
from peat_lightning.profiler.scores import score
from tables import show
from timing import seconds, spread

sys.path.append(str(Path(__file__).parents[1] / "tests/helpers"))
from literal import literal_playback, scores

#: The first and the last block, for the rows in which the literal algorithm would take many minutes.
SOME_LAYERS = {"ResNet-18": ["layer1.0", "layer4.1"], "T5-small": ["block.0.layer.0", "block.5.layer.1"]}
CHECKED_OP = {"ResNet-18": "conv2d", "T5-small": "linear"}


def against_literal(recording, args, rounds, layers=None, **options):
    """Each round takes another step, from the last one back."""

    def literal(step):
        literal_playback(recording.samples(layers, steps=step), device=args.device or "cpu", **options)

    def ours(step):
        playback(recording, layers=layers, steps=step, device=args.device, **options)

    ours(recording.steps[0])
    steps = islice(cycle(reversed(recording.steps)), rounds)
    return spread([seconds(partial(literal, step)) / seconds(partial(ours, step)) for step in steps])


def scoring(args):
    result, golden = torch.randn(2, 10**7, device=args.device)
    assert torch.allclose(*(torch.tensor(list(f(result, golden))) for f in (score, scores)), rtol=1e-5)
    return spread(
        [seconds(partial(scores, result, golden)) / seconds(partial(score, result, golden)) for _ in range(24)]
    )


def run_alone(job, model, path, steps, device):
    """In a process of its own, so that the peak memory is this job's."""
    recording, op = Recording(path), CHECKED_OP[model]
    options = {"layers": SOME_LAYERS[model], "steps": steps, "device": device}
    work = (
        partial(playback, recording) if job == "playback" else partial(check_kernel, getattr(F, op), recording, op=op)
    )
    playback(recording, **options | {"layers": recording.layers[0], "steps": recording.steps[0]})
    print(json.dumps([seconds(partial(work, **options)), peak_memory()]))


def typical_step(recording, layers):
    """Batches of text differ in length, so the single step is the one nearest to their mean size."""
    sizes = {
        step: sum(sample.args[0].numel() for sample in recording.samples(layers, steps=step))
        for step in recording.steps
    }
    return min(sizes, key=lambda step: abs(sizes[step] - statistics.mean(sizes.values())))


def growth(job, model, recording, args):
    def measured(steps):
        command = [
            sys.executable,
            __file__,
            "--alone",
            json.dumps([job, model, str(recording.path), steps, args.device]),
        ]
        return np.array(json.loads(subprocess.run(command, capture_output=True, text=True, check=True).stdout))

    one, ten = typical_step(recording, SOME_LAYERS[model]), recording.steps[-10:]
    time, memory = zip(*(measured(ten) / measured(one) for _ in range(args.rounds)), strict=True)
    return {
        f"{job} on ten times the steps, {what}": spread(ratios) for what, ratios in (("time", time), ("memory", memory))
    }


def main():
    if sys.argv[1:2] == ["--alone"]:
        return run_alone(*json.loads(sys.argv[2]))
    import workloads  # it imports both trainers, which would hide a job's own memory

    parser = argparse.ArgumentParser(description=__doc__)
    workloads.add_flags(parser)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    columns = {}
    for model, layers in SOME_LAYERS.items():
        recording = Recording(workloads.recording(model, args))
        columns[model] = {
            "playback, faster by": against_literal(recording, args, args.rounds),
            "with 32 trials, faster by": against_literal(
                recording, args, min(args.rounds, 3), layers, errors=("rv", "rz"), trials=32
            ),
            **growth("playback", model, recording, args),
            **growth("check", model, recording, args),
        }
    tables = {"Playback": pd.DataFrame(columns).reset_index(names="what")}
    return show(tables | {"Scores of 10^7 elements": pd.DataFrame({"faster by": [scoring(args)]})}, as_json=args.json)


if __name__ == "__main__":
    main()
