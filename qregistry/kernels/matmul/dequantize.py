"""Dequantize with array operations, then use the vendor's matmul: the fallback on any GPU.

Unlike the reference, it never waits for the device and uploads nothing per call, so a graph can
capture it. It works in the order of the stored columns, and in the input's type.
"""

from collections.abc import Callable, Hashable, Iterator
from functools import partial, reduce
from operator import add
from typing import NamedTuple

import array_api_compat

from qregistry.base.arrays import Array, Tensor, asarray_like, bitcast, cast, ceil_div, namespace
from qregistry.kernels.runtime import Runtime
from qregistry.layout import STRIP, TILE, Layout
from qregistry.numerics.elements import Table, decode_scale
from qregistry.numerics.hadamard import sylvester

from .reference import Buffers, MatmulKernel, MatmulSpec

PANEL = 1 << 26  # weights dequantized at a time: enough for the vendor's matmul to fill a GPU

# A small float in the top of a byte: the shift and mask that make it a float16, and the unit.
_AS_FLOAT16 = {"e4m3": (7, -0x4080, 2.0**8), "e2m1": (5, -0x7200, 2.0**14)}
_constants: dict[tuple[Hashable, type, str], Array] = {}


def panels(n: int, width: int) -> list[slice]:
    """Nearly equal ranges of whole tiles, each of about `PANEL` weights at most."""
    step = ceil_div(n, ceil_div(n * width, PANEL) * TILE) * TILE
    return [slice(start, min(start + step, n)) for start in range(0, n, step)]


class Blocks(NamedTuple):
    """Rows gathered into blocks of `height` places that share an expert.

    Attributes:
        owners: Each block's expert.
        places: Each row's place among those of all blocks.
    """

    owners: Array
    places: Array
    height: int

    @classmethod
    def of(cls, ids: Array, experts: int) -> "Blocks":
        """Their number depends on the sizes alone, and is at most twice that of the experts."""
        xp, rows = namespace(ids), len(ids)
        if rows <= 2 * experts:
            return cls(ids, _arange(ids, rows), 1)
        height, order = ceil_div(rows, experts), xp.argsort(ids)
        ranked = ids[order]
        starts = xp.searchsorted(ranked, _arange(ids, experts + 1))
        spans = (starts[1:] - starts[:-1] + height - 1) // height
        ends = spans.cumsum(0)
        owners = xp.searchsorted(ends, _arange(ids, rows // height + experts), side="right")
        places = xp.empty_like(ids)
        places[order] = ((ends - spans) * height - starts[:-1])[ranked] + _arange(ids, rows)
        return cls(owners.clip(0, experts - 1), places, height)


class DequantizingMatmul(MatmulKernel):
    def __init__(self, spec: MatmulSpec, runtime: Runtime) -> None:
        super().__init__(spec, runtime)
        self.columns = self.layout.width if self.layout.gathered else self.layout.k

    def __call__(
        self, x: Tensor, buffers: Buffers, bias: Tensor | None, experts: Tensor | None = None
    ) -> Tensor:
        runtime, inputs = self.runtime, self.operands(x, buffers, experts)
        if experts is not None:
            return self._by_expert(inputs, buffers, bias, experts, transposed=True)
        y = runtime.empty(x, (x.shape[0], self.layout.n))
        for rows in panels(self.layout.n, self.layout.width):
            weight = self.weights(buffers, None, rows)[0]
            runtime.matmul(inputs, weight, None if bias is None else bias[rows], y[:, rows])
        return y

    def input_gradient(self, dy: Tensor, buffers: Buffers, experts: Tensor | None = None) -> Tensor:
        layout, array = self.layout, self.runtime.array
        if experts is None:
            each = panels(layout.n, layout.width)
            parts = (dy[:, rows] @ self.weights(buffers, None, rows)[0] for rows in each)
            dx = reduce(add, (cast(array(part), "float32") for part in parts))
        else:
            stacked = self._by_expert(dy, buffers, None, experts, transposed=False)
            dx = cast(array(stacked), "float32")
        if layout.gathered:
            xp, columns = namespace(dx), self._columns(buffers, experts)
            dx = xp.take_along_axis(dx, xp.argsort(columns, axis=1)[:, -layout.k :], axis=1)
        return self.untransform(dx, dy, buffers, experts)

    def operands(self, x: Tensor, buffers: Buffers, experts: Tensor | None) -> Tensor:
        """The input as `weights` meet it. Only a transformed one has a row for each expert."""
        if not self.spec.transforms_inputs:
            return x
        inputs = self.transform(x, buffers, experts)
        if self.layout.gathered:
            xp, columns = namespace(inputs), self._columns(buffers, experts)
            gathered = xp.take_along_axis(inputs, columns.clip(0, self.layout.k - 1), axis=1)
            inputs = xp.where(columns >= 0, gathered, xp.zeros_like(gathered[:1, :1]))
        return self.runtime.tensor(inputs, x, self.spec.dtype)

    def rotate(self, values: Array) -> Array:
        return rotate_on_device(values, self.layout.scheme.hadamard)

    def weights(self, buffers: Buffers, owners: Array | None, rows: slice) -> Tensor:
        """[owners, rows, columns] of these experts' values, or [1, rows, columns] of a layer's."""
        runtime, layout = self.runtime, self.layout
        first, stop = rows.start // TILE, ceil_div(rows.stop, TILE)
        count = 1 if owners is None else len(owners)
        out = runtime.empty(
            buffers["codes"], (count, (stop - first) * TILE, layout.width), self.spec.dtype
        )
        self.dequantize(buffers, owners, slice(first, stop), out)
        return out[:, : rows.stop - rows.start, : self.columns]

    def dequantize(self, buffers: Buffers, owners: Array | None, tiles: slice, out: Tensor) -> None:
        """Write whole tiles, with their padding."""
        layout, grid = self.layout, self.layout.scheme.weight

        def stored(name: str, *shape: int) -> Array:
            """The wanted tiles of all owners, along one axis."""
            array = self.runtime.array(buffers[name]).reshape(layout.experts or 1, layout.tiles, -1)
            return (array[:, tiles] if owners is None else array[owners, tiles]).reshape(-1, *shape)

        def by_group(name: str) -> Array:
            groups = stored(name, layout.chunks, layout.scale_rows)
            return namespace(groups).matrix_transpose(groups)[..., None]

        if grid.number.has_code_map:
            code_map = bitcast(stored("code_map", 2), "float32")
            values, unit = grid.number.decode(stored("codes", layout.width // 4), code_map), 1.0
        else:
            values, unit = _decode(stored("codes"), layout)
        values = values.reshape(-1, TILE, layout.chunks, layout.chunk)
        if grid.zero_point:
            values = values - cast(by_group("zeros"), "int16" if layout.bits == 8 else "int8")
        scales = scale_values(by_group("scales"), grid.scale) * unit
        if grid.second_scale:
            scales = scales * bitcast(stored("second_scale", TILE, 1, 1), "float32")
        target = self.runtime.array(out).reshape(values.shape)
        namespace(values).multiply(values, scales, out=target)

    def _columns(self, buffers: Buffers, experts: Tensor | None) -> Array:
        columns = self.per_row("columns", buffers, experts)
        assert columns is not None
        return cast(columns, "int64").reshape(-1, self.layout.width)

    def _by_expert(
        self, x: Tensor, buffers: Buffers, bias: Tensor | None, experts: Tensor, transposed: bool
    ) -> Tensor:
        """Each row times its expert's weight, or that weight's transpose."""
        runtime, layout = self.runtime, self.layout
        asked, inputs = cast(runtime.array(experts), "int64"), runtime.array(x)
        xp, ids = namespace(asked), asked.clip(0, layout.experts - 1)
        blocks = Blocks.of(ids, layout.experts)
        shape = len(blocks.owners) * blocks.height
        sources = xp.zeros(shape, dtype=ids.dtype, device=array_api_compat.device(ids))
        sources[blocks.places] = _arange(ids, len(ids)) // (len(ids) // len(inputs))
        stacked = runtime.tensor(inputs[sources].reshape(-1, blocks.height, inputs.shape[1]), x)
        results = []
        for batch in self._batches(len(blocks.owners)):
            weights = self.weights(buffers, blocks.owners[batch], slice(0, layout.n))
            results.append(runtime.array(stacked[batch] @ (weights.mT if transposed else weights)))
        y = xp.concat(results).reshape(shape, -1)[blocks.places]
        if bias is not None:
            y = y + runtime.array(bias)[ids]
        y = xp.where((ids == asked)[:, None], y, xp.zeros_like(y[:1, :1]))
        return runtime.tensor(y, x, self.spec.dtype)

    def _batches(self, blocks: int) -> Iterator[slice]:
        step = max(1, PANEL // (self.layout.n * self.layout.width))
        return (slice(start, start + step) for start in range(0, blocks, step))


def scale_values(bits: Array, kind: str) -> Array:
    """`decode_scale`, without the table that it would upload."""
    if kind != "e4m3":
        return decode_scale(bits, kind)
    halves, unit = _as_float16(bits, kind)
    return cast(halves, "float32") * unit


def rotate_on_device(values: Array, block: int) -> Array:
    """`rotate`, as one matmul."""
    if block <= 1:
        return values
    matrix = constant_like(values, f"hadamard {block}", partial(sylvester, block))
    return (values.reshape(-1, block) @ matrix).reshape(values.shape)


def constant_like(like: Array, name: Hashable, make: Callable[[], Array]) -> Array:
    """A small constant on the device of `like`, uploaded once."""
    key = name, type(like), str(array_api_compat.device(like))
    if key not in _constants:
        _constants[key] = asarray_like(like, make())
    return _constants[key]


def _decode(codes: Array, layout: Layout) -> tuple[Array, float]:
    """Tiles of codes as numbers, row by row, and the value of one of their units."""
    number = layout.scheme.weight.number
    if layout.planes:
        codes = _unsigned_codes(codes, layout)
    if isinstance(number, Table):
        return constant_like(codes, number, lambda: number.table)[cast(codes, "int32")], 1.0
    if number.packed_as in _AS_FLOAT16:
        return _as_float16(codes << 4 if layout.planes else codes, number.packed_as)
    values = bitcast(codes, "int8")
    return values - layout.code_offset if layout.planes else values, 1.0


def _unsigned_codes(codes: Array, layout: Layout) -> Array:
    """Tiles of bit planes as a byte for each code, row by row."""
    xp, strips = namespace(codes), layout.width // STRIP
    stored = bitcast(codes, "uint8").reshape(-1, strips, layout.bits, TILE * STRIP // 8)
    parts, lowest = [], 0
    for width in layout.planes:
        octets = stored[:, :, lowest : lowest + width].reshape(-1, strips, TILE, 8 * width, 2)
        octets = xp.permute_dims(octets, (0, 2, 1, 4, 3))  # [tile, row, strip, half, word]
        fields = xp.stack([octets >> shift for shift in range(0, 8, width)], axis=4)
        fields &= (1 << width) - 1
        parts.append((fields << lowest if lowest else fields).reshape(-1, layout.width))
        lowest += width
    return reduce(add, parts)


def _as_float16(octets: Array, element: str) -> tuple[Array, float]:
    shift, mask, unit = _AS_FLOAT16[element]
    bits = cast(bitcast(octets, "int8"), "int16")
    bits <<= shift
    bits &= mask
    return bitcast(bits, "float16"), unit


def _arange(like: Array, count: int) -> Array:
    return namespace(like).arange(count, dtype=like.dtype, device=array_api_compat.device(like))
