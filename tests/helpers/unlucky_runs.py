"""Runs that are killed, or whose disk fills. A test runs this file in a process of its own."""

import json
import os
import random
import resource
import signal
import sys
import time
import warnings
from pathlib import Path

import torch
from lightning.pytorch import Callback

from harness import EveryOp, Harness, examples, same_bits, seeded
from peat_lightning import PEATCallback, PlaybackRecorder, Recording
from peat_lightning.support.messages import PeatError, PeatWarning


class Reports(Callback):
    def __init__(self, pipe):
        self.pipe = pipe

    def on_train_batch_end(self, *_):
        os.write(self.pipe, b".")


def kills(folder, count=50):
    """Each child is forked from this process, which has paid for the imports once."""
    harness, chance, outcomes = Harness("lightning", folder), random.Random(0), []
    harness.fit(steps=1)
    for index in range(count):
        reading, writing = os.pipe()
        if not (child := os.fork()):
            try:
                harness.fit(PlaybackRecorder(folder / str(index), every=1), Reports(writing), steps=2000)
            finally:
                os._exit(1)
        os.close(writing)
        finished = len(os.read(reading, 1))
        if index == 0:
            refuses_a_second_writer(harness, folder / "0")
        time.sleep(chance.uniform(0, 0.08))
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
        with os.fdopen(reading, "rb") as pipe:
            finished += len(pipe.read())
        recording = Recording(folder / str(index))
        samples = [sample for sample in recording.samples() if sample.args and sample.grad_output is not None]
        outcomes.append({"finished": finished, "steps": recording.steps, "samples": len(samples)})
    harness.fit(PlaybackRecorder(folder / "0", overwrite=True), steps=1)  # the dead run's lock is gone
    return outcomes


def refuses_a_second_writer(harness, recording):
    try:
        harness.fit(PlaybackRecorder(recording, overwrite=True), steps=1)
    except PeatError as error:
        assert "another run is recording" in str(error)  # noqa: PT017
    else:
        raise AssertionError("two runs wrote one recording")


class Shrinks(EveryOp):
    """From its fourth step on, no file of this process may pass 2,000 bytes."""

    calls, limit = 0, None

    def forward(self, x):
        self.calls += 1
        if self.calls == 4 and self.limit:
            resource.setrlimit(resource.RLIMIT_FSIZE, (self.limit, resource.RLIM_INFINITY))
        return super().forward(x)


def full_disk(folder):
    outcomes = {}
    for kind in ("lightning", "transformers"):
        harness, data = Harness(kind, folder / kind), examples((4, 12, 12))
        clean, net, peat = (
            harness.fit(net=seeded(Shrinks), data=data, epochs=6).state,
            seeded(Shrinks),
            PEATCallback(every=1),
        )
        net.limit = 2000
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            state = harness.fit(
                PlaybackRecorder(folder / kind / "r", every=1), peat, net=net, data=data, epochs=6
            ).state
        resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
        recording = Recording(folder / kind / "r")
        outcomes[kind] = {
            "identical": same_bits(state, clean),
            "warnings": [str(warning.message) for warning in caught if warning.category is PeatWarning],
            "steps": sorted({sample.step for sample in recording.samples() if sample.args}),
            "scored": peat.profile["step"].nunique(),
            "stray": sum(path.stat().st_size for path in recording.path.rglob("*") if path.is_file())
            - recording.nbytes,
        }
    return outcomes


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(json.dumps({"kills": kills, "full_disk": full_disk}[sys.argv[1]](Path(sys.argv[2]))))
