"""What the callbacks cost a training step, as a ratio to plain steps that are interleaved in the same run.

`docs/figures.md` says where the time goes. The peers need `pip install pytorchfi mindstudio-probe`.
"""

import argparse
import contextlib
import copy
import logging
import statistics
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import pandas as pd
import peft
from peat_lightning.recipes import cnns, ner, resnet, t5

import peers
import workloads
from peat_lightning import Fault, PEATCallback, PlaybackRecorder, Recording
from tables import show
from timing import spread
from turns import Bench

NEVER = 10**9


def bench_for(name, args, folder):
    flags = ["--out", str(folder / "recipe"), "--limit", "320"]
    if name == "ResNet-18":
        loader, _, classes = resnet.loaders(
            resnet.parse(flags + (["--data", str(args.data / "cifar10")] if args.data else []))
        )
        return Bench(cnns.build("resnet18", classes), "model.conv1", list(loader), folder, args.device)
    parsed = t5.parse(flags + (["--data", str(args.data / "conll2003")] if args.data else []))
    parts = ner.trainer_arguments(parsed, read_last_sub_token=False)
    batches = [dict(parts["data_collator"](parts["train_dataset"][start : start + 16])) for start in range(0, 160, 16)]
    return Bench(parts["model"], "block.0.*.q", batches, folder, args.device)


def if_installed(name, build):
    try:
        return {name: [build()]}
    except ImportError as error:
        print(f"{name} is left out: {error}", file=sys.stderr)
        return {}


def faults(bench, rounds):
    def unobserved(*faults):
        return PEATCallback(faults, every=NEVER)

    idle, has_convolutions = "both callbacks, idle", bench.first_layer == "model.conv1"
    contenders = {
        "no callback again, which shows the noise": [],
        idle: [unobserved(), PlaybackRecorder(bench.folder / "idle", every=NEVER)],
        "RV in one layer": [unobserved(Fault("rv", layers=bench.first_layer))],
        **(if_installed("pytorchfi, one layer", peers.PyTorchFI) if has_convolutions else {}),
        **{
            f"RV in every layer, {phase}": [unobserved(Fault("rv", phase=phase))]
            for phase in ("fwd", "input_grad", "weight_grad")
        },
    }
    turns = bench.take_turns({"plain": [], **contenders}, rounds)
    return {
        "a plain step": f"{statistics.median(turns.seconds('plain')):.2f} s",
        "idle, the time in their hooks": f"{1e3 * statistics.median(turns.times_in_hooks[idle]):.2f} ms",
        **{name: spread(turns.ratios(name)) for name in contenders},
    }


def recording(bench, rounds):
    ours, theirs = "a recorded step", "hooks, clones and torch.save"
    recorder = PlaybackRecorder(bench.folder / "recorded", every=1, max_bytes="1TiB")
    turns = bench.take_turns({"plain": [], ours: [recorder], theirs: [peers.TorchSave(bench.folder / "saved")]}, rounds)
    recorded = Recording(bench.folder / "recorded")
    stored, added = recorded.nbytes / len(recorded.steps), statistics.median(turns.ratios(ours)) - 1
    rate = stored / (added * statistics.median(turns.seconds("plain")))
    return {
        ours: spread(turns.ratios(ours)),
        theirs: spread(turns.ratios(theirs)),
        "a recorded step, to torch.save's": spread(turns.ratios(ours, theirs)),
        "a recorded step's bytes": f"{stored / 1e6:.0f} MB, at {rate / 1e6:.0f} MB/s",
        "bytes, to torch.save's": bytes_ratio(bench.folder / "recorded", bench.folder / "saved"),
    }


def bytes_ratio(ours, theirs):
    return f"{Recording(ours).nbytes / sum(path.stat().st_size for path in theirs.iterdir()):.2f}x"


def probe(bench, rounds):
    """Its hooks stay on the model and slow the plain steps too, so those are timed in a run of their own."""
    name = "mindstudio-probe's dump"
    if not (contender := if_installed(name, partial(peers.MindStudioProbe, bench.folder / "probe"))):
        return {}
    plain, dumped = (bench.take_turns(alone, min(rounds, 4)) for alone in ({"plain": []}, contender))
    return {name: spread([a / b for a, b in zip(dumped.seconds(name), plain.seconds("plain"), strict=True)])}


def lora(bench, rounds):
    if not hasattr(bench.model, "config"):
        return {}
    settings = peft.LoraConfig(r=8, target_modules=["q", "v"], task_type="TOKEN_CLS")
    ours, theirs = bench.folder / "lora", bench.folder / "lora-saved"
    adapted = peft.get_peft_model(copy.deepcopy(bench.model), settings)
    bench.fit([PlaybackRecorder(ours), peers.TorchSave(theirs)], 10, model=adapted)
    return {"bytes with LoRA, to torch.save's": bytes_ratio(ours, theirs)}


def observed(bench, rounds):
    name = "an observed step, both callbacks"
    both = [PEATCallback(every=1), PlaybackRecorder(bench.folder / "both", every=1, max_bytes="1TiB")]
    return {name: spread(bench.take_turns({"plain": [], name: both}, min(rounds, 10)).ratios(name))}


def long_run(bench, rounds):
    whole, tenths = bench.whole_run([PEATCallback(), PlaybackRecorder(bench.folder / "long")], 1000)
    return {"1,000 steps at the defaults": f"{whole:.2f}x", "each 100 of them": spread(tenths)}


def main():
    parts = {part.__name__: part for part in (faults, recording, probe, lora, observed)}
    parser = argparse.ArgumentParser(description=__doc__, epilog=peers.__doc__)
    workloads.add_flags(parser)
    parser.add_argument("--models", nargs="+", choices=["ResNet-18", "T5-small"], default=["ResNet-18", "T5-small"])
    parser.add_argument("--parts", nargs="*", choices=parts, default=list(parts))
    parser.add_argument("--rounds", type=int, default=16)
    parser.add_argument("--long-run", action="store_true", help="also train 1,000 steps")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    for name in ("peat_lightning", "lightning.pytorch"):
        logging.getLogger(name).setLevel(logging.WARNING)
    columns = {name: {} for name in args.models}
    for name, column in columns.items():
        for part in [*map(parts.get, args.parts), *[long_run] * args.long_run]:
            with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
                column |= part(bench_for(name, args, Path(folder)), args.rounds)
    show({"Cost, to a plain step's": pd.DataFrame(columns).fillna("-").reset_index(names="what")}, as_json=args.json)


if __name__ == "__main__":
    main()
