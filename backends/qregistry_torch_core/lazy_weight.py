"""A stand-in for a quantized layer's `weight`.

Model code often asks a weight for its dtype or device, and sometimes multiplies by it directly.
The first costs nothing here and the second gives the right result. Writing is refused, also
through a view, where it would change a copy and be lost.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from qregistry.base.errors import QuantizationError

READ_ONLY = (
    "a quantized layer's weight cannot be changed in place; use qregistry.update_weights, or "
    "qregistry.merge_adapters"
)
_COPIES = (Tensor.numpy, Tensor.__array__, Tensor.tolist, Tensor.__deepcopy__, Tensor.__reduce_ex__)
_MEMORY = (Tensor.data_ptr, Tensor.untyped_storage, Tensor.__dlpack__)


class ReadOnly(Tensor):
    """A view of a dequantized weight."""

    dense: Tensor

    @staticmethod
    def __new__(cls, dense: Tensor) -> "ReadOnly":
        place = {"dtype": dense.dtype, "device": dense.device}
        self = Tensor._make_wrapper_subclass(cls, dense.shape, dense.stride(), **place)
        self.dense = dense
        return self

    def __repr__(self) -> str:
        return repr(self.dense)

    def values(self) -> Tensor:
        return self.dense

    @property
    def data(self) -> "ReadOnly":
        return self

    @data.setter
    def data(self, value: Tensor) -> None:
        raise QuantizationError(READ_ONLY)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.nn.functional.linear and len(args) > 1 and isinstance(args[1], LazyWeight):
            x, weight, *bias = list(args) + list(kwargs.values())
            return weight.layer.quant_method.multiply(weight.layer, x, next(iter(bias), None), None)
        if func in _COPIES or (func in _MEMORY and type(args[0]) is ReadOnly):
            return func(args[0].values(), *args[1:], **kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for place, formal in enumerate(func._schema.arguments):
            given = args[place] if place < len(args) else (kwargs or {}).get(formal.name)
            if formal.is_write and any(isinstance(each, ReadOnly) for each in tree_leaves(given)):
                raise QuantizationError(READ_ONLY)
        dense, options = tree_map_only(ReadOnly, lambda each: each.values(), (args, kwargs or {}))
        result = func(*dense, **options)
        if not (func.is_view and isinstance(args[0], ReadOnly)):
            return result
        memory = dense[0].untyped_storage()  # `to` and `reshape` count as views, but may copy
        return tree_map_only(
            Tensor,
            lambda each: ReadOnly(each) if each.untyped_storage() is memory else each,
            result,
        )


class LazyWeight(ReadOnly):
    """The weight itself, which is dequantized each time that its values are used."""

    layer: Any
    _is_hf_initialized = True

    @staticmethod
    def __new__(cls, layer: Any) -> "LazyWeight":
        layout = layer.quant_method.layout
        tag = layer._buffers[layout.tag]
        shape = (layout.experts, layout.n, layout.k) if layout.experts else (layout.n, layout.k)
        self = Tensor._make_wrapper_subclass(cls, shape, dtype=tag.dtype, device=tag.device)
        self.layer = layer
        return self

    def __repr__(self) -> str:
        return f"LazyWeight({list(self.shape)}, {self.layer.quant_method.scheme})"

    def values(self) -> Tensor:
        return self.layer.quant_method.dequantize(self.layer, effective=True).to(self.dtype)
