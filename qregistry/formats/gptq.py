"""GPTQ and AWQ: unsigned codes in int32 words, with [groups, outputs] scales and zero points."""

import math
import re
from dataclasses import dataclass, replace

import numpy as np

from qregistry.base.arrays import ceil_div
from qregistry.base.errors import QuantizationError, warn
from qregistry.naming.names import Layer
from qregistry.numerics.scheme import Scheme, Shape
from qregistry.numerics.weight import QuantizedWeight

from .base import (
    FLOAT,
    Headers,
    StoredTensor,
    WeightFormat,
    matrix,
    with_column_order,
    with_scale_type,
)
from .checkpoint_format import (
    Block,
    CheckpointFormat,
    Inventory,
    Schemes,
    common_group,
    commonest,
    require_fit,
    shape_of,
)
from .codecs import (
    RECIPROCAL,
    TRANSPOSED,
    Codec,
    fields,
    offset,
    reshaped,
    shuffled,
    signed_words,
)

# AWQ cannot fold a scale through a GELU, so it stores a divisor for the GELU's output. The plan
# hands that tensor, under this suffix, to the layer that follows.
ACTIVATION_SCALES = "act.scales"


class _WordsLayer(WeightFormat):
    """Zero points are stored even for a symmetric grid, where they must be the middle code."""

    def read(self, headers: Headers, scheme: Scheme, shape: Shape) -> QuantizedWeight:
        weight = super().read(headers, scheme, shape)
        if scheme.weight.zero_point:
            return weight
        found = np.unique(weight.arrays()["zeros"]).tolist()
        if found in ([1], [-1]):  # published files do this; a symmetric grid leaves no doubt
            warn(
                'the stored zero points contradict "checkpoint_format" (gptq against gptq_v2); '
                "the grid is symmetric, so the middle code is taken as zero"
            )
        elif found != [0]:
            raise QuantizationError(
                'its zero points are not the middle code; "sym": true in the config is wrong'
            )
        return replace(weight, zeros=None)

    def write(self, weight: QuantizedWeight) -> dict[str, np.ndarray]:
        if weight.zeros is None:
            weight = replace(weight, zeros=np.zeros(weight.scales.shape, np.int8))
        return super().write(replace(weight, group_index=weight.column_groups()))

    def _group_tensors(self, scheme: Scheme, shape: Shape, words: Codec) -> list[StoredTensor]:
        """`words` turns packed zero points into unsigned [groups, outputs]."""
        n, groups = scheme.weight.scale_shape(shape)
        bits = scheme.weight.number.bits
        zeros = words | offset(1 << bits - 1) | TRANSPOSED
        return [
            StoredTensor("scales", "scales", ("float16", *FLOAT), (groups, n), TRANSPOSED),
            StoredTensor("qzeros", "zeros", "int32", (groups, ceil_div(n * bits, 32)), zeros),
        ]


@dataclass(frozen=True)
class GPTQ(_WordsLayer):
    version: int = 1
    name = "gptq"

    def inspect(self, headers: Headers, scheme: Scheme) -> tuple[Scheme, Shape]:
        words, n = matrix(headers, "qweight")
        shape = n, words * 32 // scheme.weight.number.bits
        scheme = with_column_order(scheme, shape, scheme.permuted and "g_idx" in headers)
        return with_scale_type(scheme, headers, "scales"), shape

    def tensors(self, scheme: Scheme, shape: Shape) -> list[StoredTensor]:
        n, k = shape
        bits = scheme.weight.number.bits
        codes = TRANSPOSED | signed_words(bits, k)
        index = StoredTensor("g_idx", "group_index", ("int32", "int64"), (k,))
        return [
            StoredTensor("qweight", "codes", "int32", (ceil_div(k * bits, 32), n), codes),
            replace(index, optional=not scheme.permuted),
            *self._group_tensors(scheme, shape, self._zero_words(bits, n)),
        ]

    def _zero_words(self, bits: int, count: int) -> Codec:
        """Version 1 stores each zero point less one."""
        words = fields(bits, np.int32, count)
        if self.version != 1:
            return words
        if bits == 3:  # fields straddle words, so each wraps round by itself
            return words | Codec(lambda a: (a + 1) & 7, lambda a: (a - 1) & 7)
        ones = np.int32(0xFFFFFFFF // ((1 << bits) - 1))  # from the whole word, borrows and all
        return Codec(lambda a: a + ones, lambda a: a - ones) | words

    def read(self, headers: Headers, scheme: Scheme, shape: Shape) -> QuantizedWeight:
        weight = super().read(headers, scheme, shape)
        if scheme.permuted:
            return weight
        in_order = replace(weight, group_index=None)
        if np.array_equal(weight.column_groups(), in_order.column_groups()):
            return in_order
        return replace(weight, scheme=replace(scheme, permuted=True))  # whatever desc_act says

    def write(self, weight: QuantizedWeight) -> dict[str, np.ndarray]:
        lowest = weight.scheme.weight.number.min
        if self.version == 1 and weight.zeros is not None and (weight.zeros == lowest).any():
            warn(
                "a zero point is the lowest code, which GPTQ files wrap round to the highest. "
                "GPTQModel and qregistry undo that; for other readers, use compressed-tensors"
            )
        return super().write(weight)


class AWQ(_WordsLayer):
    name = "awq"

    def inspect(self, headers: Headers, scheme: Scheme) -> tuple[Scheme, Shape]:
        k, words = matrix(headers, "qweight")
        scheme = replace(scheme, column_scale=ACTIVATION_SCALES in headers)
        return with_scale_type(scheme, headers, "scales"), (8 * words, k)

    def tensors(self, scheme: Scheme, shape: Shape) -> list[StoredTensor]:
        n, k = shape
        # A word holds its even outputs, then its odd ones.
        order = shuffled((-1, 2, 4), (0, 2, 1), (-1, n))
        words = fields(4, np.int32, n) | reshaped((-1, n), (-1,)) | order
        codec = words | offset(8) | TRANSPOSED
        out = [StoredTensor("qweight", "codes", "int32", (k, n // 8), codec)]
        out += self._group_tensors(scheme, shape, words)
        if scheme.column_scale:
            out.append(StoredTensor(ACTIVATION_SCALES, "column_scale", FLOAT, (k,), RECIPROCAL))
        return out


class _WordsFormat(CheckpointFormat):
    """One group size for the whole model. Larger groups repeat their scales to reach it."""

    markers = ("qweight", "qzeros")
    bits: tuple[int, ...]

    def options(self, schemes: Schemes) -> Block:
        return common_group(schemes)

    def adapt(self, schemes: Schemes) -> Schemes:
        grids = {scheme.weight for scheme in schemes.values()}
        size = math.gcd(*(grid.group[1] for grid in grids if grid.group[1] > 0)) or -1
        integers = f"{' or '.join(map(str, self.bits))}-bit integer weights alone"
        for layer, scheme in schemes.items():
            grid = scheme.weight
            known = grid.number.is_integer and grid.number.bits in self.bits
            require_fit(known and not (scheme.input or grid.second_scale), layer, scheme, integers)
            whole = all(length * grid.number.bits % 32 == 0 for length in shape_of(layer))
            require_fit(whole, layer, scheme, "rows and columns that fill 32-bit words")
            same_groups = grid.group[1] == size or not scheme.permuted
            require_fit(same_groups, layer, scheme, "one group size")
        zero_point = any(grid.zero_point for grid in grids)
        common = {"group": (1, size), "zero_point": zero_point, "scale": "float16"}
        return super().adapt({layer: s.with_weight(**common) for layer, s in schemes.items()})


class GPTQFormat(_WordsFormat):
    weight_formats = (GPTQ(),)
    side_files = ("quantize_config.json",)
    bits = (2, 3, 4, 8)
    transposed_layers = True

    def adapt(self, schemes: Schemes) -> Schemes:
        permuted = any(scheme.permuted for scheme in schemes.values())
        return {k: replace(s, permuted=permuted) for k, s in super().adapt(schemes).items()}

    def block(self, inventory: Inventory) -> Block:
        usual = commonest(inventory.schemes.values())
        dynamic: Block = {
            f"-:{re.escape(layer.name)}$": {} for layer in inventory.floats if layer.kind != "head"
        }
        for layer, scheme in inventory.schemes.items():
            if scheme.weight.element != usual.weight.element:
                dynamic[f"+:{re.escape(layer.name)}$"] = {"bits": scheme.weight.number.bits}
        return {
            "quant_method": self.name,
            "checkpoint_format": "gptq",
            "bits": usual.weight.number.bits,
            "group_size": usual.weight.group[1],
            "sym": not usual.weight.zero_point,
            "desc_act": usual.permuted,
            "lm_head": any(layer.kind == "head" for layer in inventory.schemes),
        } | ({"dynamic": dynamic} if dynamic else {})


class AWQFormat(_WordsFormat):
    weight_formats = (AWQ(),)
    side_files = ("quant_config.json",)
    kinds = tuple(kind for kind in CheckpointFormat.kinds if kind != "head")
    bits = (4,)

    def stored(self, layer: Layer, scheme: Scheme) -> Scheme:
        require_fit(not scheme.column_scale, layer, scheme, "weights without column scales")
        require_fit(shape_of(layer)[1] % scheme.weight.group[1] == 0, layer, scheme, "whole groups")
        return scheme.with_weight(zero_point=True)

    def block(self, inventory: Inventory) -> Block:
        names = "\n".join(layer.name for layer in inventory.schemes)
        if clash := next((name for name in inventory.ignored if name in names), None):
            raise QuantizationError(f"it skips by substring, so cannot leave only {clash} in float")
        return {
            "quant_method": self.name,
            "version": "gemm",
            "bits": 4,
            "group_size": commonest(inventory.schemes.values()).weight.group[1],
            "zero_point": True,
            "modules_to_not_convert": inventory.ignored,
        }

    def side_documents(self, block: Block) -> dict[str, Block]:
        return {}  # only AutoAWQ's early releases have one
