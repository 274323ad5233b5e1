"""A stand-in for a quantized layer's `weight`.

Model code often asks a weight for its dtype or device, and sometimes multiplies by it directly.
The first costs nothing here and the second gives the right result. Writing is refused.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from qregistry.errors import QuantizationError

_READ_ONLY = (
    "a quantized layer's weight cannot be changed in place; use qregistry.update_weights, or merge "
    "adapters into the float model"
)


class LazyWeight(Tensor):
    layer: Any
    _is_hf_initialized = True

    @staticmethod
    def __new__(cls: Any, layer: Any) -> "LazyWeight":
        layout = layer.quant_method.layout
        tag = layer._buffers[layout.tag]
        shape = (layout.experts,) * bool(layout.experts) + (layout.n, layout.k)
        self = Tensor._make_wrapper_subclass(cls, shape, dtype=tag.dtype, device=tag.device)
        self.layer = layer
        return self

    def __repr__(self) -> str:
        return f"LazyWeight({list(self.shape)}, {self.layer.quant_method.scheme})"

    def values(self) -> Tensor:
        return self.layer.quant_method.dequantize(self.layer, effective=True).to(self.dtype)

    @property
    def data(self) -> "LazyWeight":
        return self

    @data.setter
    def data(self, value: Tensor) -> None:
        raise QuantizationError(_READ_ONLY)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.nn.functional.linear and len(args) > 1 and isinstance(args[1], cls):
            x, weight, *bias = list(args) + list(kwargs.values())
            method = weight.layer.quant_method
            return method.backend.multiply(method, weight.layer, x, next(iter(bias), None), None)
        if func is Tensor.__setitem__ and isinstance(args[0], cls):
            raise QuantizationError(_READ_ONLY)
        if func in (Tensor.numpy, Tensor.tolist):
            return func(args[0].values(), **kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func._schema.is_mutable and isinstance(args[0], cls):
            raise QuantizationError(_READ_ONLY)
        args, kwargs = tree_map_only(cls, cls.values, (args, kwargs or {}))
        return func(*args, **kwargs)
