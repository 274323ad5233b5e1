"""A trainable layer as the frozen one that `qregistry.save` writes. The model is not changed."""

from dataclasses import replace

import numpy as np

from qregistry.base.arrays import Module
from qregistry.base.errors import error_context
from qregistry.kernels.training import codec
from qregistry.kernels.training.operands import operands_for
from qregistry.layout import Layout
from qregistry.numerics.scheme import Scheme
from qregistry.numerics.weight import QuantizedWeight

from .layers import Trainable, trainable_layers


class Snapshot:
    """Has what the writer reads of a quantized layer: `quant_method.layout` and `.weight`."""

    def __init__(self, name: str, layer: Trainable) -> None:
        self.name = name
        self.layer = layer
        self.quant_method = self
        matmuls = layer.matmuls
        x, w, _ = matmuls.params.quantizers
        assert w is not None
        # ModelOpt's inputs have one stored scale: the largest that training has needed.
        seen = 0.0 if matmuls.input_amax is None else matmuls.input_amax.item()
        static = bool(x and x.grid.second_scale and seen > 0)
        inputs = replace(codec.row_grid(x), static=static) if x else None
        scheme = Scheme(codec.row_grid(w), inputs, algorithm="rtn")
        self.quantizer = w
        self.layout = Layout.plan(scheme, (matmuls.n, matmuls.k))
        self.input_scale = np.array([seen], np.float32) / np.float32(codec.TOP) if static else None

    def weight(self, *_: object) -> QuantizedWeight:
        """The codes and scales of the next forward pass, made by the same code."""
        matmuls, master = self.layer.matmuls, self.layer.weight.detach().contiguous()
        runtime = matmuls.runtime
        operands = operands_for(runtime, runtime.device(master), runtime.dtype(master))
        packed, _ = matmuls.weight_copies(operands, master, ["packed", None])
        codes, scales, amax = (runtime.array(each.cpu()) for each in packed)
        amax = np.where(amax == 0, np.float32(codec.TOP), amax)  # some readers divide by it
        weight = codec.unpack(codec.PackedOperand(codes, scales, amax), self.quantizer, matmuls.k)
        with error_context(self.name or "the layer"):
            return replace(
                weight, scheme=self.layout.scheme, input_scale=self.input_scale
            ).validate()


def snapshots(model: Module) -> dict[str, Snapshot]:
    """One for each layer whose recipe quantizes its weight, by name."""
    layers = trainable_layers(model)
    return {name: Snapshot(name, each) for name, each in layers if each.matmuls.params.w_quantizer}
