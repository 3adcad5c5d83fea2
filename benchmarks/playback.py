"""How fast playback and scoring are beside the literal Algorithm 1, and how they grow with the steps."""

import argparse
import json
import resource
import subprocess
import sys
from functools import partial
from pathlib import Path

import pandas as pd
import torch
import torch.nn.functional as F

from peat_lightning import Recording, check_kernel, playback
from peat_lightning.profiler.scores import score
from tables import show
from timing import seconds, speedup

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from literal import literal_playback, scores

#: The first and the last block, for the rows in which the literal algorithm would take many minutes.
SOME_LAYERS = {"ResNet-18": ["layer1.0", "layer4.1"], "T5-small": ["block.0.layer.0", "block.5.layer.1"]}
CHECKED_OP = {"ResNet-18": "conv2d", "T5-small": "linear"}


def against_literal(recording, args, rounds, layers=None, **options):
    step = recording.steps[-1]
    ours = partial(playback, recording, layers=layers, steps=step, device=args.device, **options)
    ours()
    return speedup(
        lambda: literal_playback(recording.samples(layers, steps=step), device=args.device or "cpu", **options),
        ours,
        rounds,
    )


def scoring(args):
    result, golden = torch.randn(2, 10**7, device=args.device)
    assert torch.allclose(*(torch.tensor(list(f(result, golden))) for f in (score, scores)), rtol=1e-5)
    return speedup(partial(scores, result, golden), partial(score, result, golden), rounds=9)


def run_alone(job, model, path, steps, device):
    """In a process of its own, so that the peak memory is this job's."""
    recording, op = Recording(path), CHECKED_OP[model]
    options = {"layers": SOME_LAYERS[model], "steps": recording.steps[-steps:], "device": device}
    work = (
        partial(playback, recording) if job == "playback" else partial(check_kernel, getattr(F, op), recording, op=op)
    )
    playback(recording, **options | {"layers": recording.layers[0], "steps": recording.steps[0]})
    print(json.dumps([seconds(partial(work, **options)), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss]))


def growth(job, model, path, args):
    def measured(steps):
        command = [sys.executable, __file__, "--alone", json.dumps([job, model, str(path), steps, args.device])]
        return json.loads(subprocess.run(command, capture_output=True, text=True, check=True).stdout)

    time, memory = (ten / one for one, ten in zip(measured(1), measured(10), strict=True))
    return f"{time:.1f}x the time, {memory:.2f}x the memory"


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
            "with 32 trials, faster by": against_literal(recording, args, 2, layers, errors=("rv", "rz"), trials=32),
            **{
                f"{job} on ten times the steps": growth(job, model, recording.path, args)
                for job in ("playback", "check")
            },
        }
    tables = {"Playback": pd.DataFrame(columns).reset_index(names="what")}
    return show(tables | {"Scores of 10^7 elements": pd.DataFrame({"faster by": [scoring(args)]})}, as_json=args.json)


if __name__ == "__main__":
    main()
