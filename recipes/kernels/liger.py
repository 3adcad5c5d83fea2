"""Liger Kernel's RMSNorm and LayerNorm, each wrapped rightly and wrongly.

peat check RECORDING peat_lightning.recipes.kernels.liger:rms_norm --op rms_norm
"""

from liger_kernel.ops import layer_norm as liger_layer_norm
from liger_kernel.ops import rms_norm as liger_rms_norm
from torch import Tensor

Shape = tuple[int, ...]


def rms_norm(x: Tensor, normalized_shape: Shape, weight: Tensor, eps: float) -> Tensor:
    return liger_rms_norm.LigerRMSNormFunction.apply(x, weight, eps, 0.0, "llama", False)


def rms_norm_in_place(x: Tensor, normalized_shape: Shape, weight: Tensor, eps: float) -> Tensor:
    """Liger's default writes dA over dO. That is wrong wherever a residual branch still needs dO."""
    return liger_rms_norm.LigerRMSNormFunction.apply(x, weight, eps, 0.0, "llama", True)


def layer_norm(x: Tensor, normalized_shape: Shape, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    return liger_layer_norm.LigerLayerNormFunction.apply(x, weight, bias, eps)


def layer_norm_with_fixed_eps(x: Tensor, normalized_shape: Shape, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    return liger_layer_norm.LigerLayerNormFunction.apply(x, weight, bias, 1e-5)
