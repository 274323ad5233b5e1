"""RWKV, which outside training divides two weights of each block in place to stay within float16.

In a quantized model the weights stay as they are, and those layers' outputs are divided instead.
"""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor, nn

from qregistry.base.binding import WeaklyBound
from qregistry.layers.linear import packed_method


def keep_weights(model: nn.Module) -> None:
    """Give each RWKV within a model a rescaling that changes no weight."""
    for rwkv in model.modules():
        if not hasattr(rwkv, "layers_are_rescaled") or "_rescale_layers" in vars(rwkv):
            continue
        for layer, divisor in _rescaled_layers(rwkv):
            if rwkv.layers_are_rescaled:  # it ran before it was quantized, as in calibration
                _multiply(layer, divisor)
            layer.register_forward_pre_hook(_widen_input)
            layer.register_forward_hook(_divide_output)
        rwkv._rescale_layers = WeaklyBound(_rescale_layers, rwkv)
        rwkv._rescale_layers()


def _rescaled_layers(rwkv: nn.Module) -> Iterator[tuple[nn.Module, int]]:
    every = rwkv.config.rescale_every
    for number, block in enumerate(rwkv.blocks):
        if 0 < every <= number:
            yield block.attention.output, 2 ** (number // every)
            yield block.feed_forward.value, 2 ** (number // every)


def _rescale_layers(rwkv: nn.Module) -> None:
    rwkv.layers_are_rescaled = not rwkv.training
    for layer, divisor in _rescaled_layers(rwkv):
        layer.output_divisor = divisor if rwkv.layers_are_rescaled else 1


def _widen_input(layer: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    """The output could overflow float16 before it is divided."""
    (x,) = inputs
    return x.float() if x.dtype == torch.float16 and packed_method(layer) else x


def _divide_output(layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    return (output / layer.output_divisor).to(layer.weight.dtype)


def _multiply(layer: nn.Module, factor: int) -> None:
    """By a power of two, which scales of any type take exactly."""
    if method := packed_method(layer):
        weight = method.weight(layer)
        field = "scales" if weight.second_scale is None else "second_scale"
        method.store(layer, replace(weight, **{field: getattr(weight, field) * factor}))
    else:
        layer.weight.data *= factor
