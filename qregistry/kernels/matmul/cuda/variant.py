"""What the matmul kernels have in common on the host."""

from collections.abc import Mapping
from typing import NamedTuple

import triton

from qregistry.base.arrays import Tensor
from qregistry.kernels.cuda import launch
from qregistry.kernels.matmul.reference import MatmulSpec
from qregistry.kernels.runtime import Runtime
from qregistry.layout import TILE, Layout

from .constants import MatmulConstants, parameter_types


class SizeClass(NamedTuple):
    """A size class: the most rows that one weight meets, and how many such weights there are."""

    rows: int
    weights: int
    routing: str
    processors: int

    @classmethod
    def of(cls, layout: Layout, rows: int, processors: int) -> "SizeClass":
        """`rows` is a power of two."""
        if not layout.experts:
            return cls(max(rows, 8), 1, "dense", processors)
        if rows <= 16:
            return cls(8, rows, "single", processors)
        # Routing is uneven, so blocks have room for twice an expert's share.
        share = 1 << (2 * rows // layout.experts).bit_length() >> 1
        return cls(min(max(share, 8), 256), min(rows, layout.experts), "sorted", processors)


class KernelVariant:
    """A kernel compiled for one spec and size class. Tiles follow from those alone.

    Attributes:
        block_rows, block_outputs: The tile of the result that one program computes.
        multiplies_codes: It takes quantized inputs in 8 bits, where the device has that product.
        sorted_inputs: A stack's inputs must be copied into the order of their experts.
        soft_register_limit: `maxnreg` only invites the assembler to start loads early. It may then
            overshoot and spill, and is left to choose for itself instead.
    """

    name: str
    block_rows: int
    block_outputs = TILE
    multiplies_codes = True
    sorted_inputs = False
    soft_register_limit = False

    def __init__(self, spec: MatmulSpec, size: SizeClass) -> None:
        raise NotImplementedError

    @staticmethod
    def takes(spec: MatmulSpec, size: SizeClass) -> bool:
        return True

    def crowded(self) -> "KernelVariant":
        """The same binary, launched so that a small spec takes all of its paths."""
        return self

    def build(
        self,
        spec: MatmulSpec,
        function: triton.JITFunction,
        operand: str,
        constants: MatmulConstants,
        tile: Mapping[str, int | None],
        types: dict[str, str] | None = None,
        **options: int,
    ) -> None:
        self.operand = operand
        self.constants = constants
        types = parameter_types(spec, operand) | {"BLOCKS": "i32"} | (types or {})
        fixed = {**tile, "F": constants, "BM": self.block_rows}
        program = launch.Program(function, types, fixed, launch_pdl=constants.overlap, **options)
        if self.soft_register_limit and program.spills(spec.device.capability):
            del program.options["maxnreg"]
        self.kernel = launch.build(program, spec.device)

    def __call__(self, runtime: Runtime, like: Tensor, stream: int, *arguments: int) -> None:
        """`arguments` are those of `parameter_types`, then the number of blocks of rows."""
        n, _, _, blocks = arguments[-4:]
        self.kernel(self.grid(-(-n // self.block_outputs), blocks), stream, *arguments)

    def grid(self, columns: int, blocks: int) -> launch.Grid:
        return columns * blocks, 1, 1
