"""A model with its batch: what it says of itself, and the other batches that can be made from that one."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from peat_lightning.checks.model.calling import MASKS, named_arguments, outputs_of, parameters_of_forward
from peat_lightning.checks.training.watching.samples import first_document
from peat_lightning.support.messages import PeatError
from peat_lightning.support.names import class_names, is_hugging_face_model
from peat_lightning.support.randomness import private_generator

Batch = dict[str, Any]
DECODER = "decoder_input_ids"
_OF_PACKING = re.compile(r"position_ids|seq_idx|cu_seq_?lens\w*|max_length_[qk]")
_OF_THE_LOSS = re.compile(r"\w*labels?|\w+_positions|num_items_in_batch|decoder_attention_mask")
_A_WINDOW = re.compile(r"window|chunk_size|chunk_length|block_size|segment")
#: Linear attention often works in chunks of 64 that no setting shows.
_LEAST_LENGTH, _LONGEST, _PAST, _ROWS = 72, 640, 8, 2


class ModelUnderTest:
    def __init__(self, model: nn.Module, args: tuple[Any, ...], kwargs: Batch, causal: bool | None) -> None:
        self.model, self.given = model, named_arguments(model, args, kwargs)
        self.is_hugging_faces = is_hugging_face_model(model)
        self.config: Any = getattr(model, "config", None) if self.is_hugging_faces else None
        self._positional = [] if self.is_hugging_faces else list(self.given)[: len(args)]
        self.takes = parameters_of_forward(model)
        tensors = [name for name, value in self.given.items() if isinstance(value, Tensor) and value.dim()]
        if not tensors:
            raise PeatError("the batch holds no tensor with rows; give it in args or kwargs, as the model takes it")
        usual = ("input_ids", "inputs_embeds", getattr(model, "main_input_name", ""))
        self.source = next((name for name in usual if name in tensors), tensors[0])
        self.has_decoder = bool(getattr(self.config, "is_encoder_decoder", False)) and DECODER in self.takes
        self.is_causal = self._says_it_is_causal() if causal is None else causal
        #: The input whose positions the causal promises are about.
        self.stream = DECODER if self.has_decoder else self.source
        masks = (name for name in MASKS if name in self.given or (self.is_hugging_faces and name in self.takes))
        is_of_tokens = not self.is_hugging_faces or self.source in usual[:2]
        self.mask = next(masks, None) if is_of_tokens and self.given[self.source].dim() > 1 else None
        self._generator = private_generator()
        self._special = {
            token
            for name, value in self._settings()
            if name.endswith(("token_id", "token_index"))
            for token in (value if isinstance(value, list) else [value])
            if isinstance(token, int)
        }
        self.windows = sorted(
            {value for name, value in self._settings() if _A_WINDOW.search(name) and type(value) is int and value > 1}
        )
        #: How coarsely its buffers had been rounded before it was widened.
        self.table_step = 0.0
        self.document = first_document(self.given)
        self.batch = self._plain_batch()

    def _settings(self) -> Iterator[tuple[str, Any]]:
        for config in () if self.config is None else (self.config, self.config.get_text_config()):
            yield from vars(config).items()

    def _says_it_is_causal(self) -> bool | None:
        if not self.is_hugging_faces:
            return None
        if isinstance(stated := vars(self.config).get("causal"), bool):
            return stated
        inner = getattr(self.model, "get_base_model", lambda: self.model)()
        flags = [flag for part in self.model.modules() if isinstance(flag := vars(part).get("is_causal"), bool)]
        is_named = any(re.search("ForCausalLM|LMHeadModel", name) for name in class_names(inner))
        return self.has_decoder or is_named or (bool(flags) and all(flags))

    def __call__(self, batch: Batch, **more: Any) -> Any:
        """The model may write over its inputs."""
        arguments = {name: value.clone() if isinstance(value, Tensor) else value for name, value in batch.items()}
        arguments |= {"use_cache": False} if self.is_hugging_faces and "use_cache" in self.takes else {}
        return self.model(*[arguments.pop(name) for name in self._positional], **arguments | more)

    def _plain_batch(self) -> Batch:
        """Two rows, with no padding, no packing and no labels."""
        batch, rows = dict(self.given), len(self.given[self.source])
        if self.is_hugging_faces:
            batch = {
                n: value for n, value in batch.items() if not (_OF_PACKING.fullmatch(n) or _OF_THE_LOSS.fullmatch(n))
            }
        if self.has_decoder and DECODER not in batch:
            length = self.given["labels"].shape[1] if "labels" in self.given else 2 * _PAST
            batch[DECODER] = self._other_tokens(
                torch.zeros(rows, length, dtype=torch.long, device=batch[self.source].device), DECODER
            )
        if self.mask and isinstance(mask := batch.get(self.mask), Tensor) and mask.dim() == 2:
            is_padding = mask.bool() != bool(MASKS[self.mask])
            batch = self.with_padding(
                self.changed(batch, self.source, is_padding, moves_special=True), torch.zeros_like(is_padding)
            )
        if (
            len({len(value) for value in batch.values() if isinstance(value, Tensor) and value.dim()}) > 1
            and self.is_hugging_faces
        ):
            return batch  # as the patches of pictures, some have no row for each sample
        batch = self.rows(batch, [index % rows for index in range(_ROWS)])
        return self.changed(batch, self.source, slice(1, None)) if rows == 1 else batch

    def outputs_without_rows(self, batch: Batch) -> set[str]:
        """Their first axis may have two entries by chance, as an LSTM's layers do. A batch of one tells."""
        every = outputs_of(self(batch))
        with suppress(Exception):
            alone = outputs_of(self(self.rows(batch, [0])))
            return {
                name for name, tensor in every.items() if name in alone and alone[name].shape != (1, *tensor.shape[1:])
            }
        return set()

    def lengthened(self) -> Batch:
        """Long enough to pass each window that is not too long."""
        lengths = (
            value for name, value in self._settings() if re.search(r"max_(\w+_)?(positions?|seq_len)|n_positions", name)
        )
        most = min([_LONGEST, *(length - 2 for length in lengths if type(length) is int and length > 2)])
        wanted = min(max([_LEAST_LENGTH, *(window + _PAST for window in self.windows if window + _PAST <= most)]), most)
        length = self.batch[self.stream].shape[1]
        wanted -= self.has_decoder and self.batch[self.source].shape[1:2] == (wanted,)  # or the two could be mixed up
        if wanted <= length or self.batch[self.stream].is_floating_point():
            return self.batch
        batch = self.positions(self.batch, self.stream, torch.arange(wanted, device="cpu").clamp(max=length - 1))
        return self.changed(batch, self.stream, (slice(None), slice(length - 1, None)), moves_special=True)

    def rows(self, batch: Batch, index: Any) -> Batch:
        count = len(batch[self.source])
        return {
            n: value[index] if isinstance(value, Tensor) and value.shape[:1] == (count,) else value
            for n, value in batch.items()
        }

    def positions(self, batch: Batch, name: str, index: Any) -> Batch:
        """Of the input of that name, and of all that goes with its positions."""

        def goes_with_it(other: str, value: Any) -> bool:
            is_alike = isinstance(value, Tensor) and value.shape[:2] == batch[name].shape[:2]
            return is_alike and (not self.has_decoder or other.startswith("decoder") == name.startswith("decoder"))

        return {other: value[:, index] if goes_with_it(other, value) else value for other, value in batch.items()}

    def with_padding(self, batch: Batch, is_padding: Tensor) -> Batch:
        assert self.mask
        dtype = getattr(batch.get(self.mask), "dtype", torch.long)
        if dtype.is_floating_point and not MASKS[self.mask]:  # torch adds such a mask to the scores
            return batch | {self.mask: torch.zeros_like(is_padding, dtype=dtype).masked_fill(is_padding, -torch.inf)}
        return batch | {self.mask: (is_padding != bool(MASKS[self.mask])).to(dtype)}

    def changed(self, batch: Batch, name: str, where: Any, *, moves_special: bool = False) -> Batch:
        """With other contents there. A special token stays, since it may stand for a picture."""
        changed = batch[name].clone()
        if changed.is_floating_point():
            draws = torch.randn(changed.shape, generator=self._generator, device="cpu").to(changed)
            changed[where] = (changed.mean() + draws * (changed.std().nan_to_num() or 1))[where]
        else:
            stays = torch.isin(changed, changed.new_tensor([*self._special])) & (not moves_special)
            changed[where] = changed.where(stays, self._other_tokens(changed, name))[where]
        return batch | {name: changed}

    def _other_tokens(self, tokens: Tensor, name: str) -> Tensor:
        """Among those of the batch, since others may not be valid."""
        known = [token for token in self.given.get(name, tokens).unique().tolist() if token not in self._special]
        if len(known) < _PAST and self.is_hugging_faces:
            known = [
                token
                for token in range(min(self.config.get_text_config(decoder=name == DECODER).vocab_size, 999))
                if token not in self._special
            ]
        if len(known) < 2:
            raise PeatError(f"{name} holds only one value, so nothing can be put in its place; give a real batch")
        pool = torch.tensor(known, dtype=tokens.dtype, device=tokens.device)
        index = torch.randint(len(known), tokens.shape, generator=self._generator, device="cpu").to(tokens.device)
        return pool[index].where(pool[index] != tokens, pool[(index + 1) % len(known)])

    @property
    def special_tokens(self) -> list[int]:
        return sorted(token for token in self._special if token >= 0)
