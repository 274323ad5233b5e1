"""`x @ W.T + bias` in a graph, for any number of rows. Inputs are not rounded."""

import numpy as np

from qregistry.base.errors import QuantizationError
from qregistry.layout import Layout

from .symbols import Symbol
from .weights import Buffers, rotate, scale_columns, values


def multiply(
    layout: Layout,
    buffers: Buffers,
    x: Symbol,
    bias: Symbol | None,
    experts: Symbol | None,
    activations: str,
) -> Symbol:
    """As `MatmulKernel.__call__`."""
    if activations == "native" and layout.scheme.input:
        raise QuantizationError(
            f"this graph cannot round the inputs of {layout.scheme}, as activations='native' asks. "
            "Use 'auto' or 'a16', which leave them in float."
        )
    if experts is None:
        return _product(layout, buffers, x, bias)
    tokens, places, exists = _group(experts.cast("int64"), layout.experts, x.length())
    y = _product(layout, buffers, x.take(tokens, 0).reshape(layout.experts, -1, layout.k), bias)
    return y.reshape(-1, layout.n).take(places, 0) * exists.cast(x.dtype)


def _product(layout: Layout, buffers: Buffers, x: Symbol, bias: Symbol | None) -> Symbol:
    inputs = rotate(layout, scale_columns(layout, buffers, x)).cast(x.dtype)
    order = (0, 2, 1) if layout.experts else (1, 0)
    y = inputs @ values(layout, buffers).cast(x.dtype).transpose(*order)
    if bias is None:
        return y
    return y + (bias.reshape(-1, 1, layout.n) if layout.experts else bias).cast(x.dtype)


def _group(experts: Symbol, count: int, tokens: Symbol) -> tuple[Symbol, Symbol, Symbol]:
    """Give each expert as many slots as the busiest one needs, for one batched matmul.

    Returns:
        The token in each slot, the slot of each output row, and whether that row's expert exists.
    """
    numbers = experts.arange(count).reshape(count, 1)
    chosen = experts.reshape(1, -1).equals(numbers)
    so_far = chosen.cumsum(1)
    totals = chosen.sum(1)
    slots = totals.apply("ReduceMax").reshape(1).apply("Max", np.array([1]))
    rows = (chosen * so_far).largest(slots)  # an expert's last row comes first
    places = (chosen * (numbers * slots + totals - so_far)).sum(0)
    tokens = rows * tokens // experts.length()
    return tokens.reshape(-1), places.reshape(-1), chosen.sum(0).reshape(-1, 1)
