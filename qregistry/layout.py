"""The one packing that every kernel reads, on every device.

A weight is padded to T tiles of 64 rows and S strips of 128 columns. Its buffers are:

    codes         2 to 6 bits: int16 [T, S, 16 * bits, 32]. Integers are stored plus half their
                  range. Codes are cut into bit planes of 4, 2 and 1 bits, the lowest bits in the
                  widest plane, and a tile's strip is its planes one after the other. A plane of b
                  bits is [64, 8 b] words; field j of word c is column 8 b * j + c of the strip.
                  So one shift and one mask line any plane up with the nibbles of a 4-bit one.
                  7 and 8 bits: uint8 [64 T, 128 S], row-major; integers in two's complement.
                  Convolutional codes, four values to a byte: uint8 [64 T, 32 S], row-major.
    scales        [T, C, R] bits of the scale type: one per `chunk` columns, and one per row
                  (R = 64) or for the whole tile (R = 1). Padding has finite values.
    zeros         int8 [T, C, R], in signed code units
    second_scale  float32 [64 T]
    code_map      float32 [64 T, 2]
    columns       int32 [128 S]: the input column that each stored column multiplies, -1 for none
    groups        int32 [C]: the group that each chunk came from; only `unpack` reads it
    column_scale  float32 [K];  input_scale, input_zero: float32 [1]

Float32 buffers are held as int32, so casting a model to another dtype cannot touch them. A stack
of experts has one more axis in front of every buffer.
"""

import math
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from qregistry.base.arrays import (
    Array,
    asarray_like,
    bitcast,
    cast,
    ceil_div,
    namespace,
    pad,
    to_numpy,
)
from qregistry.numerics.elements import SCALE_CARRIERS, decode_scale, encode_scale
from qregistry.numerics.scheme import Scheme, Shape
from qregistry.numerics.weight import QuantizedWeight

TILE = 64
STRIP = 128
MIN_CHUNK = 16
CACHED_CODES = 1 << 18  # that a CPU packs at a time
FLOAT_BUFFERS = ("second_scale", "code_map", "column_scale", "input_scale", "input_zero")


@dataclass(frozen=True)
class Layout:
    """The geometry of a packed weight.

    Attributes:
        n, k: Outputs and inputs.
        width: Stored columns, a multiple of 128.
        chunk: Stored columns per scale: 16, 32, 64, 128, or `width` for one scale per row.
        gathered: Columns are stored sorted by group, each group padded to whole chunks. This is
            how activation order, odd group sizes and cut groups all reach the same kernels.
        experts: The length of the expert axis, or 0 for a dense layer.
    """

    scheme: Scheme
    n: int
    k: int
    width: int
    chunk: int
    gathered: bool
    experts: int = 0

    @classmethod
    def plan(cls, scheme: Scheme, shape: Shape, groups: np.ndarray | None = None) -> "Layout":
        """The layout of a weight whose columns lie in `groups`, by default consecutive ones."""
        n, k = shape
        if groups is None:
            groups = np.arange(k) // scheme.weight.group_shape(shape)[1]
        sizes = np.bincount(groups)
        width = ceil_div(k, STRIP) * STRIP
        if len(sizes) == 1 and not scheme.permuted:
            return cls(scheme, n, k, width, width, False)
        common = math.gcd(STRIP, *sizes[:-1].tolist())
        chunk = max(common, MIN_CHUNK)
        width = ceil_div(int((-(-sizes // chunk)).sum()) * chunk, STRIP) * STRIP
        return cls(scheme, n, k, width, chunk, scheme.permuted or common < MIN_CHUNK)

    @classmethod
    def of(cls, weight: QuantizedWeight) -> "Layout":
        return cls.plan(weight.scheme, weight.shape, weight.column_groups())

    @property
    def tiles(self) -> int:
        return ceil_div(self.n, TILE)

    @property
    def chunks(self) -> int:
        return self.width // self.chunk

    @property
    def bits(self) -> int:
        """Bits per stored code."""
        return self.scheme.weight.number.storage_bits

    @property
    def planes(self) -> tuple[int, ...]:
        """The widths of the bit planes, from the lowest bits up; none for row-major bytes."""
        if self.scheme.weight.number.has_code_map:
            return ()
        return tuple(width for width in (4, 2, 1) if self.bits & width)

    @property
    def code_offset(self) -> int:
        """What is added to a code in bit planes."""
        return 1 << self.bits - 1 if self.scheme.weight.number.is_integer else 0

    @property
    def scale_rows(self) -> int:
        """R: 1 where a tile's rows share their scales, else 64."""
        height = self.scheme.weight.group[0]
        return 1 if height == -1 or height % TILE == 0 else TILE

    @cached_property
    def buffers(self) -> dict[str, tuple[tuple[int, ...], str]]:
        """The shape and dtype of each buffer."""
        scheme, grid = self.scheme, self.scheme.weight
        rows = self.tiles * TILE
        per_chunk = (self.tiles, self.chunks, self.scale_rows)
        table: dict[str, tuple[tuple[int, ...], str]] = {}
        if self.planes:
            table["codes"] = (self.tiles, self.width // STRIP, 16 * self.bits, 32), "int16"
        else:
            table["codes"] = (rows, self.width * self.bits // 8), "uint8"
        table["scales"] = per_chunk, SCALE_CARRIERS[grid.scale]
        if grid.zero_point:
            table["zeros"] = per_chunk, "int8"
        if grid.second_scale:
            table["second_scale"] = (rows,), "int32"
        if grid.number.has_code_map:
            table["code_map"] = (rows, 2), "int32"
        if self.gathered:
            table["columns"] = (self.width,), "int32"
            table["groups"] = (self.chunks,), "int32"
        if scheme.column_scale:
            table["column_scale"] = (self.k,), "int32"
        if scheme.input and scheme.input.static:
            table["input_scale"] = (1,), "int32"
            if scheme.input.zero_point:
                table["input_zero"] = (1,), "int32"
        lead = (self.experts,) if self.experts else ()
        return {name: (lead + shape, dtype) for name, (shape, dtype) in table.items()}

    @property
    def tag(self) -> str:
        """What the buffers mean, where their shapes do not show it."""
        grid = self.scheme.weight
        element = grid.element
        if grid.table:
            element += f"_{zlib.crc32(np.array(grid.table, np.float32).tobytes()):x}"
        return f"holds_{element}_{grid.scale}_{self.scheme.hadamard}"

    @property
    def nbytes(self) -> int:
        return sum(math.prod(s) * np.dtype(d).itemsize for s, d in self.buffers.values())

    def pack(self, weight: QuantizedWeight) -> dict[str, Array]:
        """The buffers of one weight (one expert's, in a stack)."""
        xp, codes, out = namespace(weight.codes), weight.codes, {}
        groups = weight.column_groups()
        if self.gathered:
            columns, groups = self._sort_columns(groups)
            codes = xp.take(codes, asarray_like(codes, columns.clip(0), "int64"), axis=1)
            out = {
                "columns": asarray_like(codes, columns),
                "groups": asarray_like(codes, groups, "int32"),
            }
        else:
            groups = pad(groups[:: self.chunk], self.chunks)
        out["codes"] = self._pack_codes(bitcast(codes, "uint8"))
        rows = pad(weight.row_groups(), self.tiles * TILE).reshape(-1, 1, TILE)
        index = (
            asarray_like(codes, rows[..., : self.scale_rows]),
            asarray_like(codes, groups[:, None], "int64"),
        )
        out["scales"] = encode_scale(weight.scales, self.scheme.weight.scale)[index]
        if weight.zeros is not None:
            out["zeros"] = weight.zeros[index]
        for name in self.buffers.keys() & FLOAT_BUFFERS:
            shape = self.buffers[name][0][bool(self.experts) :]
            out[name] = bitcast(pad(getattr(weight, name), *shape), "int32")
        return out

    def unpack(self, buffers: Mapping[str, Array], rows: Array | None = None) -> QuantizedWeight:
        """The inverse of `pack`. Given `rows`, only those, each with its own scales."""
        codes, scheme = buffers["codes"], self.scheme
        xp, grid = namespace(codes), scheme.weight
        height, group = grid.group_shape((self.n, self.k))
        if rows is None:
            rows = asarray_like(codes, np.arange(self.n))
        else:
            height, scheme = 1, scheme.with_weight(group=(1, grid.group[1]))
        out = {
            name: bitcast(buffers[name], "float32") for name in self.buffers.keys() & FLOAT_BUFFERS
        }
        for name in out.keys() & {"second_scale", "code_map"}:
            out[name] = out[name][rows]
        codes = self.unpack_codes(codes, rows)
        if self.gathered:
            stored, groups = to_numpy(buffers["columns"]), to_numpy(buffers["groups"])
            place = np.argsort(stored, kind="stable")[-self.k :]
            codes = xp.take(codes, asarray_like(codes, place), axis=1)
            _, first, index = np.unique(
                groups[place // self.chunk], return_index=True, return_inverse=True
            )
            chunks = place[first] // self.chunk
            if scheme.permuted:
                out["group_index"] = asarray_like(codes, index, "int32")
        else:
            codes = codes[:, : self.k // grid.number.values_per_code]
            chunks = np.arange(0, self.k, group) // self.chunk
        top = rows[::height, None]
        at = top // TILE, asarray_like(codes, chunks), top % self.scale_rows
        out["scales"] = decode_scale(buffers["scales"][at], grid.scale)
        if grid.zero_point:
            out["zeros"] = buffers["zeros"][at]
        return QuantizedWeight(scheme, codes, **out)

    def stacked(self, experts: int) -> "Layout":
        return replace(self, experts=experts)

    def _sort_columns(self, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The `columns` and `groups` buffers."""
        sizes = np.bincount(groups)
        chunks = -(-sizes // self.chunk)
        slack = chunks * self.chunk - sizes
        order = np.argsort(groups, kind="stable")
        columns = np.full(self.width, -1, np.int32)
        columns[np.arange(self.k) + (slack.cumsum() - slack)[groups[order]]] = order
        return columns, pad(np.arange(len(sizes)).repeat(chunks), self.chunks)

    def _pack_codes(self, codes: Array) -> Array:
        rows = self.tiles * TILE
        if not self.planes:
            return pad(codes, rows, self.width * self.bits // 8)
        strips = pad(codes, rows, self.width).reshape(self.tiles, TILE, -1, STRIP)
        if not isinstance(strips, np.ndarray):
            return self._pack_planes(strips)
        step = ceil_div(CACHED_CODES, TILE * self.width)
        bands = (strips[start : start + step] for start in range(0, self.tiles, step))
        return np.concatenate([self._pack_planes(band) for band in bands])

    def _pack_planes(self, strips: Array) -> Array:
        """Bytes [T, 64, S, 128] as the `codes` of those tiles."""
        xp, (tiles, _, count, _) = namespace(strips), strips.shape
        unsigned = strips + self.code_offset
        planes, lowest = [], 0
        for width in self.planes:
            words = _join_fields((unsigned >> lowest) & (1 << width) - 1, width)
            planes.append(xp.permute_dims(words, (0, 2, 1, 3)).reshape(tiles, count, -1, 32))
            lowest += width
        return xp.concat(planes, axis=2)

    def unpack_codes(self, codes: Array, rows: Array) -> Array:
        """Some rows' stored columns, one code per byte."""
        dtype = self.scheme.weight.number.code_dtype
        if not self.planes:
            return bitcast(codes[rows], dtype)
        parts, lowest = [], 0
        for width in self.planes:
            plane = codes[:, :, 16 * lowest : 16 * (lowest + width)]
            words = plane.reshape(self.tiles, -1, TILE, 8 * width)[rows // TILE, :, rows % TILE]
            parts.append(_split_fields(words, width).reshape(len(rows), self.width) << lowest)
            lowest += width
        return bitcast(sum(parts[1:], parts[0]) - self.code_offset, dtype)


def _join_fields(fields: Array, width: int) -> Array:
    """A strip's bytes [..., 128] as int16 [..., 8 * width], by folding it in half until it fits."""
    words = cast(fields, "int16")
    while (half := words.shape[-1] // 2) >= 8 * width:
        words = words[..., :half] | words[..., half:] << half // 8
    return words


def _split_fields(words: Array, width: int) -> Array:
    """int16 [..., words] as bytes [..., 16 / width, words], which is the strip in order."""
    fields = [cast((words >> at) & (1 << width) - 1, "uint8") for at in range(0, 16, width)]
    return namespace(words).stack(fields, axis=-2)
