"""Turning a quantized layer back into the float one that it was, for calibration."""

from collections.abc import Sequence

import torch
from torch import nn

from qregistry.base.arrays import Array

from .experts import is_transposed
from .layers import Quantized, QuantStack
from .runtime import from_array


def revert(layer: Quantized, parent: nn.Module, original: type, weights: Sequence[Array]) -> None:
    like = layer._buffers[layer.quant_method.layout.tag]
    stack = like.new_empty(len(weights), *weights[0].shape)
    for place, weight in zip(stack, weights, strict=True):
        place.copy_(from_array(weight))
    if isinstance(layer, QuantStack):
        leaf = next(name for name, child in parent._modules.items() if child is layer)
        del parent._modules[leaf]
        parent._parameters[leaf] = _parameter(stack, is_transposed(parent))
        return
    del layer.quant_method
    layer._buffers = {}  # a tied layer keeps the old ones
    layer.__class__ = original
    layer._parameters["weight"] = _parameter(stack[0], hasattr(layer, "nf"))
    if hasattr(layer, "_old_forward"):  # accelerate's hooks hold the method that they wrap
        layer._old_forward = type(layer).forward.__get__(layer)


def _parameter(weight: torch.Tensor, transposed: bool) -> nn.Parameter:
    return nn.Parameter(weight.mT.contiguous() if transposed else weight, requires_grad=False)
