"""The promises that are about outputs: for each, its pairs of calls, and what it costs to break it."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch

from peat_lightning.checks.model.calling import real_positions
from peat_lightning.checks.model.promises.pairs import CallPair, ModelCall, Untried, View, span
from peat_lightning.checks.model.promises.subject import DECODER, Batch, ModelUnderTest

_PADDING, _NEW_TOKENS, _AT_ONCE, _MOST_DOCUMENTS = 3, 4, 7, 4
#: A model is cut at every position if its weights, times the square of its length, are fewer than this.
_CHEAP = 10**8
_CACHES = ("cache", "past_key_values", "cache_params", "state", "mems", "past_buckets_states")


class Promise(NamedTuple):
    #: Also the kind of its finding, and its waiver.
    name: str
    broken: str
    harm: str
    pairs: Callable[[ModelUnderTest, Batch], Iterator[CallPair]] | None = None


def _independence(subject: ModelUnderTest, batch: Batch) -> Iterator[CallPair]:
    rows = len(batch[subject.source])
    if rows < 2:
        raise Untried("the batch has one row, and another could not be made")
    has_time = subject.is_causal or subject.mask

    def view(count: int, row: int) -> View:
        lengths = {batch[name].shape[1] for name in (subject.source, subject.stream) if has_time}
        return View(count, {length: span(count, length, row=row).masks[length] for length in lengths}, [row])

    plain = partial(subject, batch)
    for row in (0, rows - 1):  # a leak may go only forwards through the batch, or only backwards
        other, first = batch, ModelCall(plain, view(rows, row))
        for name in dict.fromkeys((subject.source, subject.stream)):
            other = subject.changed(other, name, [other for other in range(rows) if other != row])
        yield CallPair(first, ModelCall(partial(subject, other), view(rows, row)), "the other rows of the batch change")
        yield CallPair(
            first, ModelCall(partial(subject, subject.rows(batch, [row])), view(1, 0)), "the row is alone in its batch"
        )


def _require_causal(subject: ModelUnderTest) -> None:
    if not subject.is_causal:
        raise Untried("" if subject.is_causal is False else "give causal=True if it is")


def _causality(subject: ModelUnderTest, batch: Batch) -> Iterator[CallPair]:
    """A fault may lie inside a chunk or a window, or only on its edge."""
    _require_causal(subject)
    rows, length = batch[subject.stream].shape[:2]
    edges = (edge + offset for edge in subject.windows[:2] for offset in (-1, 0, 1))
    is_cheap = sum(parameter.numel() for parameter in subject.model.parameters()) * length**2 < _CHEAP
    cuts = [*dict.fromkeys((length // 2 + 1, length // 2, 1, length - 1, *edges, *range(length * is_cheap)))]
    cuts, plain = [cut for cut in cuts if 0 < cut < length], partial(subject, batch)
    for cut in cuts:
        other, view = (
            subject.changed(batch, subject.stream, (0, slice(cut, None))),
            span(rows, length, 0, cut, row=0),
        )
        words = f"the tokens from position {cut} on change"
        yield CallPair(ModelCall(plain, view), ModelCall(partial(subject, other), view), words, (batch, subject.stream))
    for cut in cuts[:1]:
        shorter = ModelCall(
            partial(subject, subject.positions(batch, subject.stream, slice(cut))), span(rows, cut, row=0)
        )
        yield CallPair(ModelCall(plain, span(rows, length, 0, cut, row=0)), shorter, f"the row ends at position {cut}")


def _padding(subject: ModelUnderTest, batch: Batch) -> Iterator[CallPair]:
    if not subject.mask:
        raise Untried("it takes no mask that we know, such as attention_mask or key_padding_mask")
    # Another model may read only the lengths from its mask, unless its batch shows otherwise.
    real = real_positions(subject.given)
    sides = ("left", "right") if subject.is_hugging_faces or (real is not None and not real[:, 0].all()) else ("right",)
    for side, rows in ((side, rows) for rows in (slice(None), [0]) for side in sides):
        chosen = subject.rows(batch, rows)
        count, length = chosen[subject.source].shape[:2]
        is_padding = torch.zeros(count, length, dtype=torch.bool, device=chosen[subject.source].device)
        is_padding[0, : min(_PADDING, length - 1)] = True
        is_padding = is_padding if side == "left" else is_padding.flip(1)
        first = subject.with_padding(
            subject.changed(chosen, subject.source, is_padding, moves_special=True), is_padding
        )
        masks = {length: ~is_padding}
        if subject.has_decoder:
            masks = span(count, chosen[DECODER].shape[1]).masks | masks  # type: ignore[operator]
        # A model that pools reads its first position, or a causal one its last.
        is_pooled_well = (side == "left") == bool(subject.is_causal and not subject.has_decoder)
        view = View(count, masks, list(range(count)) if is_pooled_well else None)
        second = ModelCall(partial(subject, subject.changed(first, subject.source, is_padding)), view)
        words = f"what the padding on the {side} holds changes" + ", in a batch of one" * (count == 1)
        yield CallPair(
            ModelCall(partial(subject, first), view),
            second,
            words,
            None if subject.has_decoder else (first, subject.source),
        )


def _packing(subject: ModelUnderTest, _: Batch) -> Iterator[CallPair]:
    """Few models promise this of any position_ids. So it is tried only as the user's own batch is packed."""
    if subject.document is None:
        raise Untried("the batch is not packed")
    row, batch = subject.document[0], {name: value for name, value in subject.given.items() if "label" not in name}
    rows, length = batch[subject.source].shape[:2]
    starts, plain = (batch["position_ids"][row] == 0).nonzero()[:, 0].tolist(), partial(subject, batch)
    for start, stop in [bounds for bounds in pairwise([*starts, length]) if bounds[0] and bounds[1] > bounds[0] + 1][
        :_MOST_DOCUMENTS
    ]:
        first = ModelCall(plain, view := span(rows, length, start, stop, row=row))
        other = ModelCall(partial(subject, subject.changed(batch, subject.source, (row, slice(start)))), view)
        yield CallPair(first, other, "the documents before it change", (batch, subject.source) if not row else None)
        if subject.is_hugging_faces:
            alone = {subject.source: batch[subject.source][row : row + 1, start:stop]}
            yield CallPair(
                first, ModelCall(partial(subject, alone), span(1, stop - start)), "the document is given alone"
            )


def _cache(subject: ModelUnderTest, batch: Batch) -> Iterator[CallPair]:
    """The model is asked for its cache. A name that we guessed would be swallowed by `**kwargs`."""
    if not subject.is_causal:
        raise Untried("")
    if not (subject.is_hugging_faces and "use_cache" in subject.takes) or batch[subject.stream].is_floating_point():
        raise Untried("it has no cache that we know how to ask for")
    rows, length = batch[subject.stream].shape
    if getattr(subject.model, "can_generate", bool)():
        yield _token_by_token(subject, subject.positions(batch, subject.stream, slice(length - _NEW_TOKENS)))
    if getattr(getattr(subject.model, "active_peft_config", None), "is_prompt_learning", False):
        raise Untried("its forward pass puts its prompt in the place of a cache")
    for start in (position for position in (length - _AT_ONCE, _PADDING) if 0 < position < length - 1):
        whole = ModelCall(partial(subject, batch), span(rows, length, start))
        words = f"{length - start} tokens come at once on a cache of {start}"
        yield CallPair(whole, ModelCall(partial(_on_a_cache, subject, batch, start), span(rows, length - start)), words)


def _token_by_token(subject: ModelUnderTest, prompt: Batch) -> CallPair:
    rows, start = prompt[subject.stream].shape
    settings: dict[str, Any] = {
        "max_new_tokens": _NEW_TOKENS,
        "min_new_tokens": _NEW_TOKENS,
        "do_sample": False,
        "num_beams": 1,
    }
    settings |= {"use_cache": True, "output_logits": True, "return_dict_in_generate": True}
    settings |= dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id"))
    if subject.has_decoder:  # or it puts its own first token before ours
        prompt = prompt | {DECODER: prompt[DECODER].clone()}
        prompt[DECODER][:, 0] = settings["decoder_start_token_id"] = int(prompt[DECODER][0, 0])
    if subject.mask and subject.mask not in prompt:
        prompt = subject.with_padding(prompt, torch.zeros_like(prompt[subject.source], dtype=torch.bool))
    generate = partial(subject.model.generate, **prompt, **settings, suppress_tokens=subject.special_tokens or None)  # type: ignore[arg-type, misc, operator]
    sequences = generate().sequences[:, :-1]
    length = sequences.shape[1]
    whole = subject.positions(prompt, subject.stream, torch.arange(length, device="cpu").clamp(max=start - 1))
    last = span(rows, 1), span(rows, length, length - 1)
    return CallPair(
        ModelCall(
            lambda: {"logits": subject(whole | {subject.stream: sequences}).logits},
            span(rows, length, length - _NEW_TOKENS),
        ),
        ModelCall(lambda: {"logits": torch.stack(generate().logits, 1)}, span(rows, _NEW_TOKENS), last),
        "generate takes one token at a time",
    )


def _on_a_cache(subject: ModelUnderTest, batch: Batch, start: int) -> Any:
    first = subject(subject.positions(batch, subject.stream, slice(start)), use_cache=True)
    name = next((name for name in _CACHES if name in subject.takes and getattr(first, name, None) is not None), None)
    if name is None:
        raise Untried("its output holds no cache")
    rest, tokens = subject.positions(batch, subject.stream, slice(start, None)), batch[subject.stream]
    if subject.mask in batch and not subject.has_decoder:  # a mask covers the cache too
        rest[subject.mask] = batch[subject.mask]
    more = (
        {"cache_position": torch.arange(start, tokens.shape[1], device=tokens.device)}
        if "cache_position" in subject.takes
        else {}
    )
    return subject(rest, use_cache=True, **{name: getattr(first, name)}, **more)


LOSS = Promise("loss", "its loss is not that of the next token", "so it trains on another task than it is used for")
CHECKPOINTING = Promise("checkpointing", "checkpointing changes its gradients", "so it trains otherwise with that on")
PROMISES = (
    Promise(
        "independence", "its samples are not independent", "so a result depends on what shares its batch", _independence
    ),
    Promise(
        "causality",
        "it sees the future",
        "so its training loss is too good, and it generates worse than that suggests",
        _causality,
    ),
    Promise(
        "padding", "it reads its padding", "so a sample trains and generates otherwise in a padded batch", _padding
    ),
    Promise(
        "packing",
        "packed documents are not separate",
        "so a document trains on context that it will not have later",
        _packing,
    ),
    Promise(
        "cache", "its cache changes its outputs", "so a rollout is not sampled from the model that is trained", _cache
    ),
    LOSS,
    CHECKPOINTING,
)
