"""Linear methods: what makes a framework's layer hold and multiply a quantized weight.

A weight is installed in three steps. `allocate` makes the buffers; `store` shards, packs and writes
a weight; `adopt` drops the float weight and turns the layer into a quantized one. `store` may come
last, or again later. `quantize_layer` does all three from a layer's own weight.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from qregistry.backend import Backend, Slot
from qregistry.base.arrays import FLOATS, Array, Module, Tensor, to_numpy
from qregistry.base.errors import QuantizationError
from qregistry.kernels.quantizing import loops_for
from qregistry.layout import Layout
from qregistry.numerics.quantizers import expert_batches, quantize_stack
from qregistry.numerics.scheme import Scheme, Shape
from qregistry.numerics.weight import QuantizedWeight

from .packed import Packing, array_on
from .patches import NeedsPatches
from .shard import Shard
from .stacking import cut_stack


class LinearMethod(NeedsPatches, ABC):
    """The three steps of a quantized layer, as in FastDeploy and vLLM."""

    def create_weights(self, layer: Module, **extra_weight_attrs: object) -> None:
        """Give a float layer the buffers that `apply` needs."""

    def process_weights_after_loading(self, layer: Module) -> None:
        """Quantize the layer's float weight into those buffers."""

    @abstractmethod
    def apply(self, layer: Module, x: Tensor) -> Tensor: ...


class UnshardedWeight(NamedTuple):
    """Enough to cut another weight like a layer's: its shape, and each expert's first row."""

    shape: Shape
    weights: dict[int | None, QuantizedWeight]


class PackedLinearMethod(Packing, LinearMethod):
    """Runs any `Scheme` on any backend. Each layer has its own instance; tied ones share it.

    Attributes:
        activations: `auto`, `native` or `a16`.
        switch: If set, it is asked at each call and may answer with another mode.
        shard: The rank's part of the weights that it is given, under tensor parallelism.
    """

    def __init__(
        self,
        scheme: Scheme,
        backend: Backend,
        activations: str = "auto",
        shard: Shard | None = None,
    ) -> None:
        super().__init__(backend)
        self.scheme = scheme
        self.activations = activations
        self.shard = shard
        self.switch: Callable[[], str | None] | None = None
        self.whole: UnshardedWeight | None = None

    def create_weights(self, layer: Module, **extra_weight_attrs: object) -> None:
        slot = self.backend.slot(layer, "")
        if slot is None:
            raise QuantizationError(f"a {type(layer).__name__} is not a float linear layer")
        dtype = self.backend.dtype(self.backend.float_weight(layer, 0 if slot.experts else None))
        self.scheme = self.scheme.for_dtype(dtype if dtype in FLOATS else "float32")
        self.allocate(layer, self._plan(slot))

    def process_weights_after_loading(self, layer: Module) -> None:
        backend, layout = self.backend, self.layout
        for batch in self.batches(layer, (layout.n, layout.k)):
            experts = batch if layout.experts else [None]
            floats = [backend.array(backend.float_weight(layer, expert)) for expert in experts]
            weights = quantize_stack(floats, self.scheme, loops_for(floats[0]))
            self.store(layer, *weights, first=batch.start)
        backend.drop_weight(layer)

    def apply(self, layer: Module, x: Tensor) -> Tensor:
        return self.multiply(layer, x, self.backend.bias(layer), None)

    def multiply(
        self, layer: Module, x: Tensor, bias: Tensor | None, experts: Tensor | None
    ) -> Tensor:
        """With any bias, and for a stack; `MatmulKernel.__call__` says what the arguments mean."""
        backend = self.backend
        mode = self.activations if self.switch is None else self.mode()
        return backend.multiply(self, backend.buffers_for(layer, x), x, bias, experts, mode)

    def mode(self) -> str:
        return (self.switch and self.switch()) or self.activations

    # Installing a weight

    def allocate(self, layer: Module, layout: Layout) -> None:
        self.backend.allocate(layer, {**layout.buffers, layout.tag: ((1,), None)})
        self.set_layout(layout)

    def store(self, layer: Module, *weights: QuantizedWeight, first: int = 0) -> None:
        """Store an unsharded weight, or consecutive experts from `first` on.

        No address changes, unless the first weight needs another layout than the present one.
        """
        if self.shard:
            self.whole = self.whole or UnshardedWeight(weights[0].shape, {})
            for expert, row in enumerate(cut_stack(weights, _first_row), first):
                self.whole.weights[expert if self.layout.experts else None] = row
            weights = tuple(cut_stack(weights, self.shard.weight))
        layout = Layout.of(weights[0]).stacked(self.layout.experts)
        if layout != self.layout and not first:
            self.allocate(layer, layout)
        self.write(self.backend.buffers(layer), weights, first)

    def adopt(self, layer: Module) -> None:
        self.backend.drop_weight(layer)
        self.backend.adopt(layer, self)

    def share(self, layer: Module, source: Module) -> None:
        """Make a float layer a second holder of the weight that this method has in `source`."""
        self.backend.share_buffers(layer, source)
        self.adopt(layer)

    def install_empty(self, slot: Slot) -> Module:
        """Turn a slot's layer into a quantized one whose weight `store` will bring."""
        layer = slot.open()
        self.allocate(layer, self._plan(slot))
        self.adopt(layer)
        return layer

    def batches(self, layer: Module, shape: Shape) -> list[range]:
        """The experts of this shape to quantize at a time. A dense layer is one batch of one."""
        on_cpu = self.backend.device(self.backend.buffers(layer)["codes"]).type == "cpu"
        return expert_batches(self.layout.experts or 1, shape, on_cpu)

    def place(self, layer: Module, array: Array) -> Array:
        """An array on the device where the layer computes."""
        return array_on(self.backend.anchor(layer), array, self.backend)

    def _plan(self, slot: Slot) -> Layout:
        shape = self.shard.shape(slot.shape) if self.shard else slot.shape
        return Layout.plan(self.scheme, shape).stacked(slot.experts)

    # Reading it

    def weight(
        self, layer: Module, expert: int | None = None, rows: Array | None = None
    ) -> QuantizedWeight:
        return self.unpack(self.backend.buffers(layer), expert, rows)

    def dequantize(self, layer: Module, effective: bool = False) -> Tensor:
        return self.floats(self.backend.buffers(layer), effective)

    def dtype(self, layer: Module) -> str:
        """The layer's float type."""
        return self.backend.dtype(self.backend.buffers(layer)[self.layout.tag])


def quantize_layer(layer: Module, method: LinearMethod, backend: Backend) -> None:
    """Quantize a layer from its own float weight, by our method or a plugin's."""
    with backend.full_precision():
        method.create_weights(layer)
        method.process_weights_after_loading(layer)
    backend.adopt(layer, method)


def packed_method(layer: object) -> PackedLinearMethod | None:
    """The method of a layer that holds a packed weight."""
    method = getattr(layer, "quant_method", None)
    return method if isinstance(method, PackedLinearMethod) else None


def _first_row(weight: QuantizedWeight) -> QuantizedWeight:
    """A copy on the host, under the whole weight's scheme."""
    row = replace(weight.rows(np.arange(1)), scheme=weight.scheme)
    return row.map(lambda array: to_numpy(array).copy())
