"""What the callbacks cost a training step, as a ratio to plain steps that are interleaved in the same run."""

import argparse
import contextlib
import copy
import logging
import statistics
import sys
import tempfile
import time
import warnings
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import lightning as L
import pandas as pd
import peft
import torch
import torch.nn.functional as F
from peat_lightning.recipes import cnns, ner, resnet, t5

import peers
import workloads
from peat_lightning import Fault, PEATCallback, PlaybackRecorder, Recording
from tables import show
from timing import spread

NEVER = 10**9
WARM_UP = 2


class Task(L.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model.train()

    def training_step(self, batch):
        return self.model(**batch).loss if isinstance(batch, dict) else F.cross_entropy(self.model(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], lr=1e-4, fused=True)


def workload(name, args):
    """A model, its first layer's name, and real batches."""
    flags = ["--out", tempfile.mkdtemp(), "--limit", "320"]
    if name == "ResNet-18":
        loader, _, classes = resnet.loaders(
            resnet.parse(flags + (["--data", str(args.data / "cifar10")] if args.data else []))
        )
        return cnns.build("resnet18", classes), "model.conv1", list(loader)
    parsed = t5.parse(flags + (["--data", str(args.data / "conll2003")] if args.data else []))
    parts = ner.trainer_arguments(parsed, read_last_sub_token=False)
    batches = [dict(parts["data_collator"](parts["train_dataset"][start : start + 16])) for start in range(0, 160, 16)]
    return parts["model"], "block.0.*.q", batches


class Turns(L.Callback):
    """Gives each contender's callbacks every n-th step of one run, and times the steps."""

    def __init__(self, contenders):
        self.contenders, self.times = contenders, {name: [] for name in contenders}
        self.order = cycle(contenders)

    def tell(self, callbacks, event, *args):
        for callback in callbacks:
            getattr(callback, event)(*args)

    def on_train_start(self, trainer, module):
        for callbacks in self.contenders.values():
            trainer.callbacks += callbacks  # they look for each other there
            self.tell(callbacks, "on_train_start", trainer, module)
            del trainer.callbacks[len(trainer.callbacks) - len(callbacks) :]

    def on_train_batch_start(self, *args):
        self.name, self.start = next(self.order), self.now()
        self.tell(self.contenders[self.name], "on_train_batch_start", *args)

    def on_train_batch_end(self, *args):
        self.tell(self.contenders[self.name], "on_train_batch_end", *args)
        self.times[self.name].append(self.now() - self.start)

    def now(self):
        if torch.accelerator.is_available():
            torch.accelerator.synchronize()
        return time.perf_counter()


def fit(model, batches, callbacks, folder, args):
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    accelerator = torch.device(args.device).type if args.device else "auto"
    trainer = L.Trainer(
        max_epochs=1, callbacks=callbacks, default_root_dir=folder, accelerator=accelerator, devices=1, **quiet
    )
    trainer.fit(
        Task(copy.deepcopy(model)),
        torch.utils.data.DataLoader(batches, batch_size=None, collate_fn=lambda batch: batch),
    )


def ratios(model, batches, contenders, rounds, folder, args, plain_seconds):
    """Every contender meets the same batch in a round."""
    turns = Turns({"plain": [], **contenders})
    fit(
        model, [batch for batch in islice(cycle(batches), WARM_UP + rounds) for _ in turns.times], [turns], folder, args
    )
    plain = turns.times.pop("plain")
    plain_seconds += plain[WARM_UP:]
    return {name: [a / b for a, b in zip(times, plain, strict=True)][WARM_UP:] for name, times in turns.times.items()}


def if_installed(name, build):
    try:
        return {name: [build()]}
    except ImportError as error:
        print(f"{name} is left out: {error}", file=sys.stderr)
        return {}


def measure(name, args, folder):
    model, first, batches = workload(name, args)
    plain_seconds = []
    run = partial(ratios, model, batches, folder=folder, args=args, plain_seconds=plain_seconds)

    def unobserved(*faults):
        return PEATCallback(faults, every=NEVER)

    light = {
        "both callbacks, idle": [unobserved(), PlaybackRecorder(folder / "idle", every=NEVER)],
        "RV in one layer": [unobserved(Fault("rv", layers=first))],
        **(if_installed("pytorchfi, one layer", peers.PyTorchFI) if name == "ResNet-18" else {}),
        **{
            f"RV in every layer, {phase}": [unobserved(Fault("rv", phase=phase))]
            for phase in ("fwd", "input_grad", "weight_grad")
        },
    }
    heavy = {
        "a recorded step": [PlaybackRecorder(folder / "recorded", every=1, max_bytes="1TiB")],
        "hooks, clones and torch.save": [peers.TorchSave(folder / "saved")],
        "an observed step, both callbacks": [
            PEATCallback(every=1),
            PlaybackRecorder(folder / "both", every=1, max_bytes="1TiB"),
        ],
    }
    found = run(light, args.rounds) | run(heavy, max(args.rounds // 3, 1))
    if probe := if_installed("mindstudio-probe's dump", partial(peers.MindStudioProbe, folder / "probe")):
        found |= probe_ratios(model, batches, probe, folder, args)
    observed, idle = found["an observed step, both callbacks"], statistics.median(found["both callbacks, idle"])
    found["1,000 steps, from 10 observed and 990 idle"] = [(10 * ratio + 990 * idle) / 1000 for ratio in observed]
    if args.long_run:
        found["1,000 steps, timed whole"] = [long_run(model, batches, folder, args)]
    table = {row: spread(values) for row, values in found.items()}
    recorded, plain = Recording(folder / "recorded"), statistics.median(plain_seconds)
    megabytes, added = (
        recorded.nbytes / len(recorded.steps) / 1e6,
        plain * (statistics.median(found["a recorded step"]) - 1),
    )
    table |= {
        "a plain step": f"{plain:.2f} s",
        "a recorded step's bytes": f"{megabytes:.0f} MB, at {megabytes / added:.0f} MB/s",
    }
    return table | (
        {"bytes with LoRA, to torch.save's": lora_bytes(model, batches, folder, args)} if name == "T5-small" else {}
    )


def probe_ratios(model, batches, probe, folder, args):
    """Its hooks stay on the model and slow the plain steps too, so those are timed in a run of their own."""
    plain, dumped = Turns({"plain": []}), Turns(probe)
    for turns in (plain, dumped):
        fit(model, batches[:4], [turns], folder, args)
    return {
        name: [a / b for a, b in zip(times, plain.times["plain"], strict=True)][1:]
        for name, times in dumped.times.items()
    }


class Clock(L.Callback):
    def __init__(self):
        self.ticks = []

    def on_train_batch_end(self, *_):
        self.ticks.append(time.perf_counter())


def long_run(model, batches, folder, args):
    """Both callbacks at their defaults, in 1,000 steps. The baseline is 50 plain steps before and 50 after."""

    def timed(steps, *callbacks):
        clock, start = Clock(), time.perf_counter()
        fit(model, list(islice(cycle(batches), steps)), [*callbacks, clock], folder, args)
        return (clock.ticks[-1] - start) / steps if callbacks else (clock.ticks[-1] - clock.ticks[9]) / (steps - 10)

    before, ours, after = timed(60), timed(1000, PEATCallback(), PlaybackRecorder(folder / "long")), timed(60)
    return 2 * ours / (before + after)


def lora_bytes(model, batches, folder, args):
    adapted = peft.get_peft_model(
        copy.deepcopy(model), peft.LoraConfig(r=8, target_modules=["q", "v"], task_type="TOKEN_CLS")
    )
    fit(adapted, batches, [PlaybackRecorder(folder / "lora"), peers.TorchSave(folder / "lora-saved")], folder, args)
    saved = sum(path.stat().st_size for path in (folder / "lora-saved").iterdir())
    return f"{Recording(folder / 'lora').nbytes / saved:.2f}x"


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog=peers.__doc__)
    workloads.add_flags(parser)
    parser.add_argument("--models", nargs="+", choices=["ResNet-18", "T5-small"], default=["ResNet-18", "T5-small"])
    parser.add_argument("--rounds", type=int, default=16)
    parser.add_argument("--long-run", action="store_true", help="also train 1,000 steps")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    for name in ("peat_lightning", "lightning.pytorch"):
        logging.getLogger(name).setLevel(logging.WARNING)
    columns = {}
    for name in args.models:
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
            columns[name] = measure(name, args, Path(folder))
    show({"Cost, to a plain step's": pd.DataFrame(columns).fillna("-").reset_index(names="what")}, as_json=args.json)


if __name__ == "__main__":
    main()
