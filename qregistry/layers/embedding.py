"""Looking up rows of a packed weight. It never waits for a GPU, so a CUDA graph can hold it."""

import math
from collections.abc import Mapping

from qregistry.backend import Backend
from qregistry.base.arrays import Array, Tensor, bitcast, cast, namespace
from qregistry.base.errors import QuantizationError
from qregistry.kernels.matmul.dequantize import constant_like, rotate_on_device, scale_values
from qregistry.layout import TILE, Layout
from qregistry.numerics.elements import SmallFloat, Table

from .operands import check_buffers


def look_up(layout: Layout, buffers: Mapping[str, Tensor], ids: Tensor, backend: Backend) -> Tensor:
    """An embedding's rows, [len(ids), K], in the type of its tag.

    An id out of range is an error on a CPU. On a GPU it fails the framework's own assertion on the
    device, as in a float embedding, and its row is NaN.
    """
    check_buffers(layout, buffers, backend)
    codes = buffers["codes"]
    dtype = backend.dtype(buffers[layout.tag])
    device = backend.device(codes)
    if "int" not in backend.dtype(ids):
        raise QuantizationError(f"an embedding takes integer ids, not {backend.dtype(ids)}")
    if backend.device(ids) != device:
        raise QuantizationError(f"the ids are on {backend.device(ids)}, but the layer on {device}")
    if not ids.shape[0]:
        return backend.empty(codes, (0, layout.k), dtype)
    arrays = {name: backend.array(buffers[name]) for name in layout.buffers}
    rows = cast(backend.array(ids), "int64")
    inside = rows.clip(0, layout.n - 1)
    if device.type == "cpu" and (inside != rows).any():
        raise QuantizationError(f"an embedding of {layout.n} rows got an id outside that range")
    values = effective_rows(layout, arrays, inside)
    if device.type != "cpu":
        backend.assert_in_range(ids, layout.n)
        values = namespace(values).where((inside == rows)[:, None], values, math.nan)
    return backend.tensor(values, codes, dtype)


def effective_rows(layout: Layout, arrays: Mapping[str, Array], rows: Array) -> Array:
    """`layout.unpack(arrays, rows).effective()`, without the index arrays that it would upload."""
    scheme = layout.scheme
    count = len(rows)
    at = rows // TILE, slice(None), rows % layout.scale_rows
    values = _code_values(layout, arrays, rows).reshape(count, layout.chunks, layout.chunk)
    if scheme.weight.zero_point:
        values -= arrays["zeros"][at][..., None]
    scales = scale_values(arrays["scales"][at], scheme.weight.scale)
    if scheme.weight.second_scale:
        scales = scales * bitcast(arrays["second_scale"], "float32")[rows][:, None]
    values = (values * scales[..., None]).reshape(count, layout.width)
    if layout.gathered:
        xp = namespace(values)
        ordered = xp.concat([values, values[:, :1]], axis=1)  # padding, column -1, lands last
        ordered[:, cast(arrays["columns"], "int64")] = values
        values = ordered
    values = rotate_on_device(values[:, : layout.k], scheme.hadamard)
    return values * bitcast(arrays["column_scale"], "float32") if scheme.column_scale else values


def _code_values(layout: Layout, arrays: Mapping[str, Array], rows: Array) -> Array:
    codes = layout.unpack_codes(arrays["codes"], rows)
    number = layout.scheme.weight.number
    if number.has_code_map:
        return number.decode(codes, bitcast(arrays["code_map"], "float32")[rows])
    if isinstance(number, SmallFloat | Table):
        return constant_like(codes, number, lambda: number.table)[cast(codes, "int64")]
    return number.decode(codes)
