"""bitsandbytes' NF4, FP4 and int8 checkpoints, which are only read."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from qregistry.base.arrays import ceil_div
from qregistry.base.documents import parse_json
from qregistry.base.errors import QuantizationError
from qregistry.base.options import Size, Validated
from qregistry.checkpoint.headers import ITEM_SIZES
from qregistry.naming.names import Layer
from qregistry.numerics.scheme import Grid, Scheme, Shape
from qregistry.numerics.weight import QuantizedWeight

from .base import FLOAT, Headers, StoredTensor, WeightFormat, byte_codes, check_tensors, matrix
from .checkpoint_format import CheckpointFormat
from .codecs import times

# Not E2M1: the smallest magnitude is an eighth of that type's.
_FP4 = [sign * size / 12 for sign in (1, -1) for size in (0, 1 / 16, 8, 12, 4, 6, 2, 3)]
GRIDS = {"nf4": Grid("nf4", (1, 64)), "fp4": Grid("bnb_fp4", (1, 64), table=tuple(_FP4))}
STATES = tuple(f"weight.quant_state.bitsandbytes__{kind}" for kind in GRIDS)
MAX_STATE_BYTES = 10_000


class QuantState(Validated):
    """The JSON in a layer's `quant_state` tensor."""

    quant_type: Literal["nf4", "fp4"]
    shape: tuple[Size, Size]
    blocksize: Size
    nested_blocksize: Size | None = None
    nested_offset: float = 0.0

    @classmethod
    def of(cls, headers: Headers) -> "QuantState":
        header = next((headers[name] for name in STATES if name in headers), None)
        if header is None or header.nbytes > MAX_STATE_BYTES:
            raise QuantizationError("its weight.quant_state is missing or damaged")
        if header.source is None:
            raise QuantizationError("its shape is stored inside a tensor; download the model first")
        return cls.parse(parse_json(header.read().tobytes()))

    def tensors(self) -> list[StoredTensor]:
        """The scales, and the tables that go with them."""
        blocks = ceil_div(math.prod(self.shape), self.blocksize)
        table = StoredTensor("weight.quant_map", "codes", FLOAT, (16,))
        if not self.nested_blocksize:
            return [table, StoredTensor("weight.absmax", "scales", FLOAT, (blocks,))]
        outer_blocks = ceil_div(blocks, self.nested_blocksize)
        return [
            table,
            StoredTensor("weight.absmax", "scales", "uint8", (blocks,)),
            StoredTensor("weight.nested_absmax", "scales", FLOAT, (outer_blocks,)),
            StoredTensor("weight.nested_quant_map", "scales", FLOAT, (256,)),
        ]

    def scales(self, headers: Headers) -> np.ndarray:
        """One for each block. Nested ones are 8-bit codes, with a table and scales of their own."""

        def floats(name: str) -> np.ndarray:
            return headers[f"weight.{name}"].read().astype(np.float32).reshape(-1)

        if not self.nested_blocksize:
            return floats("absmax")
        inner = floats("nested_quant_map")[headers["weight.absmax"].read().reshape(-1)]
        outer = floats("nested_absmax")[np.arange(len(inner)) // self.nested_blocksize]
        return inner * outer + np.float32(self.nested_offset)


class FourBit(WeightFormat):
    """The flattened weight, two codes to a byte with the first on top.

    Its blocks run on from one row into the next. Our groups are the longest that fit evenly into
    both a row and a block, and those of one block repeat its scale.
    """

    def recognizes(self, headers: Headers, scheme: Scheme) -> bool:
        return scheme.weight.number.bits == 4

    def inspect(self, headers: Headers, scheme: Scheme) -> tuple[Scheme, Shape]:
        state = QuantState.of(headers)
        group = 1, math.gcd(state.shape[1], state.blocksize)
        return Scheme(replace(GRIDS[state.quant_type], group=group)), state.shape

    def tensors(self, scheme: Scheme, shape: Shape) -> list[StoredTensor]:
        """The rest follow from the layer's `quant_state`."""
        return [StoredTensor("weight.absmax", "scales", FLOAT, scheme.weight.scale_shape(shape))]

    def check(self, headers: Headers, scheme: Scheme, shape: Shape) -> None:
        state = QuantState.of(headers)
        # For FSDP's sake, the bytes may be declared as any type.
        dtype = headers["weight"].dtype if "weight" in headers else "uint8"
        items = ceil_div(math.prod(shape), 2 * ITEM_SIZES[dtype])
        declared = [StoredTensor("weight", "codes", dtype, (items, 1)), *state.tensors()]
        check_tensors(declared, {k: v for k, v in headers.items() if k not in STATES}, scheme)

    def read(self, headers: Headers, scheme: Scheme, shape: Shape) -> QuantizedWeight:
        state, grid = QuantState.of(headers), scheme.weight
        if state.shape != shape:
            raise QuantizationError(f"its quant_state says {state.shape}, and its peers' {shape}")
        table = headers["weight.quant_map"].read().astype(np.float32).reshape(-1)
        if not np.allclose(table, grid.number.levels, rtol=2**-8):  # a cast model's is rounded
            raise QuantizationError(f"its quant_map is not the table of {state.quant_type}")
        octets = headers["weight"].read().reshape(-1).view(np.uint8)
        codes = np.stack([octets >> 4, octets & 15], axis=1).reshape(-1)[: math.prod(shape)]
        blocks = np.arange(0, len(codes), grid.group[1]) // state.blocksize
        scales = state.scales(headers)[blocks].reshape(shape[0], -1)
        return QuantizedWeight(scheme, codes.reshape(shape), scales)


class EightBit(WeightFormat):
    """LLM.int8(): each row's largest magnitude is stored. Inputs stay in float here."""

    def inspect(self, headers: Headers, scheme: Scheme) -> tuple[Scheme, Shape]:
        outputs, inputs = matrix(headers, "weight")
        return scheme, (outputs, inputs)

    def tensors(self, scheme: Scheme, shape: Shape) -> list[StoredTensor]:
        return [
            byte_codes("weight", scheme, shape),
            StoredTensor("SCB", "scales", FLOAT, shape[:1], times(1 / 127)),
            StoredTensor("weight_format", lambda weight: 0, "uint8", (), optional=True),
        ]

    def read(self, headers: Headers, scheme: Scheme, shape: Shape) -> QuantizedWeight:
        if "weight_format" in headers and headers["weight_format"].read().any():
            raise QuantizationError(
                "its weight_format is a GPU's tiling; save it again with a current bitsandbytes"
            )
        return super().read(headers, scheme, shape)


class BitsAndBytesFormat(CheckpointFormat):
    weight_formats = FourBit(), EightBit()
    markers = ("weight.absmax", *STATES, "SCB")
    other_suffixes = ("weight.quant_map", "weight.nested_absmax", "weight.nested_quant_map")

    def scheme(self, block: Mapping[str, Any], layer: Layer) -> Scheme | None:
        skipped = block.get("llm_int8_skip_modules") or ()
        if not layer.stored and any(name in layer.name for name in skipped):
            return None
        if block.get("load_in_8bit") or block.get("_load_in_8bit"):
            return Scheme(Grid("int8"))
        return Scheme(GRIDS[block.get("bnb_4bit_quant_type", "fp4")])
