"""With a key-value cache, the outputs are those of the whole row."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from peat_lightning.checks.model.promises.pairs import CallPair, ModelCall, Untried, span
from peat_lightning.checks.model.promises.promise import Promise
from peat_lightning.checks.model.promises.subject import DECODER, Batch, ModelUnderTest

_SHORT_PROMPT, _NEW_TOKENS, _AT_ONCE = 3, 4, 7
_CACHES = ("cache", "past_key_values", "cache_params", "state", "mems", "past_buckets_states")


def pairs(subject: ModelUnderTest, batch: Batch) -> Iterator[CallPair]:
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
    for start in (position for position in (length - _AT_ONCE, _SHORT_PROMPT) if 0 < position < length - 1):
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


PROMISE = Promise(
    "cache",
    "its cache changes its outputs",
    "so a rollout is not sampled from the model that is trained",
    pairs=pairs,
    order=5,
)
