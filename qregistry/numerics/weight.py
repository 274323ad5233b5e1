"""The one in-memory form of a quantized weight, between files, quantizers and layers."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace

import numpy as np

from qregistry.base.arrays import Array, all_finite, asarray_like, namespace, to_numpy
from qregistry.base.errors import QuantizationError

from .elements import decode_scale, encode_scale
from .hadamard import rotate
from .scheme import Scheme, Shape

Index = slice | np.ndarray


@dataclass(frozen=True, eq=False)
class QuantizedWeight:
    """A scheme and its arrays, with one code per byte. `Layout` packs it for the kernels.

    Attributes:
        codes: [N, K / values_per_code], in the element type's `code_dtype`.
        scales: float32 [row groups, column groups], exact in the scheme's scale type.
        zeros: int8, shaped like `scales`, in the codes' signed units.
        second_scale: float32 [N]. One per row, so that fusing layers loses nothing.
        code_map: float32 [N, 2], for an element type that has one.
        group_index: int32 [K], each column's group when the scheme is `permuted`.
        column_scale: float32 [K], the factor on each input.
        input_scale: float32 [1], the stored input scale (or second scale).
        input_zero: float32 [1], the stored input zero point.
    """

    scheme: Scheme
    codes: Array
    scales: Array
    zeros: Array | None = None
    second_scale: Array | None = None
    code_map: Array | None = None
    group_index: Array | None = None
    column_scale: Array | None = None
    input_scale: Array | None = None
    input_zero: Array | None = None

    @classmethod
    def zero(cls, scheme: Scheme, shape: Shape) -> "QuantizedWeight":
        """A weight of zeros, in a scheme that stores nothing about its inputs."""
        grid, number = scheme.weight, scheme.weight.number
        n, k = shape
        # Under a code map or a table the code 0 does not mean zero, so there the scales are.
        scale = 0 if number.has_code_map or number.levels else 1
        scales = np.full(grid.scale_shape(shape), scale, np.float32)
        return cls(
            scheme,
            codes=np.zeros((n, k // number.values_per_code), number.code_dtype),
            scales=scales,
            zeros=np.zeros(scales.shape, np.int8) if grid.zero_point else None,
            second_scale=np.ones(n, np.float32) if grid.second_scale else None,
            code_map=np.zeros((n, 2), np.float32) if number.has_code_map else None,
        )

    @property
    def shape(self) -> Shape:
        rows, columns = self.codes.shape[:2]  # a batch that is being cut has its experts last
        return rows, columns * self.scheme.weight.number.values_per_code

    def arrays(self) -> dict[str, Array]:
        found = {field.name: getattr(self, field.name) for field in fields(self)[1:]}
        return {name: array for name, array in found.items() if array is not None}

    def map(self, change: Callable[[Array], Array]) -> "QuantizedWeight":
        """The same weight with each array changed, such as moved to a device."""
        changed = {name: change(array) for name, array in self.arrays().items()}
        return QuantizedWeight(self.scheme, **changed)

    def column_groups(self) -> np.ndarray:
        """The group of each column."""
        if self.group_index is not None:
            return to_numpy(self.group_index)
        return np.arange(self.shape[1]) // self.scheme.weight.group_shape(self.shape)[1]

    def row_groups(self) -> np.ndarray:
        """The group of each row."""
        return np.arange(self.shape[0]) // self.scheme.weight.group_shape(self.shape)[0]

    def values(self) -> Array:
        """float32 [N, K]: what multiplies an input that has been scaled and rotated."""
        values = self.scheme.weight.number.decode(self.codes, self.code_map)
        rows = asarray_like(values, self.row_groups())
        columns = asarray_like(values, self.column_groups(), "int64")
        take = namespace(values).take
        if self.zeros is not None:
            values -= take(self.zeros[rows], columns, axis=1)
        scales = self.scales[rows]
        if self.second_scale is not None:
            scales = scales * self.second_scale[:, None]
        values *= take(scales, columns, axis=1)
        return values

    def dequantize(self) -> Array:
        """float32 [N, K] with any rotation undone. As producers do, it omits the column scale."""
        return rotate(self.values(), self.scheme.hadamard)

    def effective(self) -> Array:
        """The float32 matrix W for which `x @ W.T` is the layer with unquantized inputs."""
        weight = self.dequantize()
        return weight if self.column_scale is None else weight * self.column_scale

    def rows(self, index: Index) -> "QuantizedWeight":
        """Some rows, in any order. Where that cuts through a block, each row keeps its scale."""
        groups = self.row_groups()[index]
        height = self.scheme.weight.group_shape(self.shape)[0]
        scheme = self.scheme
        if np.array_equal(groups, groups[::height].repeat(height)[: len(groups)]):
            groups = groups[::height]
        else:
            scheme = scheme.with_weight(group=(1, scheme.weight.group[1]))
        picks = dict.fromkeys(("codes", "second_scale", "code_map"), index)
        picks |= dict.fromkeys(("scales", "zeros"), groups)
        return self._pick(scheme, picks)

    def columns(self, start: int, stop: int) -> "QuantizedWeight":
        """A range of columns. Where that cuts through a group, each column keeps its scale."""
        for size in (self.scheme.hadamard or 1, self.scheme.weight.number.values_per_code):
            if start % size or stop % size:
                raise QuantizationError(
                    f"columns {start}:{stop} cut through a block of {size}; use fewer ranks, or a "
                    "smaller hadamard_block_size"
                )
        scheme, own = self.scheme, self.column_groups()[start:stop]
        width = scheme.weight.group_shape(self.shape)[1]
        if start % width and own[0] != own[-1] and math.gcd(start, width, stop) >= 16:
            width = math.gcd(start, width, stop)  # smaller groups are faster than a gather
            scheme = scheme.with_weight(group=(scheme.weight.group[0], width))
        kept, groups = own[::width], None
        if scheme.permuted or not np.array_equal(own, kept.repeat(width)[: len(own)]):
            kept, groups = np.unique(own, return_inverse=True)
        step = self.scheme.weight.number.values_per_code
        picks: dict[str, object] = {
            "codes": np.s_[:, start // step : stop // step],
            "scales": np.s_[:, kept],
            "zeros": np.s_[:, kept],
            "column_scale": np.s_[start:stop],
        }
        part = self._pick(replace(scheme, permuted=groups is not None), picks)
        index = None if groups is None else asarray_like(self.codes, groups, "int32")
        return replace(part, group_index=index)

    def _pick(self, scheme: Scheme, picks: dict) -> "QuantizedWeight":
        arrays = {name: array[picks.get(name, ...)] for name, array in self.arrays().items()}
        return QuantizedWeight(scheme, **arrays)

    def validate(self) -> "QuantizedWeight":
        """Refuse arrays that would give NaN, or that the scheme does not describe."""
        grid, xp = self.scheme.weight, namespace(self.codes)
        for name, array in self.arrays().items():
            if name not in ("codes", "zeros", "group_index") and not all_finite(array):
                raise QuantizationError(f"NaN or infinity in its {name.replace('_', ' ')}")
        if grid.element == "e4m3" and xp.any(self.codes & 0x7F == 0x7F):
            raise QuantizationError("NaN in its FP8 weight")
        if self.zeros is not None:  # GPTQ's may lie one above the codes
            lowest, highest = int(xp.min(self.zeros)), int(xp.max(self.zeros))
            if lowest < grid.number.min or highest > grid.number.max + 1:
                raise QuantizationError(f"its zero points lie outside the range of {grid.element}")
        if self.input_scale is not None and not self.input_scale[0] > 0:
            raise QuantizationError("its input scale is not positive")
        if xp.any(decode_scale(encode_scale(self.scales, grid.scale), grid.scale) != self.scales):
            raise QuantizationError(f"its scales are not {grid.scale} values, as its config says")
        groups = self.column_groups()
        if groups.min() < 0 or groups.max() >= self.scales.shape[1]:
            raise QuantizationError(f"its group index is outside 0..{self.scales.shape[1] - 1}")
        if len(np.unique(groups)) < self.scales.shape[1]:
            raise QuantizationError("its group index leaves some groups of scales unused")
        return self


def concatenate(parts: Sequence[QuantizedWeight]) -> QuantizedWeight:
    """Fuse layers that read the same input. The result is exactly their outputs side by side."""
    first, xp = parts[0], namespace(parts[0].codes)
    if len(parts) == 1:
        return first

    def per_row(scheme: Scheme) -> Scheme:
        return replace(scheme.with_weight(group=(1, scheme.weight.group[1])), algorithm="rtn")

    if len({(per_row(part.scheme), part.shape[1]) for part in parts}) > 1:
        found = "; ".join(f"{part.shape} {part.scheme}" for part in parts)
        raise QuantizationError(f"parts with different schemes cannot be fused ({found})")
    arrays = first.arrays()
    for name in arrays.keys() & {"group_index", "column_scale", "input_scale", "input_zero"}:
        if any(xp.any(getattr(part, name) != arrays[name]) for part in parts[1:]):
            raise QuantizationError(f"parts with different {name} cannot be fused")
    height = first.scheme.weight.group[0]
    aligned = height > 0 and all(
        part.scheme.weight.group[0] == height and (part is parts[-1] or part.shape[0] % height == 0)
        for part in parts
    )
    for name in arrays.keys() & {"codes", "second_scale", "code_map", "scales", "zeros"}:
        pieces = [getattr(part, name) for part in parts]
        if name in ("scales", "zeros") and not aligned:
            pieces = [piece[part.row_groups()] for piece, part in zip(pieces, parts, strict=True)]
        arrays[name] = xp.concat(pieces)
    rows = height if aligned else 1
    return QuantizedWeight(
        first.scheme.with_weight(group=(rows, first.scheme.weight.group[1])), **arrays
    )
