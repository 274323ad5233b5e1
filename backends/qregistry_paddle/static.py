"""Quantized layers in a static program, where Paddle's own operators read the packed buffers."""

from collections.abc import Callable, Mapping

import numpy as np
import paddle
from paddle import Tensor

from qregistry.layers import graph
from qregistry.layers.operands import wrong_width
from qregistry.layout import Layout

_ON_TENSORS: dict[str, Callable[..., Tensor]] = {
    "Add": paddle.add,
    "Cast": lambda x, to: paddle.cast(x, to),
    "Div": paddle.floor_divide,
    "Equal": paddle.equal,
    "Floor": paddle.floor,
    "Gather": paddle.gather,
    "Identity": lambda x: x,
    "MatMul": paddle.matmul,
    "Max": paddle.maximum,
    "Min": paddle.minimum,
    "Mod": paddle.remainder,
    "Mul": paddle.multiply,
    "Pow": paddle.pow,
    "ReduceMax": paddle.max,
    "Shape": lambda x: paddle.shape(x).astype("int64"),
    "Sign": paddle.sign,
    "Sub": paddle.subtract,
    "Transpose": paddle.transpose,
}
# These take their constants as Python's numbers.
_ON_NUMBERS: dict[str, Callable[..., Tensor]] = {
    "CumSum": paddle.cumsum,
    "Range": lambda start, stop, step: paddle.arange(start, stop, step, "int64"),
    "ReduceSum": lambda x, axes: x.sum(axes, keepdim=True),
    "Reshape": paddle.reshape,
    "Slice": lambda x, starts, stops, axes: paddle.slice(x, axes, starts, stops),
    "TopK": lambda x, k: paddle.topk(x, k[0] if isinstance(k, list) else k)[1],
}


def whole_layer(cls: type[paddle.nn.Layer]) -> type[paddle.nn.Layer]:
    """Keep `to_static` from translating a layer's Python.

    With `full_graph`, it then just runs. Without, it runs between the graphs, on our kernels.
    """
    paddle.jit.marker.unified(cls.forward)
    return paddle.jit.marker.force_dynamic(cls)


def multiply(
    layout: Layout,
    buffers: Mapping[str, Tensor],
    x: Tensor,
    bias: Tensor | None,
    experts: Tensor | None,
    activations: str,
) -> Tensor:
    """As `Backend.multiply`."""
    if not x.shape or x.shape[-1] not in (layout.k, -1):
        raise wrong_width(layout, x)
    y = graph.multiply(
        layout,
        _symbols(buffers),
        _symbol(x).reshape(-1, layout.k),
        None if bias is None else _symbol(bias),
        None if experts is None else _symbol(experts),
        activations,
    )
    return paddle.reshape(y.value, [*(sizes(x)[:-1] if experts is None else [-1]), layout.n])


def one_expert(
    layout: Layout, buffers: Mapping[str, Tensor], number: int
) -> tuple[Layout, dict[str, Tensor]]:
    """Part of a stack, as a dense layer."""
    own = {
        name: paddle.slice(buffers[name], [0], [number], [number + 1]) for name in layout.buffers
    }
    return layout.stacked(0), own


def effective_rows(layout: Layout, buffers: Mapping[str, Tensor], ids: Tensor | None) -> Tensor:
    """In the layer's float type: [*ids.shape, K], or without ids the whole weight."""
    index = None if ids is None else _symbol(ids).reshape(-1)
    rows = graph.effective_rows(layout, _symbols(buffers), index)
    values = rows.cast(_symbol(buffers[layout.tag]).dtype).value
    return values if ids is None else paddle.reshape(values, [*sizes(ids), layout.k])


def sizes(x: Tensor) -> list[int | Tensor]:
    """A shape for `reshape`, where some lengths may be known only when the program runs."""
    return [paddle.shape(x)[axis] if size < 0 else size for axis, size in enumerate(x.shape)]


def _symbols(buffers: Mapping[str, Tensor]) -> dict[str, graph.Symbol]:
    return {name: _symbol(buffer) for name, buffer in buffers.items()}


def _symbol(tensor: Tensor) -> graph.Symbol:
    return graph.Symbol(_operator, tensor, tensor.dtype.name.lower())


def _operator(kind: str, /, *inputs: object, **attributes: object) -> Tensor:
    convert = np.ndarray.tolist if kind in _ON_NUMBERS else paddle.assign
    operands = [convert(each) if isinstance(each, np.ndarray) else each for each in inputs]
    return (_ON_NUMBERS.get(kind) or _ON_TENSORS[kind])(*operands, **attributes)
