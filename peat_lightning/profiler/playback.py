"""Playback fault injection: the paper's Algorithm 1."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import pandas as pd
import torch

from peat_lightning.faults.corruption import CORRUPTIONS
from peat_lightning.faults.strike import CUSTOM, ERRORS, CustomError, Strike, derive_seed
from peat_lightning.profiler.context import Row
from peat_lightning.profiler.profile import by_kind, pack, unpack, with_curves
from peat_lightning.profiler.replay import Replay
from peat_lightning.recording.archive import Steps
from peat_lightning.recording.reader import RecordingLike, open_archive
from peat_lightning.recording.stored_call import StoredCall
from peat_lightning.support.messages import PeatError, require_choice, require_integer
from peat_lightning.support.precisions import PRECISIONS
from peat_lightning.support.selection import Names
from peat_lightning.support.threads import one_at_a_time
from peat_lightning.support.work import Device, Progress, Work, choose_device, replaying

Error = str | CustomError


@one_at_a_time
def playback(
    recording: RecordingLike,
    *,
    errors: Error | Sequence[Error] = ("fp64", "fp16", "rv", "rz"),
    layers: Names = None,
    op: Names = None,
    num_pos: int = 1,
    trials: int = 1,
    seed: int = 0,
    device: Device = None,
    bit: int | None = None,
    steps: Steps = None,
    progress: Progress = None,
    distributed: bool = False,
) -> pd.DataFrame:
    """Replays each sample with each error, and returns the profile of the errors against the golden FP32 results.

    Args:
        recording: A `Recording` or its path.
        errors: Error models, as for `Fault`. A precision error covers O, dA and dW; any other, all six sites.
        layers: Globs over the recorded layers. A layer's rows do not depend on the choice.
        op: Only these ops.
        num_pos: How many elements each draw strikes.
        trials: How many draws at each site.
        seed: Decides the draws. Trial 0 strikes what a `PEATCallback` with that seed strikes.
        device: The default is the kind it was recorded on, if present, and otherwise the CPU.
        bit: The bit that `bitflip` flips. The default is a random one.
        steps: Only these of the recorded steps.
        progress: Called with the samples done and their total.
        distributed: Share the samples among the default process group. Every process must make the call.
    """
    templates = _templates(errors, require_integer("num_pos", num_pos, 1), bit)
    trials, seed = require_integer("trials", trials, 1), require_integer("seed", seed, 0)
    archive = open_archive(recording)
    samples = archive.choose(layers, op, steps)
    chosen = choose_device(device, samples[0].entry.device)
    _check_sizes(samples, templates)
    archive.warn_unless_golden()

    def job(sample: StoredCall) -> list[tuple]:
        with replaying(sample):
            replay = Replay(sample, chosen)
            return pack(row for template in templates for row in _rows(replay, template, trials, seed))

    with torch.inference_mode(False):
        return with_curves(unpack(Work(progress, distributed).map(job, samples)), by_kind(archive.curves))


def _templates(errors: Error | Sequence[Error], num_pos: int, bit: int | None) -> list[Strike]:
    listed = [errors] if isinstance(errors, str) or callable(errors) else list(dict.fromkeys(errors))
    if not listed:
        raise PeatError("errors is empty; name at least one, such as 'fp16'")
    if bit is not None and "bitflip" not in listed:
        raise PeatError(f"bit={bit!r} applies only to 'bitflip'; add it to errors")
    templates = []
    for index, error in enumerate(listed):
        if callable(error):
            name = getattr(error, "__name__", CUSTOM)
            templates.append(Strike(CUSTOM, "fwd", fault=f"{name}-{index}", function=error))
        else:
            require_choice("errors", error, ERRORS)
            chosen_bit = require_integer("bit", bit, 0) if error == "bitflip" and bit is not None else None
            templates.append(Strike(error, "fwd", num_pos=num_pos, bit=chosen_bit))
    return templates


def _check_sizes(samples: Sequence[StoredCall], templates: Sequence[Strike]) -> None:
    """From the manifest, so that a bad `num_pos` or `bit` is refused before any work."""
    checked = [template for template in templates if template.error in CORRUPTIONS]
    for sample in samples if checked else ():
        call = sample.outline()
        for operand in dict.fromkeys(operand for _, operand in call.op.sites(call)):
            if (tensor := call.get(operand)) is not None and tensor.numel():
                for template in checked:
                    replace(template, operand=operand).check(tensor, sample.layer)


def _rows(replay: Replay, template: Strike, trials: int, seed: int) -> Iterator[Row]:
    if template.error in PRECISIONS:
        yield from replay.precision_rows(template.error)
        return
    step, layer = replay.stored.step, replay.stored.layer
    for phase, operand in replay.call.op.sites(replay.call):
        site = (template.error, phase, operand)
        where = partial(derive_seed, seed, step=step.step, layer=layer, rank=step.rank, site=site)
        strikes = [replace(template, phase=phase, operand=operand, seed=where(draw=trial)) for trial in range(trials)]
        yield from replay.corruption_rows(strikes)
