"""The three matmuls of a trainable layer. A backend adds only its autograd wrapper."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from qregistry.base.arrays import FLOATS, Tensor
from qregistry.base.errors import QuantizationError
from qregistry.kernels.runtime import Runtime
from qregistry.kernels.training import codec
from qregistry.kernels.training.codec import PackedOperand
from qregistry.kernels.training.operands import CopyKind, Operand, Operands, operands_for
from qregistry.kernels.training.params import Quantizer

from .recipes import MMParams, QLinearParams

Saved = list[Any]  # the columnwise copies of x and of w: three tensors each, or None


class Call(NamedTuple):
    """What the backward pass must know of a forward pass, besides its tensors."""

    rows: int
    x_dtype: str
    w_dtype: str
    needs_dx: bool
    needs_dw: bool


class LinearMatmuls:
    """One layer's matmuls and their state.

    Attributes:
        transposed: The layer holds its weight as [K, N].
        seed: With `steps`, the number of backward passes so far, it decides stochastic rounding.
        input_amax: The largest finite input magnitude so far, for a checkpoint's input scale.
    """

    def __init__(
        self,
        params: QLinearParams,
        runtime: Runtime,
        shape: tuple[int, int],
        transposed: bool,
        seed: tuple[int, ...],
    ) -> None:
        self.params = params
        self.runtime = runtime
        self.n, self.k = shape
        self.transposed = transposed
        self.seed = seed
        self.steps = 0
        self.input_amax: Tensor | None = None

    def call(self, x: Tensor, weight: Tensor, needs_dx: bool, needs_dw: bool) -> Call:
        """Check the operands, which kernels trust."""
        runtime = self.runtime
        if not len(x.shape) or x.shape[-1] != self.k:
            raise QuantizationError(
                f"this layer takes inputs of width {self.k}, but got the shape {list(x.shape)}"
            )
        if tuple(weight.shape) != ((self.k, self.n) if self.transposed else (self.n, self.k)):
            raise QuantizationError("this layer's weight has changed its shape; prepare it again")
        if runtime.device(x) != runtime.device(weight):
            raise QuantizationError(
                f"the input is on {runtime.device(x)}, but the layer on {runtime.device(weight)}"
            )
        dtypes = runtime.dtype(x), runtime.dtype(weight)
        if not FLOATS.keys() >= set(dtypes):
            raise QuantizationError(
                f"a trainable layer takes {', '.join(FLOATS)}; its input is {dtypes[0]} and its "
                f"weight {dtypes[1]}"
            )
        return Call(math.prod(x.shape[:-1]), *dtypes, needs_dx, needs_dw)

    def forward(
        self, call: Call, x: Tensor, weight: Tensor, bias: Tensor | None
    ) -> tuple[Tensor, Saved]:
        """y for a contiguous x [M, K] with at least one row, and what `backward` needs."""
        params, operands = self.params, self._operands(call, x)
        x_kinds: list[CopyKind] = ["operand", "packed" if call.needs_dw else None]
        w_kinds: list[CopyKind] = ["operand", "packed" if call.needs_dx else None]
        x_row, x_column = _copies(operands, x, params.x_quantizer, x_kinds)
        w_row, w_column = self.weight_copies(operands, weight, w_kinds)
        self._observe(x_row.amax)
        y = operands.multiply(x_row, w_row, bias, _dtype(params.mm_fprop, call.x_dtype))
        return y, [*(x_column or [None] * 3), *(w_column or [None] * 3)]

    def backward(self, call: Call, g: Tensor, saved: Saved) -> tuple[Tensor | None, Tensor | None]:
        """dx and dw for a contiguous g [M, N]. dw is laid out as the layer's weight is."""
        params, operands = self.params, self._operands(call, g)
        kinds: list[CopyKind] = ["operand" if on else None for on in (call.needs_dx, call.needs_dw)]
        self.steps += 1
        g_row, g_column = _copies(operands, g, params.g_quantizer, kinds, (*self.seed, self.steps))
        dx = dw = None
        if g_row:
            w_column = _restore(operands, saved[3:], params.w_quantizer, self.n)
            dx = operands.multiply(g_row, w_column, None, _dtype(params.mm_dgrad, call.x_dtype))
        if g_column:
            x_column = _restore(operands, saved[:3], params.x_quantizer, call.rows)
            a, b = (x_column, g_column) if self.transposed else (g_column, x_column)
            dw = operands.multiply(a, b, None, _dtype(params.mm_wgrad, call.w_dtype))
        return dx, dw

    def weight_copies(self, operands: Operands, weight: Tensor, kinds: list[CopyKind]) -> list[Any]:
        """A weight takes no transform, so one that is held transposed just swaps its copies."""
        order = slice(None, None, -1 if self.transposed else 1)
        return _copies(operands, weight, self.params.w_quantizer, kinds[order])[order]

    def _operands(self, call: Call, like: Tensor) -> Operands:
        return operands_for(self.runtime, self.runtime.device(like), call.x_dtype)

    def _observe(self, amax: Tensor) -> None:
        device, seen = self.runtime.device, self.input_amax
        finite = amax - amax + amax  # infinity becomes NaN, which fmax passes over
        if seen is not None and device(seen) == device(amax):
            finite = finite.fmax(seen)
        self.input_amax = finite


def _copies(
    operands: Operands,
    matrix: Tensor,
    quantizer: Quantizer | None,
    kinds: Sequence[CopyKind],
    seed: tuple[int, ...] = (),
) -> list[Any]:
    if quantizer:
        keys = codec.keys(*seed) if quantizer.stochastic_rounding else [0, 0]
        return operands.quantize(matrix, quantizer, kinds, keys)

    def copy(kind: CopyKind, view: Tensor) -> tuple | None:
        if kind == "packed":  # it waits for the backward pass as it is, in the place of codes
            return view, None, None
        return operands.unquantized(view) if kind else None

    return [copy(kinds[0], matrix), copy(kinds[1], matrix.T)]


def _restore(operands: Operands, saved: Saved, quantizer: Quantizer | None, rows: int) -> Operand:
    if quantizer is None:
        return operands.unquantized(saved[0])
    return operands.expand(PackedOperand(*saved), quantizer, codec.flipped_width(rows, quantizer))


def _dtype(matmul: MMParams | None, default: str) -> str:
    return matmul.out_dtype if matmul and matmul.out_dtype else default
