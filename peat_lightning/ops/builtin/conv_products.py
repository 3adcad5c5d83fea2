"""A convolution and its gradients as matrix products, for the shapes on which torch's CPU kernels are slow.

Those kernels pad a slice's single channel to a vector's width, and in FP64 they multiply one sample at a time.
"""

import math
from collections.abc import Collection
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

from peat_lightning.ops.call import Call, Results
from peat_lightning.ops.op import OUTPUT

_FEW_CHANNELS = 2
_FEW_POSITIONS = 16

Sizes = tuple[int, ...]


def by_products(call: Call, outputs: Collection[str]) -> Results | None:
    """For a batched call with numeric padding. None unless this way is the faster."""
    x, weight, grad_output = call.input, call["weight"], call.grad_output
    if not (x.is_cpu and x.numel() and call["groups"] == 1 and x.dtype in (torch.float32, torch.float64)):
        return None
    conv = _Conv(call)
    if x.dtype == torch.float64:
        return conv.dense(outputs, grad_output) if conv.positions <= _FEW_POSITIONS else None
    filters, channels = weight.shape[:2]
    if list(outputs) == [OUTPUT] and filters <= _FEW_CHANNELS and filters * conv.taps <= channels:
        return {OUTPUT: conv.output_of_few_filters()}
    if grad_output is not None and channels <= _FEW_CHANNELS and len(outputs) == 1:
        if "dA" in outputs:
            return {"dA": conv.input_gradient_of_few_channels(grad_output)}
        if "dW" in outputs:
            return {"dW": conv.weight_gradient_of_few_channels(grad_output)}
    return None


@lru_cache(maxsize=32)
def _sources(image: Sizes, kernel: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes) -> Tensor:
    """For each tap and each output position, the input position that it reads, from 1. Padding is position 0."""
    with torch.inference_mode(False):
        places = torch.arange(1, math.prod(image) + 1, device="cpu").view(image)
        places = F.pad(places, [side for width in reversed(padding) for side in (width, width)])
        for dim, (size, step, gap) in enumerate(zip(kernel, stride, dilation, strict=True)):
            places = places.unfold(dim, (size - 1) * gap + 1, step)[..., ::gap]
        return places.flatten(len(image)).movedim(-1, 0).flatten()


@lru_cache(maxsize=256)
def _output_map(*geometry: Sizes) -> Sizes:
    return tuple((n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in zip(*geometry, strict=True))


class _Conv:
    def __init__(self, call: Call) -> None:
        self._x, self._weight, self._bias = call.input, call["weight"], call["bias"]
        geometry = (self._x.shape[2:], self._weight.shape[2:], call["stride"], call["padding"], call["dilation"])
        self._geometry = geometry
        self._map = _output_map(*geometry)
        self._samples, self._channels = self._x.shape[:2]
        self._filters, self._area = self._weight.shape[0], math.prod(geometry[0])
        self.taps, self.positions = math.prod(geometry[1]), math.prod(self._map)

    @property
    def _sources(self) -> Tensor:
        return _sources(*self._geometry)

    def output_of_few_filters(self) -> Tensor:
        """Channels are summed first, so that the input is never unfolded."""
        by_tap = self._times(self._weight.flatten(2).mT.reshape(-1, self._channels), self._x)
        by_tap = F.pad(by_tap, (1, 0)).view(self._samples, self._filters, self.taps, -1)
        sources = self._sources.view(self.taps, -1).expand(self._samples, self._filters, -1, -1)
        return self._as_output(by_tap.gather(3, sources).sum(2))

    def input_gradient_of_few_channels(self, grad_output: Tensor) -> Tensor:
        by_tap = self._times(self._weight.flatten(1).T, grad_output).view(self._samples * self._channels, -1)
        folded = by_tap.new_zeros(len(by_tap), 1 + self._area).index_add_(1, self._sources, by_tap)
        return folded[:, 1:].view(self._x.shape)

    def weight_gradient_of_few_channels(self, grad_output: Tensor) -> Tensor:
        patches = F.pad(self._x.reshape(-1, self._area), (1, 0)).index_select(1, self._sources)
        by_sample = patches.view(self._samples, -1, self.positions).bmm(grad_output.flatten(2).mT)
        return by_sample.sum(0).T.reshape(self._weight.shape)

    def dense(self, outputs: Collection[str], grad_output: Tensor | None) -> dict[str, Tensor]:
        """The samples are innermost, so that each product takes the whole batch."""
        weight, sources, results = self._weight.flatten(2), self._sources, {}
        if (taps := self._needed_taps(grad_output)) is not None:
            weight, sources = weight.index_select(2, taps), sources.view(self.taps, -1)[taps].flatten()
        weight = weight.flatten(1)
        padded = F.pad(self._x.flatten(2).permute(1, 2, 0), (0, 0, 1, 0))
        patches = padded.index_select(1, sources).view(weight.shape[1], -1)
        if OUTPUT in outputs:
            results[OUTPUT] = self._as_output(self._samples_first(weight @ patches))
        if grad_output is not None:
            incoming = grad_output.flatten(2).permute(1, 2, 0).reshape(self._filters, -1)
            if "dW" in outputs:
                results["dW"] = self._as_weight(incoming @ patches.T, taps)
            if "dA" in outputs:
                by_tap = torch.mm(weight.T, incoming, out=patches).view(self._channels, -1, self._samples)
                folded = padded.zero_().index_add_(1, sources, by_tap)
                results["dA"] = self._samples_first(folded[:, 1:]).view(self._x.shape)
        return results

    def _needed_taps(self, grad_output: Tensor | None) -> Tensor | None:
        """On a small map most taps read only padding, and add nothing unless they meet a NaN. None stands for all."""
        taps = self._sources.view(self.taps, -1).any(1).nonzero().flatten()
        factors = (tensor for tensor in (self._weight, grad_output) if tensor is not None)
        return taps if 0 < len(taps) <= self.taps / 2 and all(t.sum().isfinite() for t in factors) else None

    def _as_weight(self, values: Tensor, taps: Tensor | None) -> Tensor:
        if taps is not None:
            by_tap = values.view(-1, len(taps))
            values = by_tap.new_zeros(len(by_tap), self.taps).index_copy_(1, taps, by_tap)
        return values.view(self._weight.shape)

    def _times(self, matrix: Tensor, images: Tensor) -> Tensor:
        return matrix.expand(self._samples, -1, -1).bmm(images.flatten(2))

    def _samples_first(self, values: Tensor) -> Tensor:
        return values.view(len(values), -1, self._samples).permute(2, 0, 1).contiguous()

    def _as_output(self, values: Tensor) -> Tensor:
        biased = values if self._bias is None else values + self._bias[:, None]
        return biased.view(self._samples, self._filters, *self._map)
