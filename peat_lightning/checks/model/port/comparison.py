"""Judges a port's outputs and gradients, and finds the module and the line where it parts from the original."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from peat_lightning.budgets.thresholds import BLIND_SHARE, NOISE_MARGIN
from peat_lightning.checks.model.calling import (
    half_dtype_of,
    named_arguments,
    outputs_of,
    real_positions,
)
from peat_lightning.checks.model.module_calls import OUTPUT
from peat_lightning.checks.model.port.aligning import TensorGraph, difference_of, matches_along, twins_of
from peat_lightning.checks.model.port.gradients import JudgedGradient, PortGradients, RaisesInBackward
from peat_lightning.checks.model.port.outputs import Link, distance, links_between
from peat_lightning.checks.model.port.tracing import Node, Tracer
from peat_lightning.checks.model.port.weights import Key, Matching, match
from peat_lightning.checks.training.trace import Noise
from peat_lightning.ops.trees import map_leaves, named_tensors
from peat_lightning.step.state import has_drawn_since, random_state
from peat_lightning.support.messages import PeatError, counted, listing, one_line
from peat_lightning.support.progress import doing
from peat_lightning.verdict.coverage import StageCoverage
from peat_lightning.verdict.findings import NOTE, Finding, Label
from peat_lightning.verdict.verdict import MATCHES, Verdict

Batch = tuple[tuple[Any, ...], dict[str, Any]]
_FP32 = torch.finfo(torch.float32).eps


class PortComparison:
    def __init__(self, models: Sequence[nn.Module], batch: Batch, device: torch.device, table_step: float) -> None:
        self._models, self._batch, self._device, self._table_step = models, batch, device, table_step
        self._name = type(models[0]).__name__
        self._links: list[Link] = []
        self._whole_numbers: list[str] = []
        self._step = max([_FP32, *(torch.finfo(dtype).eps for dtype in map(half_dtype_of, models) if dtype)])

    def _outputs(self, side: int) -> dict[str, Tensor]:
        """Each gets its own copy of the batch, in its own dtype."""
        dtypes = (parameter.dtype for parameter in self._models[side].parameters() if parameter.is_floating_point())
        dtype = half_dtype_of(self._models[side]) or next(dtypes, None)

        def fitted(_: str, leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return leaf
            return leaf.to(dtype if dtype and leaf.is_floating_point() else leaf.dtype, copy=True)

        args, kwargs = map_leaves(fitted, self._batch, "")
        returned = self._models[side](*args, **kwargs)
        self._whole_numbers = [
            name for name, tensor in named_tensors(returned, OUTPUT).items() if not tensor.is_floating_point()
        ]
        return outputs_of(returned)

    def _compared(self, side: int) -> list[Tensor]:
        outputs = self._outputs(side)
        return [link.cuts[side](outputs[link.names[side]]) for link in self._links]

    def traced(self, side: int, noise: Noise | None = None) -> tuple[TensorGraph, list[Tensor]]:
        tracer = Tracer(self._models[side], self._batch, noise, self._table_step)
        with tracer.tracing():
            outputs = self._outputs(side)
        ends = [node for link in self._links for node in tracer.nodes_of(outputs[link.names[side]])]
        return TensorGraph(tracer.nodes, ends), [
            link.cuts[side](outputs[link.names[side]]).detach() for link in self._links
        ]

    def verdict(self, *, may_raise: bool) -> Verdict | None:
        """None if a side raises, and may."""
        outputs = []
        for side in (0, 1):
            state = random_state(self._device)
            try:
                outputs.append(self._outputs(side))
            except Exception as error:
                return None if may_raise else self._raised(side, error)
            if has_drawn_since(state, self._device) and not all(
                map(torch.equal, outputs[-1].values(), self._outputs(side).values())
            ):
                who = ("the original", "the port")[side]
                return self._ended(
                    "unjudged", "inconclusive", f"{who} draws random numbers in eval mode too; turn that off"
                )
        if not outputs[0] or any(output.isnan().any() for output in outputs[0].values()):
            return self._ended("unjudged", "inconclusive", "the original's outputs hold a NaN, or no real number")
        self._links = links_between(
            outputs[0], outputs[1], real_positions(named_arguments(self._models[0], *self._batch))
        )
        if not self._links:
            ours, theirs = (
                listing((tuple(tensor.shape) for tensor in side.values()), most=3) or "nothing" for side in outputs
            )
            return self._ended(
                "shape", "fail", f"the original returns {ours}, and the port {theirs}; return one of those"
            )
        unlinked = [name for name in outputs[0] if name not in {link.names[0] for link in self._links}]
        gaps = [f"{listing(unlinked, most=3)} (the port has none)"] * bool(unlinked)
        gaps += [f"{listing(self._whole_numbers, most=3)} (no real numbers)"] * bool(self._whole_numbers)
        try:
            return self._judged(gaps)
        except RaisesInBackward as error:
            return self._ended("crash", "fail", f"the port's backward pass raises {error}")

    def _raised(self, side: int, error: Exception) -> Verdict:
        if not side:
            raise PeatError(f"the model raises on the batch ({one_line(error)[:300]}); fix args or kwargs") from error
        if isinstance(error, TypeError) and "argument" in str(error):
            remedy = "give the batch in args, or wrap the port in a module that takes it"
            raise PeatError(
                f"the port does not take the original's arguments ({one_line(error)[:200]}); {remedy}"
            ) from error
        return self._ended("crash", "fail", f"the port raises {one_line(error)[:300]}")

    def _ended(self, kind: str, severity: str, message: str) -> Verdict:
        return Verdict(self._name, [Label().finding(kind, severity, message)], StageCoverage(), self._name)

    @property
    def has_other_weights(self) -> bool:
        return any(side for side, _ in self._matching.lone)

    @cached_property
    def _matching(self) -> Matching:
        original, port = (dict(model.named_parameters()) for model in self._models)
        return match(original, port)

    def _judged(self, gaps: list[str]) -> Verdict:
        doing("the forward pass")
        (original, ours), (port, theirs) = self.traced(0), self.traced(1)
        draws = [self.traced(0, Noise(seed, least_step=self._step)) for seed in (1, 2)]
        twins = twins_of(original, [trace for trace, _ in draws], port, self._step)
        limits = [
            NOISE_MARGIN * max(self._step, min(distance(output, d[i]) for _, d in draws))
            for i, output in enumerate(ours)
        ]
        apart = [distance(*pair) for pair in zip(ours, theirs, strict=True)]
        used, worst = max((apart[i] / limit, i) for i, limit in enumerate(limits))
        scope, title = [f"{counted(len(ours), 'output')}"], ""
        if limits[worst] > BLIND_SHARE and used <= 1:
            return self._ended("blind", "inconclusive", f"rounding alone could move its output by {limits[worst]:.0%}")
        if used > 1:
            message = f"{self._links[worst].names[0]} is off by {apart[worst]:.2g} of its norm"
            message += f", which is {used:.3g} times the limit"
            places = difference_of(original, [trace for trace, _ in draws], port, self._step)
            title = (
                _difference("the two part", *places)
                if twins
                else "the outputs differ, and the port's insides cannot be seen"
            )
            layer = places[0].module if places[0] and twins else None
            findings = [Label(layer=layer).finding("mismatch", "fail", message, "fwd", self._links[worst].names[0])]
            findings += self._never_arrived(original, port, places)
        elif not any(parameter.requires_grad for parameter in self._models[1].parameters()):
            findings, gaps = [], [*gaps, "the gradients (the port shows no weights that train)"]
        else:
            doing("the gradients")
            judged = PortGradients(
                self._models, self._batch, self._compared, self._matching, (self._step, self._table_step)
            ).judged()
            title, findings = self._of_gradients([result for result in judged if result.used > 1], original, port)
            used, names = (
                max([used, *(result.used for result in judged)]),
                {name for result in judged for side, name in result.keys if not side}
                & dict(self._models[0].named_parameters()).keys(),
            )
            trained = [name for name, parameter in self._models[0].named_parameters() if parameter.requires_grad]
            scope.append(f"the gradients of {len(names)} of {counted(len(trained), 'parameter')}")
            if lone := [name for name in trained if name not in names or (0, name) in self._matching.lone]:
                gaps = [*gaps, f"the gradients of {listing(lone, most=3)} (the port does not train those values)"]
            if any(not side and name in trained for side, name in self._matching.constant):
                gaps = [
                    *gaps,
                    "mistakes that weights of all ones or zeros hide (load trained weights)",
                ]
            findings += self._untied()
        dtype = str(half_dtype_of(self._models[1]) or half_dtype_of(self._models[0]) or "float32").removeprefix(
            "torch."
        )
        coverage = StageCoverage(
            calls=1,
            judged=1,
            dtypes=(dtype,),
            device=self._device.type,
            budget_used=used,
            stages=("forward", "gradients")[: len(scope)],
            scope=(*scope, f"in eval mode, in {dtype} on {self._device.type}"),
            left_out=tuple(gaps),
        )
        title = title or f"{type(self._models[1]).__name__.replace('_Sealed', 'the port')} against {self._name}"
        return Verdict(
            self._name, findings, coverage, title, _drawings={MATCHES: matches_along(original, twins)} if twins else {}
        )

    def _never_arrived(
        self, original: TensorGraph, port: TensorGraph, places: Sequence[Node | None]
    ) -> Iterator[Finding]:
        """Weights elsewhere may lack a match because they are scaled or folded on purpose."""
        lone: list[list[str]] = []
        for side, (trace, place) in enumerate(zip((original, port), places, strict=True)):
            read = {name for node in trace.nodes if place and node.module == place.module for name in node.weights}
            lone.append([name for its_side, name in self._matching.lone if its_side == side and name in read])
        if lone[0] and next(self._models[1].parameters(), None) is not None:
            message = f"{listing(lone[0], most=3)} never arrived: no weight of the port's has all those values"
            message += f", and {listing(lone[1], most=3)} has values that the original lacks" * bool(lone[1])
            yield Label(layer=lone[0][0].rpartition(".")[0]).finding("weight_lost", "fail", message)

    def _of_gradients(
        self, wrong: Sequence[JudgedGradient], original: TensorGraph, port: TensorGraph
    ) -> tuple[str, list[Finding]]:
        """The backward pass meets the last of them first."""
        if not wrong:
            return "", []
        readers: dict[Key, tuple[int, Node]] = {}
        for side, trace in enumerate((original, port)):
            for index, node in enumerate(trace.nodes):
                readers |= {(side, name): (index, node) for name in node.weights if (side, name) not in readers}
        last = max(
            wrong,
            key=lambda result: max(
                (readers[key][0] for key in result.keys if key in readers and not key[0]), default=0
            ),
        )
        places: list[Node | None] = [
            next((readers[key][1] for key in last.keys[::-1] if key in readers and key[0] == side), None)
            for side in (0, 1)
        ]
        names = listing([name for side, name in last.keys if not side], most=3)
        how = "gets no gradient" if not last.factor else f"has a gradient that is off by {last.share:.2g} of its norm"
        how += f", and {last.factor:.3g} times as large" * (
            last.factor > 0 and abs(abs(last.factor - 1) - last.share) < 0.01 * last.share
        )
        message = f"the outputs agree, but in the port {names} {how}" + f"; {len(wrong) - 1} more differ" * (
            len(wrong) > 1
        )
        if cut := self._stray_cut():
            places[1], message = cut, f"{message}; the port detaches a tensor" + f" at {cut.line}" * bool(cut.line)
        finding = Label(layer=places[0] and places[0].module).finding("mismatch", "fail", message, "weight_grad")  # type: ignore[arg-type]
        return _difference("the gradients part", *places), [finding]

    def _stray_cut(self) -> Node | None:
        with torch.enable_grad(), suppress(Exception):
            ours, theirs = ([node for node in self.traced(side)[0].needed() if node.is_a_cut] for side in (0, 1))
            return theirs[-1] if theirs and not ours else None
        return None

    def _untied(self) -> Iterator[Finding]:
        weights = [dict(model.named_parameters()) for model in self._models]
        for group in self._matching.groups:
            ours, theirs = ([name for its_side, name in group if its_side == side] for side in (0, 1))
            is_whole = not any(key in self._matching.masks for key in group)
            sizes = [weights[side][name].numel() for side, name in group]
            if is_whole and len(ours) != len(theirs) and max(sizes) < 1.5 * min(sizes):
                who, names = ("port", theirs) if len(theirs) > len(ours) else ("original", ours)
                yield Label().finding(
                    "tie", NOTE, f"only in the {who} are {listing(names, most=2)} apart, so they would train apart"
                )


def _difference(what: str, original: Node | None, port: Node | None) -> str:
    def place(node: Node) -> str:
        return (node.module or "the root") + f" ({node.line})" * bool(node.line)

    if original and port:
        return f"{what} in {place(original)}, which is {place(port)} in yours"
    if found := original or port:
        return f"{what} in {place(found)}" + (" in yours" if port else ", for which yours has nothing")
    return "the outputs differ, and no place was found: they may hold the same values in another order"
