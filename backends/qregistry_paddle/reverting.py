"""Turning a quantized layer back into the float one that it was."""

from collections.abc import Sequence
from functools import reduce

from paddle import nn
from paddle.base.framework import EagerParamBase

from qregistry.base.arrays import Array

from .experts import QuantExperts
from .runtime import RUNTIME


def revert(model: nn.Layer, name: str, weights: Sequence[Array]) -> None:
    *path, leaf = name.split(".")
    parent = reduce(lambda layer, part: layer._sub_layers[part], path, model)
    if isinstance(parent, QuantExperts):
        members = [getattr(expert, leaf) for expert in parent]
        layer = members[0]._sub_layers.pop("stack")
        for member in members:
            del vars(member)["number"], vars(member)["source"]
        original = nn.Linear
    else:
        layer = parent._sub_layers[leaf]
        members = [layer]
        original = vars(layer).pop("float_class")
    like = layer._buffers[layer.quant_method.layout.tag]
    del layer.quant_method
    vars(layer)["_buffers"] = {}  # a tied layer keeps the old ones
    for member, weight in zip(members, weights, strict=True):
        object.__setattr__(member, "__class__", original)
        held = weight.T if isinstance(member, nn.Linear) else weight
        tensor = RUNTIME.tensor(held, like, RUNTIME.dtype(like))
        member._parameters["weight"] = EagerParamBase.from_tensor(tensor)
