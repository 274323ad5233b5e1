"""Turning a quantized layer back into the float one that it was, for calibration."""

from collections.abc import Sequence

from paddle import nn
from paddle.base.framework import EagerParamBase

from qregistry.base.arrays import Array

from .experts import ExpertLinear, QuantStack
from .layers import Quantized
from .runtime import RUNTIME


def revert(layer: Quantized, parent: nn.Layer, original: type, weights: Sequence[Array]) -> None:
    like = layer._buffers[layer.quant_method.layout.tag]
    if isinstance(layer, QuantStack):
        views = (each for each in parent.sublayers() if isinstance(each, ExpertLinear))
        members: list[nn.Layer] = [view for view in views if view.source[0] is layer]
        del members[0]._sub_layers["stack"]
        for member in members:
            del vars(member)["number"], vars(member)["source"]
        original = nn.Linear
    else:
        members = [layer]
        del layer.quant_method
        vars(layer)["_buffers"] = {}  # a tied layer keeps the old ones
    for member, weight in zip(members, weights, strict=True):
        object.__setattr__(member, "__class__", original)
        held = weight.T if isinstance(member, nn.Linear) else weight
        tensor = RUNTIME.tensor(held, like, RUNTIME.dtype(like))
        member._parameters["weight"] = EagerParamBase.from_tensor(tensor)
