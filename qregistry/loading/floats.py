"""Reading a model's float tensors from a checkpoint, where no model library does it."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from qregistry.base.arrays import Array
from qregistry.base.errors import QuantizationError, abbreviate, error_context

from .mapping import Arrangement, Dims
from .matching import Matcher

Reader = Callable[[], Array]


class FloatTensor(NamedTuple):
    """`shape` is that of the result, which under tensor parallelism is not the model's."""

    shape: Dims
    read: Reader


def float_tensors(matcher: Matcher) -> dict[str, FloatTensor]:
    """The values for each tensor of the matched model that is not being quantized."""
    replaced = matcher.replaced()
    replaced |= {f"{name}.weight".lstrip(".") for name in replaced}
    state = matcher.backend.state(matcher.model)
    # By identity, as tied tensors may be stored under any of their names.
    kept = {id(tensor): name for name, tensor in state.items() if name not in replaced}
    found: dict[str, FloatTensor] = {}
    for name, tensor in state.items():
        with error_context(name):
            if id(tensor) in kept and (values := float_tensor(matcher, name, tuple(tensor.shape))):
                found.setdefault(kept[id(tensor)], values)
    if missing := [name for name in kept.values() if name not in found]:
        raise QuantizationError(f"the checkpoint has no tensor for {abbreviate(missing)}")
    return found


def float_tensor(matcher: Matcher, name: str, shape: Dims) -> FloatTensor | None:
    owner = name.rpartition(".")[0]
    if name in matcher.converted and owner not in matcher.shards:
        return FloatTensor(shape, matcher.converted[name])
    stack = matcher.slots.get(name.removesuffix("_bias"))
    transposed = matcher.backend.is_transposed(matcher.modules.get(owner))
    held = Arrangement(name, stack.experts if stack else 0, transposed, matcher.shards)
    found = _arranged(matcher, held, shape)
    if not found and held.stacked and not held.shard:  # its name is of no known stack
        return _arranged(matcher, Arrangement(name, 0, False, {}), shape)
    return found


def _arranged(matcher: Matcher, held: Arrangement, shape: Dims) -> FloatTensor | None:
    wanted = held.matrix_shape(shape)
    shape = held.tensor_shape(wanted)
    if matcher.empty:
        return FloatTensor(shape, partial(np.zeros, shape, np.float32))
    found = (_reader(matcher, layer, held.suffix, wanted) for layer in held.layers)
    readers = [read for read in found if read]
    if len(readers) < len(held.layers):
        return None
    return FloatTensor(shape, lambda: held.tensor(read() for read in readers))


def _reader(matcher: Matcher, layer: str, suffix: str, wanted: Dims) -> Reader | None:
    if not (source := matcher.sources.find(layer)):
        return None
    stored = [matcher.float_module(name) for name in source.names]
    modules = [module for module in stored if module and suffix in module.tensors]
    if len(modules) < len(stored):
        return None
    source.check([module.shape(suffix) for module in modules], wanted)
    return lambda: source.floats([module.read(suffix) for module in modules])
