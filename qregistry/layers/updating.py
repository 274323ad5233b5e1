"""New floats for packed buffers: of a dense layer, or of a batch of consecutive experts."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from qregistry.base.arrays import Array, Module, asarray_like, bitcast, cast, namespace
from qregistry.kernels.matmul.reference import Buffers
from qregistry.kernels.quantizing import loops_for
from qregistry.numerics.quantizers import quantize_stack
from qregistry.numerics.scheme import Shape
from qregistry.numerics.weight import QuantizedWeight

from .linear import PackedLinearMethod
from .operands import check_buffers
from .packed import Packing, Write
from .requantizing import quantize_like
from .stacking import INPUT_ARRAYS, cut_stack


def requantize(
    method: PackedLinearMethod, layer: Module, floats: Sequence[Array], first: int = 0
) -> list[Write]:
    """The writes that put unsharded floats [N, K] into a layer, from expert `first` on."""
    buffers, layout = method.backend.buffers(layer), method.layout
    floats = [method.place(layer, each) for each in floats]
    if not (method.shard and method.whole):
        return method.pack(buffers, quantize_for(method, buffers, floats, first), first)
    check_buffers(layout, buffers, method.backend)
    experts = range(first, first + len(floats)) if layout.experts else [None]
    rows = [method.whole.weights[expert] for expert in experts]
    weights = _quantize_stack_like(rows, method.whole.shape, floats)
    return method.pack(buffers, cut_stack(weights, method.shard.weight), first)


def quantize_for(
    packing: Packing, buffers: Buffers, floats: Sequence[Array], first: int
) -> list[QuantizedWeight]:
    """Weights that fit the buffers, and keep their input scales and order of groups."""
    rows = _present_rows(packing, buffers, floats, first)
    return _quantize_stack_like(rows, (packing.layout.n, packing.layout.k), floats)


def _present_rows(
    packing: Packing, buffers: Buffers, floats: Sequence[Array], first: int
) -> list[QuantizedWeight]:
    """For each weight that `floats` replace, a row that has all that acts on its inputs."""
    if not packing.layout.experts:
        return [packing.first_row(buffers, None, floats[0])]
    experts = range(first, first + len(floats))
    if packing.scheme.permuted:
        return [packing.first_row(buffers, expert, floats[0]) for expert in experts]
    row = packing.first_row(buffers, first, floats[0])
    stacks = {
        name: bitcast(packing.backend.array(buffers[name]), "float32")
        for name in INPUT_ARRAYS
        if name in packing.layout.buffers
    }
    return [replace(row, **{name: stack[e] for name, stack in stacks.items()}) for e in experts]


def _quantize_stack_like(
    rows: Sequence[QuantizedWeight], shape: Shape, floats: Sequence[Array]
) -> list[QuantizedWeight]:
    """`quantize_like` for each pair of a row, on any device, and floats."""
    xp, scheme, move = namespace(floats[0]), rows[0].scheme, partial(asarray_like, floats[0])
    if len(floats) == 1 or scheme.permuted or any(tuple(each.shape) != shape for each in floats):
        pairs = zip(rows, floats, strict=True)
        return [quantize_like(row.map(move), shape, each) for row, each in pairs]
    kept = {
        name: move(namespace(rows[0].codes).stack([getattr(row, name) for row in rows]))
        for name in rows[0].arrays().keys() & INPUT_ARRAYS
    }
    if scheme.column_scale:
        floats = list(cast(xp.stack(floats), "float32") / kept["column_scale"][:, None])
    return [
        replace(weight, scheme=scheme, **{name: stack[expert] for name, stack in kept.items()})
        for expert, weight in enumerate(quantize_stack(floats, scheme, loops_for(floats[0])))
    ]
