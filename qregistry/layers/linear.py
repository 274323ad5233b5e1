"""Linear methods: what makes a framework's layer hold and multiply a quantized weight."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from qregistry.backend import Backend
from qregistry.base.arrays import FLOATS, Array, Tensor, asarray_like, namespace, to_numpy
from qregistry.base.errors import QuantizationError
from qregistry.kernels import problem_for, product_for
from qregistry.kernels.matmul.reference import Buffers, MatmulKernel
from qregistry.kernels.quantizing import loops_for
from qregistry.kernels.runtime import Runtime
from qregistry.layout import Layout
from qregistry.numerics.quantizers import expert_batches, quantize_stack, quantize_weight
from qregistry.numerics.scheme import Scheme, Shape
from qregistry.numerics.weight import QuantizedWeight

from .operands import check_buffers
from .stacking import pack_stack

if TYPE_CHECKING:
    from qregistry.parallel import Shard


class LinearMethod(ABC):
    """The three steps of a quantized layer, as in FastDeploy and vLLM."""

    def create_weights(self, layer: Any, **extra_weight_attrs: Any) -> None:  # noqa: B027
        """Give a float layer the buffers that `apply` needs."""

    def process_weights_after_loading(self, layer: Any) -> None:  # noqa: B027
        """Quantize the layer's float weight into those buffers."""

    @abstractmethod
    def apply(self, layer: Any, x: Tensor) -> Tensor: ...


class UnshardedWeight(NamedTuple):
    """The undivided weight of a tensor-parallel layer: its shape, and each expert's first row."""

    shard: "Shard"
    shape: Shape
    weights: dict[int | None, QuantizedWeight]


class PackedLinearMethod(LinearMethod):
    """Runs any `Scheme` on any backend. Each layer has its own instance.

    Attributes:
        activations: `auto`, `native` or `a16`.
        switch: If set, it is asked at each call and may answer with another mode.
    """

    layout: Layout
    spec: str  # the layout as text, for compilers that take only plain arguments
    buffer_names: tuple[str, ...]
    whole: UnshardedWeight | None = None

    def __init__(self, scheme: Scheme, backend: Backend, activations: str = "auto") -> None:
        self.scheme, self.backend, self.activations = scheme, backend, activations
        self.switch: Callable[[], str | None] | None = None
        self._products: dict[Hashable, MatmulKernel] = {}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_products": {}}

    def create_weights(self, layer: Any, **extra_weight_attrs: Any) -> None:
        slot = self.backend.slot(layer, "")
        if slot is None:
            raise QuantizationError(f"a {type(layer).__name__} is not a float linear layer")
        dtype = self.backend.dtype(self.backend.float_weight(layer, 0 if slot.experts else None))
        scheme = self.scheme.for_dtype(dtype if dtype in FLOATS else "float32")
        self.allocate(layer, Layout.plan(scheme, slot.shape).stacked(slot.experts))

    def process_weights_after_loading(self, layer: Any) -> None:
        backend, layout = self.backend, self.layout
        if layout.experts:
            on_cpu = backend.device(layer._buffers["codes"]).type == "cpu"
            for batch in expert_batches(layout.experts, (layout.n, layout.k), on_cpu):
                floats = [backend.array(backend.float_weight(layer, expert)) for expert in batch]
                weights = quantize_stack(floats, self.scheme, loops_for(floats[0]))
                self.store_stack(layer, weights, batch.start)
        else:
            weight = backend.array(backend.float_weight(layer))
            self.store(layer, quantize_weight(weight, self.scheme, loops=loops_for(weight)))
        backend.drop_weight(layer)

    def apply(self, layer: Any, x: Tensor) -> Tensor:
        parameters = layer._parameters  # quicker, but a bias may be parametrized or a plain tensor
        bias = parameters["bias"] if "bias" in parameters else getattr(layer, "bias", None)
        return self.backend.multiply(self, layer, x, bias, None)

    def apply_experts(self, layer: Any, x: Tensor, experts: Tensor, bias: Tensor = None) -> Tensor:
        """A stack's product; `MatmulKernel.__call__` says what the arguments mean."""
        return self.backend.multiply(self, layer, x, bias, experts)

    # Weights in and out

    def allocate(self, layer: Any, layout: Layout) -> None:
        # The tag makes a state dict of another scheme fail to load, and follows the model's dtype.
        self.backend.allocate(layer, {**layout.buffers, layout.tag: ((1,), None)})
        self.layout, self.scheme, self.spec = layout, layout.scheme, json.dumps(asdict(layout))
        self.buffer_names, self._products = (*layout.buffers, layout.tag), {}

    def store(self, layer: Any, weight: QuantizedWeight, expert: int | None = None) -> None:
        """Pack a weight into the layer. If its layout is the present one, no address changes."""
        layout = Layout.of(weight).stacked(self.layout.experts)
        if layout != self.layout:
            if expert:
                raise QuantizationError(
                    f"a layer's experts share one scheme, but expert {expert} is {weight.scheme} "
                    f"and expert 0 is {self.scheme}"
                )
            self.allocate(layer, layout)
        self._write(layer, layout.pack(weight), expert)

    def store_stack(self, layer: Any, weights: Sequence[QuantizedWeight], first: int) -> None:
        """`store` consecutive experts, with the launches of one."""
        if any(Layout.of(weight).stacked(self.layout.experts) != self.layout for weight in weights):
            for expert, weight in enumerate(weights, first):
                self.store(layer, weight, expert)
            return
        self._write(layer, pack_stack(self.layout, weights), slice(first, first + len(weights)))

    def _write(self, layer: Any, arrays: Mapping[str, Array], experts: int | slice | None) -> None:
        backend, buffers = self.backend, layer._buffers
        # transformers leaves the tag uninitialized. A layer on the meta device is refused here.
        backend.write(buffers[self.layout.tag], np.zeros(1, np.float32))
        check_buffers(self.layout, buffers, backend)
        for name, array in arrays.items():
            backend.write(buffers[name] if experts is None else buffers[name][experts], array)

    def store_shard(
        self, layer: Any, weight: QuantizedWeight, shard: "Shard | None", expert: int | None = None
    ) -> None:
        """`store` a rank's part of a weight, and keep what is needed to cut another like it."""
        if shard is not None:
            self.whole = self.whole or UnshardedWeight(shard, weight.shape, {})
            row = replace(weight.rows(np.arange(1)), scheme=weight.scheme)
            self.whole.weights[expert] = row.map(lambda array: to_numpy(array).copy())
        self.store(layer, shard.weight(weight) if shard else weight, expert)

    def weight(self, layer: Any, expert: int | None = None, rows: Array = None) -> QuantizedWeight:
        """The layer's weight, in arrays on its device; given `rows`, only those, beside them."""
        check_buffers(self.layout, layer._buffers, self.backend)
        arrays = {name: self.backend.array(layer._buffers[name]) for name in self.layout.buffers}
        if expert is not None:
            arrays = {name: array[expert] for name, array in arrays.items()}
        if rows is not None:
            arrays = {name: asarray_like(rows, array) for name, array in arrays.items()}
        return self.layout.unpack(arrays, rows)

    def dequantize(self, layer: Any, effective: bool = False) -> Tensor:
        """float32 [N, K], or [E, N, K] for a stack. `effective` includes the column scale."""
        convert = QuantizedWeight.effective if effective else QuantizedWeight.dequantize
        arrays = [convert(self.weight(layer, e)) for e in range(self.layout.experts) or [None]]
        whole = namespace(arrays[0]).stack(arrays) if self.layout.experts else arrays[0]
        return self.backend.tensor(whole, layer._buffers["codes"])

    def place(self, layer: Any, array: Array) -> Array:
        """An array on the device where the layer computes, to be quantized or packed there."""
        like = self.backend.anchor(layer)
        if isinstance(array, np.ndarray) and self.backend.device(like).type == "cpu":
            return array
        return self.backend.array(self.backend.tensor(array, like))

    # Running

    def mode(self) -> str:
        return (self.switch and self.switch()) or self.activations

    def run(
        self, x: Tensor, buffers: Buffers, bias: Tensor, experts: Tensor, key: Hashable
    ) -> Tensor:
        """The product for a contiguous x [M, K] and operands that have been checked.

        `key` stands for x's dtype and device.
        """
        mode = self.activations if self.switch is None else self.mode()
        product = self._products.get((key, mode))
        if product is None:
            product = self._products[key, mode] = product_of(self.spec, mode, self.backend, x)
        return product(x, buffers, bias, experts)

    def wrong_width(self, x: Tensor) -> QuantizationError:
        return QuantizationError(
            f"this layer takes inputs of width {self.layout.k}, but got the shape {list(x.shape)}"
        )


@cache
def layout_of(spec: str) -> Layout:
    fields = json.loads(spec)
    return Layout(**fields | {"scheme": Scheme.from_dict(fields["scheme"])})


def product_of(spec: str, mode: str, runtime: Runtime, x: Tensor) -> MatmulKernel:
    """The product of a layout for inputs of x's type and device."""
    dtype = runtime.dtype(x)
    if dtype not in FLOATS:
        raise QuantizationError(f"a quantized layer takes {', '.join(FLOATS)} inputs, not {dtype}")
    return product_for(problem_for(layout_of(spec), runtime.device(x), dtype, mode), runtime)
