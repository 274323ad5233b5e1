"""Turning a quantized layer back into the float one that it was."""

from collections.abc import Sequence

from torch import Tensor, nn

from qregistry.base.arrays import Array
from qregistry.naming.families import FLAT_STACKS

from .experts import is_transposed
from .layers import QuantStack
from .runtime import from_array


def revert(model: nn.Module, name: str, weights: Sequence[Array]) -> None:
    layer = model.get_submodule(name)
    stack = layer._buffers[layer.quant_method.layout.tag].new_empty(len(weights), *weights[0].shape)
    for place, weight in zip(stack, weights, strict=True):
        place.copy_(from_array(weight))
    values = as_held(model, name, stack if isinstance(layer, QuantStack) else stack[0])
    make_float(model, name, nn.Parameter(values, requires_grad=False))


def as_held(model: nn.Module, name: str, values: Tensor) -> Tensor:
    """A quantized layer's [out, in], or [experts, out, in], as the float model holds it."""
    layer = model.get_submodule(name)
    if not isinstance(layer, QuantStack):
        return values.mT.contiguous() if hasattr(layer, "nf") else values
    if (turned := _flat_and_turned(name)) is not None:
        return (values.mT if turned else values).flatten(0, 1)
    owner = model.get_submodule(name.rpartition(".")[0])
    return values.mT.contiguous() if is_transposed(owner) else values


def make_float(model: nn.Module, name: str, weight: nn.Parameter) -> None:
    """A dense layer keeps its identity, hooks and bias."""
    layer = model.get_submodule(name)
    if not isinstance(layer, QuantStack):
        layer._buffers = {}  # a tied layer keeps the old ones
        layer.__class__ = vars(layer).pop("float_class")
        for attribute in ("quant_method", "siblings", "position"):
            vars(layer).pop(attribute, None)
        layer.weight = weight
        if hasattr(layer, "_old_forward"):
            _restore_forward(layer)
        return
    owner_name, _, leaf = name.rpartition(".")
    owner = model.get_submodule(owner_name)
    delattr(owner, leaf)
    owner.register_parameter(leaf, weight)
    if not any(isinstance(child, QuantStack) for child in owner.children()):
        _restore_forward(owner)
        if _flat_and_turned(name) is not None:
            _restore_forward(model.get_submodule(owner_name.rpartition(".")[0]))


def _restore_forward(module: nn.Module) -> None:
    if hasattr(module, "_old_forward"):  # accelerate's hooks hold the method that they wrap
        module._old_forward = type(module).forward.__get__(module)
    else:
        vars(module).pop("forward", None)


def _flat_and_turned(name: str) -> bool | None:
    """For a stack whose experts lie end to end in one matrix, whether each is [in, out]."""
    return next((turned for end, turned in FLAT_STACKS.items() if name.endswith(end)), None)
