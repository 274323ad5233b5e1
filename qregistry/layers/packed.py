"""Writing, reading and multiplying by packed buffers, whoever holds them."""

import json
from collections.abc import Hashable, Sequence
from dataclasses import asdict, replace
from functools import cache

import numpy as np

from qregistry.backend import Backend
from qregistry.base.arrays import FLOATS, Array, Tensor, asarray_like, namespace
from qregistry.base.errors import QuantizationError
from qregistry.kernels import matmul_for, problem_for
from qregistry.kernels.matmul.reference import Buffers, MatmulKernel
from qregistry.kernels.runtime import Runtime
from qregistry.layout import Layout
from qregistry.numerics.scheme import Scheme
from qregistry.numerics.weight import QuantizedWeight

from .operands import check_buffers
from .stacking import pack_stack

Write = tuple[Tensor, Array]  # the arguments of one `Backend.write`


class Packing:
    """A layout on a backend, with its kernels. A layer or a `PackedWeight` has the buffers.

    Attributes:
        spec: The layout as text, for compilers that take only plain arguments.
        buffer_names: The layout's buffers, and then its tag. The tag is one float: its name makes
            a state dict of another scheme fail to load, and its type follows the model's.
    """

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self._kernels: dict[Hashable, MatmulKernel] = {}

    def __getstate__(self) -> dict[str, object]:
        return self.__dict__ | {"_kernels": {}}

    def set_layout(self, layout: Layout) -> None:
        self.layout = layout
        self.scheme = layout.scheme
        self.spec = json.dumps(asdict(layout))
        self.buffer_names = (*layout.buffers, layout.tag)
        self._kernels = {}

    def pack(
        self, buffers: Buffers, weights: Sequence[QuantizedWeight], first: int = 0
    ) -> list[Write]:
        """The writes that store one dense weight, or consecutive experts from `first` on."""
        layout = self.layout
        for expert, weight in enumerate(weights, first):
            if Layout.of(weight).stacked(layout.experts) != layout:
                subject = f"expert {expert}" if layout.experts else "the new weight"
                raise QuantizationError(
                    f"{subject} is {list(weight.shape)} in {weight.scheme}, but must share one "
                    f"scheme and shape with the others: {[layout.n, layout.k]} in {self.scheme}"
                )
        if not layout.experts:
            return [(buffers[name], array) for name, array in layout.pack(weights[0]).items()]
        experts = slice(first, first + len(weights))
        return [(buffers[name][experts], a) for name, a in pack_stack(layout, weights).items()]

    def write(self, buffers: Buffers, weights: Sequence[QuantizedWeight], first: int = 0) -> None:
        # New memory leaves the tag uninitialized. Buffers on the meta device are refused here.
        self.backend.write(buffers[self.layout.tag], np.zeros(1, np.float32))
        check_buffers(self.layout, buffers, self.backend)
        for tensor, array in self.pack(buffers, weights, first):
            self.backend.write(tensor, array)

    def unpack(
        self, buffers: Buffers, expert: int | None = None, rows: Array | None = None
    ) -> QuantizedWeight:
        """The weight, in arrays on the buffers' device; given `rows`, only those, on theirs."""
        check_buffers(self.layout, buffers, self.backend)
        arrays = {name: self.backend.array(buffers[name]) for name in self.layout.buffers}
        if expert is not None:
            arrays = {name: array[expert] for name, array in arrays.items()}
        if rows is not None:
            arrays = {name: asarray_like(rows, array) for name, array in arrays.items()}
        return self.layout.unpack(arrays, rows)

    def first_row(self, buffers: Buffers, expert: int | None, like: Array) -> QuantizedWeight:
        """One row on the device of `like`. It has the scheme, and all that acts on inputs."""
        row = self.unpack(buffers, expert, asarray_like(like, [0]))
        return replace(row, scheme=self.scheme)

    def floats(self, buffers: Buffers, effective: bool = False) -> Tensor:
        """float32 [N, K], or [E, N, K] for a stack. `effective` includes the column scale."""
        convert = QuantizedWeight.effective if effective else QuantizedWeight.dequantize
        if self.layout.experts:
            arrays = [convert(self.unpack(buffers, e)) for e in range(self.layout.experts)]
            values = namespace(arrays[0]).stack(arrays)
        else:
            values = convert(self.unpack(buffers))
        return self.backend.tensor(values, buffers["codes"])

    def run(
        self,
        x: Tensor,
        buffers: Buffers,
        bias: Tensor | None,
        experts: Tensor | None,
        activations: str,
        key: Hashable,
    ) -> Tensor:
        """Multiply a contiguous x [M, K] by checked operands. `key` is x's dtype and device."""
        kernel = self._kernels.get((key, activations))
        if kernel is None:
            kernel = kernel_for_input(self.spec, activations, self.backend, x)
            self._kernels[key, activations] = kernel
        return kernel(x, buffers, bias, experts)


def array_on(like: Tensor, array: Array, backend: Backend) -> Array:
    """An array on the device of a tensor, to be quantized or packed there."""
    if isinstance(array, np.ndarray) and backend.device(like).type == "cpu":
        return array
    return backend.array(backend.tensor(array, like))


@cache
def layout_of(spec: str) -> Layout:
    fields = json.loads(spec)
    return Layout(**fields | {"scheme": Scheme.from_dict(fields["scheme"])})


def kernel_for_input(spec: str, activations: str, runtime: Runtime, x: Tensor) -> MatmulKernel:
    """The kernel of a layout for inputs of x's type and device."""
    dtype = runtime.dtype(x)
    if dtype not in FLOATS:
        raise QuantizationError(f"a quantized layer takes {', '.join(FLOATS)} inputs, not {dtype}")
    matmul = problem_for(layout_of(spec), runtime.device(x), dtype, activations)
    return matmul_for(matmul, runtime, x)
