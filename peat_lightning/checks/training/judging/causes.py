"""The cause of a step's first difference, in the user's words, with its usual remedy."""

import math
from collections.abc import Iterator, Sequence

from peat_lightning.checks.training.judging.evidence import FirstDifference, Head, StepEvidence
from peat_lightning.checks.training.judging.limits import JudgedTensor, differing_settings, norm_of, total
from peat_lightning.checks.training.judging.modules import first_module
from peat_lightning.checks.training.judging.points import LikelyCause, here_and_there
from peat_lightning.checks.training.judging.records import TracePair
from peat_lightning.checks.training.trace import BUFFER, GRADIENT, HUGGING_FACE, LIGHTNING, READ, Purpose
from peat_lightning.checks.training.watching.rounding_noise import step_of
from peat_lightning.support.messages import listing

_BY_TOKENS = "sum each micro-batch's loss, and divide by the number of labels in the whole step, on all ranks"
_BY_TERMS = "divide each term's sum by its count in the whole step, on all ranks; or do not accumulate"
_BY_THE_COUNT = "divide each micro-batch's loss by that count"
_BY_THE_WINDOW = "divide by the micro-batches that the step really has"
#: How a remedy is carried out in each Trainer.
IN_A_TRAINER = {
    (
        HUGGING_FACE,
        _BY_TOKENS,
    ): "in this Trainer that is num_items_in_batch, so pass a compute_loss_func that divides by it",
    (HUGGING_FACE, _BY_THE_COUNT): "this Trainer does so if you set trainer.model_accepts_loss_kwargs = False, "
    "and a compute_loss_func that divides by num_items_in_batch is exact",
    (LIGHTNING, _BY_TOKENS): "training_step does not know that number, so divide the sum by the batch's "
    "rows times a fixed number of labels for each row",
    (
        LIGHTNING,
        _BY_THE_WINDOW,
    ): "Lightning does not, so set limit_train_batches to a multiple of accumulate_grad_batches",
}
#: A subclass's own `compute_loss` calls no `compute_loss_func`.
IN_ITS_OWN_LOSS = {
    _BY_TOKENS: "in this Trainer's compute_loss that is num_items_in_batch",
    _BY_THE_COUNT: "this Trainer does so if you set trainer.model_accepts_loss_kwargs = False, "
    "and a compute_loss that divides a sum by num_items_in_batch is exact",
}
PACKING_REMEDY = "give position_ids and no attention_mask or cache, or a mask that keeps the documents apart"
BATCH_NORM = "BatchNorm normalises each micro-batch alone, so it really does depend on how the batch is split"


class Difference:
    """The tensors of one stage of one step, of which some are over their limit."""

    def __init__(self, judged: Sequence[JudgedTensor], pair: TracePair, evidence: StepEvidence) -> None:
        reference, ranks, self._pair = pair.reference, pair.ranks, pair
        self._all, self._reference, self._ranks, self._evidence = judged, reference, ranks, evidence
        self.over = sorted((each for each in judged if each.is_over), key=lambda each: -each.used)
        self._worst = worst = self.over[0]
        self._trace = ranks[worst.rank]
        self._ours, self._theirs = self._trace.steps[worst.step], reference.steps[worst.step]
        self._is_split = self._ours.backwards * len(ranks) != self._theirs.backwards
        self._size, self._apart = (
            total(getattr(each.found, field) for each in self.over) for field in ("size", "apart")
        )
        along = sum(each.found.along for each in self.over)
        #: The factor that brings the reference's tensors nearest, and the share of the difference that it leaves.
        self._factor = 1 + along / self._size**2 if self._size else 1.0
        explained = along / self._size / self._apart if self._size and self._apart else 0.0
        self._rest = math.sqrt(max(1 - explained**2, 0.0))

    def cause(self) -> LikelyCause:
        of_stage = {GRADIENT: self._of_gradient, READ: self._of_reading, BUFFER: self._of_buffer}
        return next(self._of_any_stage(), None) or next(of_stage.get(self._worst.stage, self._of_update)())

    def _subject(self, noun: str) -> str:
        seen = [each for each in self._all if each.is_over or each.limit < each.found.size]
        if len(self.over) == len(seen) > 1:
            return f"every {noun}"
        if len(self.over) > 3:
            return f"the {noun} of {len(self.over)} of {len(self._all)} parameters, such as {self._worst.name!r},"
        return f"the {noun} of {listing([each.name for each in self.over], most=3)}"

    def _percent_off(self) -> str:
        return f"{100 * self._apart / self._size:.3g}% off" if self._size else "not zero, as the reference's is"

    def _is_a_factor(self) -> bool:
        return self._rest * self._apart <= max(0.01 * self._apart, self._factor * total(j.limit for j in self.over))

    def _of_any_stage(self) -> Iterator[LikelyCause]:
        worst, names = self._worst, [each.name for each in self.over]
        if not math.isfinite(worst.found.apart):
            yield LikelyCause(
                "nonfinite", f"{self._subject(worst.stage)} is NaN or infinite, and the reference's is not"
            )
        for name in (*self._reference.shapes,):
            if (theirs := self._reference.ties.get(name)) != (ours := self._trace.ties.get(name)):
                sides = ("reference", "candidate") if theirs else ("candidate", "reference")
                if name in self._trace.shapes and {name, theirs, ours} & {*names}:
                    message = f"the {sides[0]} ties {name!r} to {theirs or ours!r}, and the {sides[1]} does not"
                    yield LikelyCause("tie", message, "tie them again after the model is moved, loaded or sharded")
        found = [trace.steps[worst.step].stages[worst.stage].get(worst.name) for trace in self._ranks]
        is_reduced_later = worst.stage == GRADIENT and self._ranks_agree_later()
        if (
            len({distance.digest for distance in found if distance}) > 1
            and worst.stage != BUFFER
            and not is_reduced_later
        ):
            remedy = "call the DDP wrapper and not the module inside it, and leave no_sync before the last micro-batch"
            message = f"the ranks disagree on {self._subject(worst.stage)}, so their models drift apart"
            yield LikelyCause(
                "ranks_disagree", message, remedy if worst.stage == GRADIENT else "do the same on every rank"
            )

    def _ranks_agree_later(self) -> bool:
        found = [trace.steps[self._worst.step].stages[READ].get(self._worst.name) for trace in self._ranks]
        return all(found) and len({distance.digest for distance in found if distance}) == 1

    def _of_gradient(self) -> Iterator[LikelyCause]:
        ours, theirs, subject = self._ours, self._theirs, self._subject("gradient")
        if lost := [each for each in self.over if each.found.is_zero]:
            self.over, names = lost, listing([each.name for each in lost], most=3)
            if all(each.name in self._trace.frozen for each in lost):
                yield LikelyCause(
                    "no_gradient", f"{names}: no gradient, since it is frozen here and not in the reference"
                )
            remedy = "look for a detach, a no_grad, or reentrant checkpointing of a block whose input needs no gradient"
            yield LikelyCause("no_gradient", f"{names}: no gradient, though the reference gives one", remedy)
        if not self._size:
            yield LikelyCause(
                "mismatch", f"{subject} is there, and the reference has none", "freeze the same parameters"
            )
        if ours.is_stale and not theirs.is_stale:
            message = f"{subject} is {self._percent_off()}: the last step's gradients were never cleared"
            yield LikelyCause("stale_gradient", message, "call zero_grad after each optimizer step")
        if ours.clips > max(theirs.clips, 1) and ours.backwards > 1:
            message = f"{subject} is {self._percent_off()}: it is clipped after each micro-batch"
            yield LikelyCause("clipping", message, "clip once, after the last backward pass of the step")
        if ours.is_cleared and not (theirs.is_cleared or self._trace.setup.is_deepspeed):  # ZeRO keeps its own sums
            message = (
                f"{subject} is {self._percent_off()}: it is cleared between micro-batches, so only the last counts"
            )
            yield LikelyCause("lost_gradient", message, "call zero_grad once for each optimizer step")
        if not (self._trace.setup.has_batch_norm and self._is_split):
            yield from self._of_a_module(f"{subject} is {self._percent_off()}")
        yield from self._of_a_collective(subject)
        if self._is_a_factor() and self._rest > 0.05 and self._evidence.head().difference is FirstDifference.WEIGHTS:
            yield from self._of_the_passes(f"{subject} is {self._percent_off()}")  # a wide limit hides the rest
        if self._is_a_factor():
            yield self._factor_cause(f"{self._factor:.3f}" if self._factor > 0.05 else f"{self._factor:.3g}", 0.005)
        yield from self._of_the_passes(f"{subject} is {self._percent_off()}")

    def _of_a_module(self, start: str) -> Iterator[LikelyCause]:
        if not self._worst.step and (found := first_module(self._pair, start)):
            self.over = [self._worst._replace(name=found[0])]
            yield found[1]

    def _of_a_collective(self, subject: str) -> Iterator[LikelyCause]:
        ranks, name = len(self._ranks), self._ours.collective
        is_shared = math.isclose(self._factor * ranks, 1, rel_tol=0.01) and self._is_a_factor()
        if (
            name
            and ranks > 1
            and (is_shared or not (self._is_a_factor() or self._evidence.head().difference is FirstDifference.WEIGHTS))
        ):
            size = f"{self._factor:.3f} times the reference's" if is_shared else self._percent_off()
            message = (
                f"{subject} is {size}: dist.{name} is outside autograd, so no gradient comes back from the other ranks"
            )
            remedy = f"use torch.distributed.nn.functional.{name.removesuffix('_into_tensor')}, which autograd sees"
            yield LikelyCause("collective", message, remedy)

    def _of_the_loss(self, start: str, difference: FirstDifference) -> Iterator[LikelyCause]:
        """A derived reference has the same loss, so there only the split can be the cause."""
        base = self._ranks[0] if self._pair.records.is_stored else self._reference
        is_coupled = StepEvidence(base, [self._pair.again(Purpose.COUPLING)], self._worst.step).are_coupled()
        if is_coupled:
            message = f"{start}: the loss compares samples, as a contrastive one does, "
            message += "so it really does depend on how the batch is split"
            yield LikelyCause(
                "depends_on_split", message, "compute the loss on the outputs of the whole batch, or do not split it"
            )
        elif difference is FirstDifference.LOSS and self._pair.derivation and is_coupled is not None:
            yield LikelyCause(
                "mean_of_means", f"{start}: a term of the loss is a mean of means over the micro-batches", _BY_TERMS
            )
        elif difference is FirstDifference.LOSS:
            yield LikelyCause(
                "mismatch", f"{start}{_WHERE[difference]}: it is another loss, or a term of it is a mean of means"
            )

    def _of_the_passes(self, start: str) -> Iterator[LikelyCause]:
        ours, theirs, head = self._ours, self._theirs, self._evidence.head()
        buffers, other = self._trace.buffers, self._reference.buffers
        if head.difference in (FirstDifference.LOSS, FirstDifference.WEIGHTS) and (
            lone := sorted(buffers.keys() ^ other.keys())
        ):
            side = "candidate" if lone[0] in buffers else "reference"
            yield LikelyCause(
                "buffer", f"{start}: the loss differs, and only the {side} has the buffer {listing(lone, most=3)}"
            )
        if head.difference in (FirstDifference.FORWARD, FirstDifference.UNKNOWN):
            yield from self._of_batch_norm(start)
            if ours.is_packed or ours.rows * len(self._ranks) < theirs.rows:
                mask = ", since an attention_mask turns packing off" if ours.is_packed and ours.has_mask else ""
                message = f"{start}: packed documents probably attend to each other{mask}"
                yield LikelyCause("samples_interact", message, PACKING_REMEDY)
        if (
            abs(math.log(abs(self._factor) or 1)) > math.log(1.3)
            and self._rest < 0.7
            and head.difference is not FirstDifference.LOSS
        ):
            cause = self._factor_cause(f"about {self._factor:.2g}", 0.25)
            if head.difference is FirstDifference.WEIGHTS:
                yield cause._replace(message=f"{cause.message}; the loss is also a mean of means", remedy=_BY_TOKENS)
            yield from [cause] * (head.difference is not FirstDifference.FORWARD)
        is_faint = (
            head.difference is FirstDifference.BACKWARD and self._apart < 4 * self._evidence.resolution * self._size
        )
        if self._is_split and (head.difference in (FirstDifference.LOSS, FirstDifference.WEIGHTS) or is_faint):
            yield from self._of_the_loss(start, head.difference)
        if head.difference is FirstDifference.WEIGHTS:
            yield mean_of_means(start, head, len(self._ranks))
        if head.difference is FirstDifference.FORWARD and self._is_split:
            message = f"{start}: the forward pass gives different outputs, so samples probably influence each other"
            yield LikelyCause(
                "samples_interact", message, "look for statistics over the batch, and for unmasked padding"
            )
        rounding = step_of(precision := self._reference.setup.precision) / 2
        is_slight = all(
            each.found.apart < min(rounding * math.sqrt(theirs.terms), 0.15) * each.found.size for each in self.over
        )
        if head.difference is FirstDifference.BACKWARD and is_slight and precision != "fp32":
            message = f"{start}, probably since a kernel keeps a long sum in {precision}"
            yield LikelyCause(
                "imprecise", message, "check it in FP32, and keep the weights of norms in FP32", "imprecise"
            )
        difference = (
            FirstDifference.UNKNOWN if is_faint else head.difference
        )  # the sketches are too coarse to clear the forward pass
        yield LikelyCause("mismatch", start + _WHERE[difference], _LOOK[difference])

    def _factor_cause(self, printed: str, within: float) -> LikelyCause:
        count, ranks, scale = self._ours.backwards / max(self._theirs.backwards, 1), len(self._ranks), self._ours.scale
        noise = total(each.limit for each in self.over) / (self._size or 1) / 2
        full = max(step.backwards for step in self._trace.steps)
        full = max(full, self._pair.derivation.accumulation) if self._pair.derivation else full
        known = [
            (
                self._ours.backwards / full,
                f"a short window of {self._ours.backwards} that is divided by {full}",
                _BY_THE_WINDOW,
            ),
            (
                count,
                "your accumulation count",
                _BY_THE_COUNT,
            ),
            (ranks, "the number of ranks", "average the gradients over the ranks, and do not sum them"),
            (
                count * ranks if count != 1 != ranks else 1,
                "your accumulation count times the number of ranks",
                "divide the loss by both",
            ),
            (scale, "the loss scale", "call scaler.unscale_(optimizer) before you clip, and step through the scaler"),
            (
                1 / count,
                "one over your accumulation count",
                "the loss is divided twice, or by a count that holds each label so many times",
            ),
            (
                1 / ranks,
                "one over the number of ranks",
                "DDP and FSDP average already, so do not divide by the ranks again",
            ),
            (1 / scale, "one over the loss scale", "unscale once, and only what was scaled"),
            (self._ours.rows / count, "the size of a micro-batch", "take the loss's mean, and not its sum"),
        ]
        fits = [
            entry
            for entry in known
            if entry[0] != 1 and math.isclose(self._factor, entry[0], rel_tol=max(within, min(noise, 0.25)))
        ]
        start = f"{self._subject(self._worst.stage)} is {printed} times the reference's"
        if not fits:
            return LikelyCause("factor", start, "check what each side divides its loss by")
        others = "".join(
            f", and also {words}" for _, words, _ in fits[1:2] if fits[0][0] == fits[1][0] and "size" not in words
        )
        return LikelyCause(
            "factor", f"{start}, which is {'close to ' * printed.startswith('about')}{fits[0][1]}{others}", fits[0][2]
        )

    def _of_reading(self) -> Iterator[LikelyCause]:
        before, after = (norm_of(self._theirs, stage) for stage in (GRADIENT, READ))
        if (
            self._is_a_factor()
            and math.isclose(self._factor * after / (before or 1), self._ours.scale, rel_tol=0.01)
            and self._ours.scale != 1
        ):
            yield self._factor_cause(f"{self._factor:.6g}", 0.01)
        start = "the gradients are right after the backward pass, and differ when the optimizer reads them"
        if self._is_a_factor():
            message = f"{start}: their norm of {before:.4g} becomes {self._factor * after:.4g}, and {after:.4g} in the "
            yield LikelyCause(
                "clipping", f"{message}reference, so the clipping differs", "clip both to the same global norm"
            )
        message = f"{start}: {self._subject('gradient')} is {self._percent_off()}, as from another kind of clipping"
        yield LikelyCause("clipping", message, "clip all parameters together, by the norm over all shards")

    def _of_update(self) -> Iterator[LikelyCause]:
        worst, subject = self._worst, self._subject("update")
        if idle := [each for each in self.over if each.name not in self._ours.settings and each.found.is_zero]:
            self.over, names = idle, listing([each.name for each in idle], most=3)
            if any(each.name in self._trace.optimized for each in idle):
                yield LikelyCause("no_update", f"{names}: never updated, since its optimizer took no step")
            remedy = "build the optimizer after the model is complete, moved and sharded, from all its parameters"
            yield LikelyCause("no_update", f"{names}: never updated, since the optimizer does not hold it", remedy)
        differing, start = (
            differing_settings(self._ours, self._theirs, worst.name),
            f"the gradients are right, and {subject} is not",
        )
        said = {key: here_and_there(*values) for key, values in differing.items()}
        if "lr" in said and worst.step:
            remedy = "step the scheduler once for each optimizer step, and save its state with a checkpoint"
            yield LikelyCause("schedule", f"{start}: the schedule's learning rate is {said['lr']}", remedy)
        if "lr" in said:
            yield LikelyCause("learning_rate", f"{start}: the learning rate is {said['lr']}")
        if "weight_decay" in said:
            remedy = "check the defaults: AdamW decays by 0.01, and Hugging Face's Trainer spares biases and norms"
            yield LikelyCause("weight_decay", f"{start}: the weight decay is {said['weight_decay']}", remedy)
        if differing.pop("has_state", None) == (False, True):
            remedy = "save and load the optimizer's state_dict, and do not build a new optimizer in mid-run"
            yield LikelyCause("optimizer_state", f"{start}: the optimizer has lost its state", remedy)
        if differing:
            yield LikelyCause("optimizer", f"{start}: " + "; ".join(f"its {key} is {said[key]}" for key in differing))
        size = f"{self._factor:.4g} times the reference's" if self._is_a_factor() else self._percent_off()
        resumed = (
            "the checkpoint's weights or its optimizer state were not all restored" if self._trace.is_resumed else ""
        )
        remedy = resumed or "look at the optimizer's state, and at whatever else changes the weights"
        yield LikelyCause("mismatch", f"the gradients are right, and {subject} is {size}", remedy)

    def _of_batch_norm(self, start: str) -> Iterator[LikelyCause]:
        if self._trace.setup.has_batch_norm and self._is_split and not self._pair.series.freezes_batch_norm:
            remedy = "across ranks use SyncBatchNorm; under accumulation, put it in eval mode or use GroupNorm"
            yield LikelyCause("depends_on_split", f"{start}: {BATCH_NORM}", remedy)

    def _of_buffer(self) -> Iterator[LikelyCause]:
        message = f"the buffer {listing([each.name for each in self.over], most=3)} differs"
        yield from self._of_batch_norm(message)
        remedy = "checkpointing runs BatchNorm twice, so keep it outside, or in eval mode" * (
            self._trace.setup.has_batch_norm and (self._trace.setup.recomputes or self._reference.setup.recomputes)
        )
        yield LikelyCause("buffer", f"the weights are right, and {message}", remedy)


def mean_of_means(start: str, head: Head, ranks: int) -> LikelyCause:
    if head.mends_a_mean_of_means:
        message = f"{start}: the reference's loss is a mean of means over its micro-batches, and this run counts each "
        message += f"label alike. The micro-batches have {', '.join(map(str, head.counts[:8]))} labels"
        return LikelyCause("mean_of_means", message, "this run is the right one, so renew the reference")
    counts, weights = (
        ", ".join(map(str, head.counts[:8])),
        ", ".join(f"{weight / ranks:.3g}" for weight in head.weights[:8]),
    )
    message = f"{start}: the loss is probably a mean of means. "
    message += f"Micro-batches with {counts} labels count {weights} times as much as they should"
    return LikelyCause("mean_of_means", message, _BY_TOKENS)


_WHERE = {
    FirstDifference.FORWARD: ": the forward pass already gives different outputs",
    FirstDifference.LOSS: ": the model's outputs are the same, and the loss or its labels are not",
    FirstDifference.BACKWARD: ": the model's outputs and the loss agree, so the backward pass differs",
    FirstDifference.UNKNOWN: "",
}
_LOOK = dict.fromkeys(FirstDifference, "") | {
    FirstDifference.FORWARD: (
        "put both in train mode, with the same masks; check_model finds the first module that differs"
    ),
    FirstDifference.BACKWARD: (
        "look for a hook, a term of the loss that one side lacks, or a recomputation that differs"
    ),
}
