"""A spec as the constants and parameter types that a matmul kernel is compiled with."""

from dataclasses import dataclass

import numpy as np
import triton.language as tl

from qregistry.base.arrays import FLOATS
from qregistry.kernels.cuda.support import TYPES, pointer
from qregistry.kernels.matmul.reference import MatmulSpec
from qregistry.layout import STRIP, TILE

from . import support

_SCALE_TYPES = {"e4m3": "int8", "e8m0": "uint8"}


@dataclass(frozen=True)
class MatmulConstants:
    """Triton's cache sees only these fields' values, so nothing here may be a property.

    Attributes:
        element: `uint` (integers in bit planes, plus `offset`), `int8` (in bytes), `e2m1`, `e4m3`,
            `ccq`, or `table`, whose values are `levels`.
        bits: Per stored code.
        words, high_words: The elements of `codes` in one row of a strip: of its first bit plane,
            or its bytes, and of its second bit plane if it has one.
        stride: The elements of `codes` from one strip of a row to the next.
        level_bytes: The low and the high bytes of `levels` times `unit` in `half`, as words.
        operand: The type that is multiplied. `half` is the one that codes are decoded in.
        direct: The codes are operands as they are stored.
        unit: A decoded code is its value times this power of two.
        parts: Scales per row and strip. Unless `grouped`, a row has one scale in all.
        prescale: If not 0, weights are multiplied by their scale times this before the product.
        folded: That multiplication is also the last step of decoding.
        span: If not 0, sums over this many columns are scaled and added in float32.
        gain: The factor that makes up for `unit` or `prescale` at the end.
        columns: The length of an input row in memory.
        eight_bit: Inputs are codes, with one scale per `input_group` columns or (0) per row.
        routing: How rows find their weights; see routing.py.
        overlap: The kernel starts before the previous one has ended.
    """

    element: str
    bits: int
    offset: int
    words: int
    high_words: int
    stride: int
    levels: tuple[float, ...]
    level_bytes: tuple[tuple[int, ...], ...]
    scale: str
    zero_point: bool
    second_scale: bool
    strips: int
    chunk: int
    chunks: int
    scale_rows: int
    grouped: bool
    parts: int
    operand: tl.dtype
    half: tl.dtype
    direct: bool
    unit: float
    prescale: float
    folded: bool
    span: int
    gain: float
    columns: int
    eight_bit: bool
    input_group: int
    routing: str
    overlap: bool


def operand_of(spec: MatmulSpec) -> str:
    """The 8-bit type in which a spec can be multiplied, or else its own."""
    grid = spec.input_grid
    return (
        grid.element if grid and support.has_8_bit_matmul(spec.layout, spec.device) else spec.dtype
    )


def needs_input_kernel(spec: MatmulSpec) -> bool:
    """It also pads rows that are not whole vectors."""
    return spec.transforms_inputs or spec.layout.k % 8 != 0


def constants_of(spec: MatmulSpec, operand: str, routing: str, summed: int = 0) -> MatmulConstants:
    """`summed`: the fewest columns whose 16-bit product the kernel can scale afterwards, if any."""
    layout, grid = spec.layout, spec.layout.scheme.weight
    element = "uint" if layout.code_offset and layout.planes else grid.number.packed_as
    words = [8 * width for width in layout.planes] or [STRIP * layout.bits // 8]
    eight_bit = operand in ("int8", "e4m3")
    grouped = layout.chunks > 1
    input_group = support.input_group(layout) if eight_bit else 0
    if eight_bit:
        unit = 2.0**-9 if (element, operand) == ("uint", "e4m3") else 1.0
        # Hopper's FP8 sums keep few bits, and int32 sums overflow in the end.
        partial = grouped or input_group or operand == "e4m3" or layout.width >= 1 << 17
        span = support.scale_span(layout) if partial else 0
    else:
        unit = 2.0**-8 if layout.bits == 8 else 1.0  # keeps 8-bit codes' scales normal in float16
        if element == "table":  # whatever its range, float16 then holds it
            unit = 1 / grid.number.top_binade
        span = layout.chunk if grouped and 0 < summed <= layout.chunk else 0
    prescaled = grouped and not span
    # Under a second scale the first reaches 448, which times a code could overflow float16.
    shrink = 2.0**-7 if grid.second_scale or grid.scale == "e4m3" else 1.0
    half = "float16" if operand == "float16" else "bfloat16"
    octets = (np.array(grid.number.levels) * unit).astype(FLOATS[half]).view(np.uint8)
    return MatmulConstants(
        element=element,
        bits=layout.bits,
        offset=32 if element == "ccq" else layout.code_offset,
        words=words[0],
        high_words=sum(words[1:]),
        stride=TILE * sum(words) if layout.planes else words[0],
        levels=grid.number.levels,
        level_bytes=tuple(tuple(octets[i::2].copy().view(np.uint32).tolist()) for i in (0, 1)),
        scale=grid.scale,
        zero_point=grid.zero_point,
        second_scale=grid.second_scale,
        strips=layout.width // STRIP,
        chunk=layout.chunk,
        chunks=layout.chunks,
        scale_rows=layout.scale_rows,
        grouped=grouped,
        parts=STRIP // layout.chunk if grouped else 1,
        operand=tl.dtype(TYPES[operand]) if operand != "int8" else tl.int8,
        half=tl.dtype(TYPES[half]),
        direct=eight_bit and layout.bits == 8,
        unit=unit,
        prescale=shrink / unit if prescaled else 0.0,
        folded=prescaled and (element, grid.scale) == ("e2m1", "e4m3") and operand != "float32",
        span=span,
        gain=1 / (shrink if prescaled else unit),
        columns=layout.width if needs_input_kernel(spec) else layout.k,
        eight_bit=eight_bit,
        input_group=input_group,
        routing=routing,
        overlap=spec.device.capability >= 90,
    )


def has_many_scales(constants: MatmulConstants) -> bool:
    """Whether a strip's scales and zero points take much of a thread's registers."""
    return constants.parts * (1 + constants.zero_point) > 4 or 0 < constants.span < STRIP


def has_wide_tile(spec: MatmulSpec) -> bool:
    """Whether `tiled` may give a warp 64 outputs, which halves its reads of shared memory.

    Only on an A100 do those bind it. Two programs' codes, scales and sums must still fit.
    """
    constants = constants_of(spec, operand_of(spec), "dense")
    narrow = 0 < sum(spec.layout.planes) <= 4  # bytes spill, with Triton 3.6 and 3.7
    lean = narrow and not constants.span and not has_many_scales(constants)
    return spec.device.capability == 80 and lean


def parameter_types(spec: MatmulSpec, operand: str) -> dict[str, str]:
    """The parameters that the matmul kernels share. N is not compiled in, only its alignment."""
    layout, scale = spec.layout, spec.layout.scheme.weight.scale
    return {
        "X": pointer(operand),
        "W": pointer(layout.buffers["codes"][1]),
        "S": pointer(_SCALE_TYPES.get(scale, scale), aligned=False),
        "Z": "*i8",
        "SECOND": "*fp32",
        "MAP": "*fp32",
        "BIAS": pointer(spec.dtype, aligned=False),
        "Y": pointer(spec.dtype),
        "XS": "*fp32:16",
        "TABLE": "*i32",
        "ORDER": "*i32",
        "M": "i32",
        "N": "i32" if layout.n % 16 else "i32:16",
        "E": "i32",
        "FAN": "i32",
    }
