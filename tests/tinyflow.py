"""A toy framework on numpy, and a backend for it that has only the required methods."""

import numpy as np

from qregistry.backend import Backend, Slot
from qregistry.base.arrays import numpy_dtype
from qregistry.kernels.runtime import Device
from qregistry.layers.operands import check_bias, check_buffers, check_experts, wrong_width


class Tensor(np.ndarray):
    def data_ptr(self):
        return self.ctypes.data

    def is_contiguous(self):
        return self.flags.c_contiguous

    def clone(self):
        return self.copy()

    def cpu(self):
        return self

    def detach(self):
        return self


def tensor(values, dtype="float32"):
    return np.array(values, numpy_dtype(dtype), order="C").view(Tensor)


class Layer:
    """Its attributes that are tensors are its parameters, and those that are layers its parts."""

    def __init__(self, **attributes):
        vars(self).update(attributes, packed={})

    def __call__(self, x):
        return self.forward(x)


class Dense(Layer):
    def forward(self, x):
        y = x @ self.weight.T
        return y if self.bias is None else y + self.bias


class QuantDense(Dense):
    def forward(self, x):
        return self.quant_method.apply(self, x)


class Mlp(Layer):
    def forward(self, x):
        return self.down_proj(np.maximum(self.up_proj(x), 0))


class TinyflowBackend(Backend):
    name = "tinyflow"

    def device(self, tensor):
        return Device()

    def dtype(self, tensor):
        return tensor.dtype.name

    def empty(self, like, shape, dtype=None):
        return np.empty(shape, numpy_dtype(dtype) if dtype else like.dtype).view(Tensor)

    def array(self, tensor):
        return tensor.view(np.ndarray)

    def tensor(self, array, like, dtype=None):
        return tensor(array, dtype or array.dtype.name)

    def matmul(self, x, weight, bias, out):
        out[:] = Dense(weight=weight, bias=bias)(x)

    def is_tensor(self, value):
        return isinstance(value, Tensor)

    def on_device(self, device):
        return tensor([0])

    def write(self, tensor, array):
        tensor[...] = array

    def linear(self, weight, bias=None, like=None):
        dtype = "float32" if like is None else self.dtype(like)
        bias = None if bias is None else tensor(bias, dtype)
        return Dense(weight=tensor(weight, dtype), bias=bias)

    def modules(self, model, name=""):
        yield name, model
        for leaf, part in vars(model).items():
            if isinstance(part, Layer):
                yield from self.modules(part, f"{name}.{leaf}".lstrip("."))

    def state(self, model):
        return {
            f"{name}.{leaf}".lstrip("."): each
            for name, layer in self.modules(model)
            for leaf, each in (self.parameters(layer) | layer.packed).items()
        }

    def parameters(self, layer):
        return {name: value for name, value in vars(layer).items() if self.is_tensor(value)}

    def slot(self, layer, name):
        return Slot.dense(layer, name, layer.weight.shape) if type(layer) is Dense else None

    def float_weight(self, layer, expert=None):
        return layer.weight

    def allocate(self, layer, buffers):
        layer.packed = {
            name: tensor(np.zeros(shape), dtype or "float32")
            for name, (shape, dtype) in buffers.items()
        }

    def buffers(self, layer):
        return layer.packed

    def drop_weight(self, layer):
        del layer.weight

    def adopt(self, layer, method):
        layer.quant_method = method
        layer.__class__ = QuantDense

    def multiply(self, packing, buffers, x, bias, experts, activations):
        layout = packing.layout
        if x.shape[-1] != layout.k:
            raise wrong_width(layout, x)
        rows = tensor(x.reshape(-1, layout.k), self.dtype(x))
        check_buffers(layout, buffers, self)
        check_experts(layout, experts, len(rows))
        if bias is not None:
            check_bias(layout, bias, self)
            bias = tensor(bias, self.dtype(x))
        if not len(rows):
            return self.empty(x, (*x.shape[:-1], layout.n))
        if experts is not None:
            return packing.run(rows, buffers, bias, tensor(experts, "int32"), activations, x.dtype)
        y = packing.run(rows, buffers, bias, None, activations, x.dtype)
        return y.reshape(*x.shape[:-1], layout.n)


BACKEND = TinyflowBackend()
