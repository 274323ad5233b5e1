"""A trainable layer as the frozen one that `qregistry.save` writes. The model is not changed."""

from dataclasses import replace
from typing import Any

import numpy as np

from qregistry.base.errors import error_context
from qregistry.kernels.training import codec
from qregistry.kernels.training.operands import operands_for
from qregistry.layout import Layout
from qregistry.numerics.scheme import Scheme
from qregistry.numerics.weight import QuantizedWeight

from .layers import trainable_layers
from .products import Products


class Snapshot:
    """Has what the writer reads of a quantized layer: `quant_method.layout` and `.weight`."""

    def __init__(self, name: str, layer: Any) -> None:
        self.name, self.layer, self.quant_method = name, layer, self
        products: Products = layer.products
        x, w, _ = products.params.quantizers
        assert w is not None
        # ModelOpt's inputs have one stored scale: the largest that training has needed.
        seen = 0.0 if products.input_amax is None else products.input_amax.item()
        static = bool(x and x.grid.second_scale and seen > 0)
        inputs = replace(codec.row_grid(x), static=static) if x else None
        scheme = Scheme(codec.row_grid(w), inputs, algorithm="rtn")
        self.quantizer, self.layout = w, Layout.plan(scheme, (products.n, products.k))
        self.input_scale = np.array([seen], np.float32) / np.float32(codec.TOP) if static else None

    def weight(self, *_: Any) -> QuantizedWeight:
        """The codes and scales of the next forward pass, made by the same code."""
        products, master = self.layer.products, self.layer.weight.detach().contiguous()
        runtime = products.runtime
        operands = operands_for(runtime, runtime.device(master), runtime.dtype(master))
        packed, _ = products.weight_copies(operands, master, ["packed", None])
        codes, scales, amax = (runtime.array(each.cpu()) for each in packed)
        amax = np.where(amax == 0, np.float32(codec.TOP), amax)  # some readers divide by it
        weight = codec.unpack(codec.Packed(codes, scales, amax), self.quantizer, products.k)
        with error_context(self.name or "the layer"):
            return replace(
                weight, scheme=self.layout.scheme, input_scale=self.input_scale
            ).validate()


def snapshots(model: Any) -> dict[str, Snapshot]:
    """One for each layer whose recipe quantizes its weight, by name."""
    layers = trainable_layers(model)
    return {name: Snapshot(name, each) for name, each in layers if each.products.params.w_quantizer}
