"""`peat info`."""

import shlex
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from peat_lightning.cli.outputs import console, print_json, print_table, print_words
from peat_lightning.recording.archive import Archive
from peat_lightning.recording.format import TensorEntry
from peat_lightning.recording.tensors import DamagedTensor
from peat_lightning.runtime.guard.incidents import is_guards_folder, read_incidents
from peat_lightning.support.messages import PeatError, counted, describe_coverage, format_bytes, listing
from peat_lightning.support.names import printable
from peat_lightning.support.progress import progress_bar


def show_info(path: Path, *, as_json: bool) -> None:
    if is_guards_folder(path.expanduser()):
        _show_incidents(path, as_json=as_json)
        return
    recording = Archive(path.expanduser())
    manifest, layers, damaged = recording.manifest, _layers(recording), _damaged(recording)
    if as_json:
        fields = {name: getattr(manifest, name) for name in ("version", "faults", "left_out", "environment")}
        fields |= {name: getattr(manifest, name) for name in ("covered", "uncovered", "compiled", "nonfinite_loss_at")}
        contents = {"nbytes": recording.nbytes, "steps": recording.step_numbers, "layers": layers, "damaged": damaged}
        print_json({"path": path, **fields, **contents})
    else:
        print_words(_summary(path, recording, len(layers), damaged))
        _print_lines(
            "",
            f"steps: {listing(recording.step_numbers, most=20) or 'none finished yet'}",
            ", ".join([f"format version {manifest.version}", *map(" ".join, manifest.environment.items())]),
        )
        if manifest.covered is not None:
            _print_lines(describe_coverage(manifest.covered, manifest.uncovered))
        print_table(counted(len(layers), "layer"), layers, ["samples: how many calls of the layer are recorded."])
        if manifest.left_out:
            print_table("Left out", pd.DataFrame(manifest.left_out.items(), columns=["layer", "reason"]))
        if damaged:
            print_table("Damaged", pd.DataFrame(damaged))
    if damaged:
        first = damaged[0]
        raise PeatError(
            f"{first['problem']}; {len(damaged)} samples are affected, the first in layer {first['layer']!r}"
        )


def _summary(path: Path, recording: Archive, layers: int, damaged: list[dict]) -> Iterator[str]:
    scope = f"{counted(layers, 'layer')} at {counted(len(recording.step_numbers), 'training step')}"
    yield f"{str(path)!r} holds the tensors of {scope}, in {format_bytes(recording.nbytes)}."
    is_guilty_call = is_guards_folder(recording.path.absolute().parent.parent)
    if is_guilty_call:
        yield "It is the call in which a Guard saw a NaN or an infinity begin."
    elif flaws := recording.manifest.flaws:
        yield f"It is not a clean baseline, since {' and '.join(flaws)}."
    else:
        yield "No fault was injected, so it can serve as the clean baseline, or golden run, for other runs."
    if damaged:
        yield f"{counted(len(damaged), 'sample')} cannot be read, and the table at the end lists them."
        yield "Copy the recording again, or use --layers and --steps to work on the rest."
        return
    yield "Every tensor matches its checksum."
    quoted = shlex.quote(str(path))
    if is_guilty_call:
        yield f"To judge a kernel on it, run `peat check {quoted} FILE.py:KERNEL --reference FILE.py:PLAIN`."
    elif recording.manifest.flaws:
        yield f"To see how far it drifted, run `peat compare CLEAN {quoted}`."
    else:
        yield f"To see what rounding and faults would do to these layers, run `peat playback {quoted}`."


def _show_incidents(path: Path, *, as_json: bool) -> None:
    incidents = read_incidents(path.expanduser())
    if as_json:
        print_json({"path": path, "incidents": incidents})
        return
    actions = ", ".join(f"{count} {action}" for action, count in incidents["action"].value_counts().items())
    found = f"It lists {counted(len(incidents), 'incident')}" + (f": {actions}." if actions else ".")
    following = (
        "Each one's batch is in the folder that is named after its step." if actions else "There is nothing to do."
    )
    print_words([f"{str(path)!r} is the folder of a Guard.", found, following])
    if len(incidents):
        print_table("Incidents", incidents[["step", "cause", "action", "message"]])


def _print_lines(*lines: str) -> None:
    for line in lines:
        console().print(printable(line), soft_wrap=True)


def _layers(recording: Archive) -> pd.DataFrame:
    def shape(entry: TensorEntry | None) -> str | None:
        return "x".join(map(str, entry.shape)) if entry else None

    rows: dict[tuple[str, str], dict] = {}
    for entry in (sample.entry for sample in recording.calls()):
        first = next(iter(entry.tensors.values()), None)
        row = {"layer": entry.layer, "op": entry.op, "input": shape(first)}
        row |= {"weight": shape(entry.tensors.get("weight")), "dtype": first.dtype if first else None}
        rows.setdefault((entry.layer, entry.op), {**row, "autocast": entry.autocast, "samples": 0})["samples"] += 1
    order = {name: index for index, name in enumerate(recording.layers)}
    return pd.DataFrame(sorted(rows.values(), key=lambda row: order[row["layer"]]))


def _damaged(recording: Archive) -> list[dict]:
    samples, damaged = list(recording.calls()), []
    intact: set[TensorEntry] = set()
    with progress_bar("Verifying") as progress:
        for done, sample in enumerate(samples):
            try:
                for entry in set(sample.entry.stored()) - intact:
                    recording.files.read(entry)
                    intact.add(entry)
            except DamagedTensor as error:
                damaged.append({"layer": sample.layer, "step": sample.step.step, "problem": str(error)})
            progress(done + 1, len(samples))
    return damaged
