"""Dequantize and multiply: the last resort, the oracle of every other kernel, and their base."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from qregistry.base.arrays import Array, Tensor, asarray_like, bitcast, cast, namespace, to_numpy
from qregistry.kernels.runtime import Device, Runtime
from qregistry.layout import TILE, Layout
from qregistry.numerics.hadamard import rotate
from qregistry.numerics.quantizers import fake_quantize
from qregistry.numerics.scheme import Grid

if TYPE_CHECKING:
    from .cpu.bound import BoundMatmul

Buffers = Mapping[str, Tensor]
# Each kernel's weight parameters, in order. A buffer that a layout lacks is passed as null.
WEIGHT_BUFFERS = ("codes", "scales", "zeros", "second_scale", "code_map")
PANEL = 1 << 22  # weights dequantized at a time


@dataclass(frozen=True)
class MatmulSpec:
    """Everything that decides a kernel. The number of rows is not part of it."""

    layout: Layout
    device: Device
    dtype: str  # of the input, the bias and the output
    quantize_inputs: bool

    @property
    def input_grid(self) -> Grid | None:
        """Where the scheme names none, groups so small that the weights' error hides theirs."""
        if not self.quantize_inputs:
            return None
        scheme = self.layout.scheme
        return scheme.input or Grid("int8", (1, 32 if scheme.weight.number.bits <= 4 else 16))

    @property
    def transforms_inputs(self) -> bool:
        """Whether an input is scaled, rotated, rounded or reordered before it meets the codes."""
        layout, scheme = self.layout, self.layout.scheme
        return layout.gathered or scheme.column_scale or scheme.hadamard > 1 or self.quantize_inputs


class MatmulKernel:
    """One spec's matmul. It holds no weights, so all layers of one layout share it."""

    vendor_rows = math.inf  # from this many, a call uses the framework's matmul and beats `bind`'s

    def __init__(self, spec: MatmulSpec, runtime: Runtime) -> None:
        self.spec = spec
        self.layout = spec.layout
        self.runtime = runtime

    def __call__(
        self, x: Tensor, buffers: Buffers, bias: Tensor | None, experts: Tensor | None = None
    ) -> Tensor:
        """`x @ W.T + bias` for a contiguous x [M, K] with at least one row.

        A stack of experts takes `experts`, contiguous int32 [P] with P a multiple of M, and returns
        [P, N]: row p is expert `experts[p]` applied to `x[p // (P // M)]`, or zeros where no such
        expert exists. Its bias is [E, N].
        """
        runtime = self.runtime
        inputs = self.transform(x, buffers, experts)
        y = _zeros(inputs, self.layout.n)
        for expert, tokens, rows, weight in self._panels(buffers, experts):
            part = inputs[tokens] @ weight.T
            if bias is not None:
                part += cast(runtime.array(bias)[expert][rows], "float32")
            y[tokens, rows] = part
        return runtime.tensor(y, x, self.spec.dtype)

    def bind(self, buffers: Buffers, bias: Tensor | None) -> "BoundMatmul | None":
        """This matmul for compiled code on a CPU, if it runs without Python."""
        return None

    def input_gradient(self, dy: Tensor, buffers: Buffers, experts: Tensor | None = None) -> Tensor:
        """`dy @ W`, a panel of W at a time. Gradients pass straight through input rounding."""
        outputs = cast(self.runtime.array(dy), "float32")
        dx = _zeros(outputs, self.layout.k)
        for _, tokens, rows, weight in self._panels(buffers, experts):
            dx[tokens] += outputs[tokens, rows] @ weight
        return self.untransform(dx, dy, buffers, experts)

    def untransform(
        self, dx: Array, dy: Tensor, buffers: Buffers, experts: Tensor | None
    ) -> Tensor:
        """The gradient of the input, from the float32 one of `transform`'s result."""
        dx = self.rotate(dx)
        if self.layout.scheme.column_scale:
            dx *= self.per_row("column_scale", buffers, experts)
        return self.runtime.tensor(dx, dy, self.spec.dtype)

    def transform(self, x: Tensor, buffers: Buffers, experts: Tensor | None) -> Array:
        """The input as the weight's `values()` meet it: float32, one row per output row."""
        scheme = self.layout.scheme
        inputs = cast(self.runtime.array(x), "float32")
        if experts is not None:
            inputs = namespace(inputs).repeat(inputs, experts.shape[0] // len(inputs), axis=0)
        if scheme.column_scale:
            inputs = inputs * self.per_row("column_scale", buffers, experts)
        inputs = self.rotate(inputs)
        if grid := self.spec.input_grid:
            scale = self.per_row("input_scale", buffers, experts)
            zero = self.per_row("input_zero", buffers, experts)
            inputs = fake_quantize(inputs, grid, scale, zero)
        return inputs

    def rotate(self, values: Array) -> Array:
        return rotate(values, self.layout.scheme.hadamard)

    def per_row(self, name: str, buffers: Buffers, experts: Tensor | None) -> Array | None:
        """A buffer that acts on inputs; for a stack, the one of each row's expert."""
        if name not in self.layout.buffers:
            return None
        values = self.runtime.array(buffers[name])
        if experts is not None:
            values = values[self.runtime.array(experts).clip(0, self.layout.experts - 1)]
        return values if name == "columns" else bitcast(values, "float32")

    def expand(self, buffers: Buffers, start: int, stop: int) -> Array:
        """Rows of one weight's `values()`, from a multiple of 64."""
        arrays = {name: self.runtime.array(buffers[name]) for name in self.layout.buffers}
        rows = asarray_like(arrays["codes"], np.arange(start, stop))
        return self.layout.unpack(arrays, rows).values()

    def panels(self) -> Iterator[slice]:
        """Ranges of rows that are small enough to dequantize."""
        n = self.layout.n
        step = max(1, PANEL // (self.layout.width * TILE)) * TILE
        return (slice(start, min(start + step, n)) for start in range(0, n, step))

    def _panels(self, buffers: Buffers, experts: Tensor | None) -> Iterator[tuple]:
        """(expert, its tokens, a range of rows, their values) over all the work."""
        work: list[tuple] = [(..., slice(None), buffers)]
        if experts is not None:
            owners = self.runtime.array(experts)
            work = [
                (e, owners == e, {name: buffers[name][e] for name in self.layout.buffers})
                for e in np.unique(to_numpy(owners)).tolist()
                if 0 <= e < self.layout.experts
            ]
        for expert, tokens, own in work:
            for rows in self.panels():
                yield expert, tokens, rows, self.expand(own, rows.start, rows.stop)


def _zeros(like: Array, columns: int) -> Array:
    xp = namespace(like)
    return xp.tile(xp.zeros_like(like[:, :1]), (1, columns))
