"""The matmul for up to 16 rows, which only memory limits.

Warps split K, and weights go from global memory straight into mma operands: there is no shared
memory or barrier in the loop. Tensors are [warp, output, column].

A thread loads RUN neighbouring columns of a row at once. The product does not care about the order
of columns, so its quarters are 8 of those each, and the inputs are read to match.
"""

# mypy: disable-error-code="no-untyped-def, annotation-unchecked, assignment, misc"

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from qregistry.base.arrays import ceil_div
from qregistry.kernels.cuda.overlap import admit_next, await_inputs
from qregistry.kernels.matmul.reference import MatmulSpec
from qregistry.layout import STRIP, Layout

from .constants import constants_of
from .decoders import ccq_windows, decode, row_terms, scale_term, scale_value, window, zero_term
from .routing import find_block, find_rows, store_rows
from .variant import KernelVariant, SizeClass


def run_of(layout: Layout) -> int:
    """The columns in 16 bytes of nibbles' words or of bytes, or in 8 bytes of CCQ."""
    return 8 if layout.planes else 16 if layout.bits == 8 else 32


@gluon.jit
def axes(S0: gl.constexpr, S1: gl.constexpr, S2: gl.constexpr, L: gl.constexpr):
    a = gl.arange(0, S0, gl.SliceLayout(1, gl.SliceLayout(2, L)))[:, None][:, :, None]
    b = gl.arange(0, S1, gl.SliceLayout(0, gl.SliceLayout(2, L)))[None, :][:, :, None]
    c = gl.arange(0, S2, gl.SliceLayout(0, gl.SliceLayout(1, L)))[None, :][:, None, :]
    return a, b, c


@gluon.constexpr_function
def quads(warps, each):
    """Four threads to a row, as in mma's left operand, each with some neighbouring elements."""
    return gl.BlockedLayout([1, 1, each], [1, 8, 4], [warps, 1, 1], [2, 1, 0])


@gluon.jit
def fetch(source, STEP: gl.constexpr, COUNT: gl.constexpr, STRIDE: gl.constexpr,
          GAP: gl.constexpr, POLICY: gl.constexpr, F: gl.constexpr):  # fmt: skip
    """COUNT loads, GAP apart, from each warp's strip. A warp past the last strip repeats that."""
    pointers, warp = source
    WARPS: gl.constexpr = warp.shape[0]
    if F.strips >= (STEP + 1) * WARPS:
        pointers += STEP * WARPS * STRIDE
    else:
        pointers += gl.minimum(STEP * WARPS, F.strips - 1 - warp) * STRIDE
    found = ()
    for i in gl.static_range(COUNT):
        found += (gl.load(pointers + i * GAP, eviction_policy=POLICY),)
    return found


@gluon.jit
def fetch_step(codes, scales, zeros, STEP: gl.constexpr, RUN: gl.constexpr, F: gl.constexpr):
    LOADS: gl.constexpr = min(F.parts, 32 // RUN)
    STRIDE: gl.constexpr = F.parts * F.scale_rows if F.grouped else 0
    stored = ()
    for i in gl.static_range(len(codes)):
        stored += fetch(codes[i], STEP, 2 if RUN == 16 else 1, F.stride // (2 if RUN == 8 else 1),
                        64, "evict_first", F)  # fmt: skip
    return (
        stored,
        fetch(scales, STEP, LOADS if F.grouped else 0, STRIDE, STRIDE // LOADS, "", F),
        fetch(zeros, STEP, LOADS if F.zero_point else 0, STRIDE, STRIDE // LOADS, "", F),
    )  # fmt: skip


@gluon.jit
def row_pairs(first, row, g, n, c, PAIRS: gl.constexpr, F: gl.constexpr):
    """A source for `fetch` in a bit plane. In a narrow one, a row's threads load the same words."""
    return first + row * PAIRS + (g * (F.stride // 2) + n * PAIRS + c % PAIRS), g


@gluon.jit
def windows(stored, A: gl.constexpr, F: gl.constexpr):
    """The four quarters in pairs of words of each bit plane."""
    words = ()
    for i in gl.static_range(len(stored)):
        words += (operand(gl.join(stored[i].to(gl.int16), (stored[i] >> 16).to(gl.int16)), A),)
    _, _, k = axes(words[0].shape[0], words[0].shape[1], 32, A)
    quarters = ()
    for j in gl.static_range(4):
        quarters += (window(words, j, k, F),)
    return quarters


@gluon.jit
def halves(codes):
    """The first and the second half of each thread's run."""
    WARPS: gl.constexpr = codes.shape[0]
    BN: gl.constexpr = codes.shape[1]
    HALF: gl.constexpr = codes.shape[2] // 2
    split = codes.reshape([WARPS, BN, 4, 2, HALF // 4]).permute([0, 1, 2, 4, 3])
    return gl.split(split.reshape([WARPS, BN, HALF, 2]))


@gluon.jit
def operand(values, A: gl.constexpr):
    flat = values.reshape([values.shape[0], values.shape[1], 32])
    return gl.convert_layout(flat, A, assert_trivial=True)


@gluon.jit
def spread(terms, A: gl.constexpr):
    """One value per thread and row, for each of its 8 columns."""
    for _ in gl.static_range(3):
        terms = gl.join(terms, terms)
    return operand(terms, A)


@gluon.jit
def few_rows(
    X, W, S, Z, SECOND, MAP, BIAS, Y, XS, TABLE, ORDER, M, N, E, FAN, BLOCKS,
    F: gl.constexpr, BM: gl.constexpr, BN: gl.constexpr, WARPS: gl.constexpr, DEPTH: gl.constexpr,
    RUN: gl.constexpr,
):  # fmt: skip
    STEPS: gl.constexpr = (F.strips + WARPS - 1) // WARPS
    C: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [WARPS, 1, 1], [1, 16, 8])
    B: gl.constexpr = gl.DotOperandLayout(1, C, 8)
    if F.routing != "dense":
        await_inputs(F.overlap)
    block = gl.program_id(1) if F.routing != "dense" else gl.to_tensor(0)
    expert, start, count = find_block(TABLE, block, M, E, BM, F)
    if F.routing == "sorted":  # noqa: SIM102 (the outer test is made while compiling)
        if count == 0:
            return
    n0 = gl.program_id(0) * BN
    tile = gl.maximum(expert, 0).to(gl.int64) * gl.cdiv(N, 64) + n0 // 64

    if RUN == 8:  # as int32, because int16 tensors that live long cost byte shuffles
        g, n, c = axes(WARPS, BN, 16, quads(WARPS, 4))
        words = W.to(gl.pointer_type(gl.int32)) + tile * (F.strips * F.stride // 2)
        codes = (row_pairs(words, n0 % 64, g, n, c, F.words // 2, F),)
        if F.high_words != 0:
            codes += (row_pairs(words + 32 * F.words, n0 % 64, g, n, c, F.high_words // 2, F),)
    else:
        BYTES: gl.constexpr = 128 if RUN == 16 else 32
        g, n, c = axes(WARPS, BN, min(BYTES, 64), quads(WARPS, min(BYTES, 64) // 4))
        row = tile * 64 + n0 % 64
        codes = ((W + row * (F.strips * BYTES) + ((n * F.strips + g) * BYTES + c), g),)
        if F.element == "ccq":
            slope, offset = gl.load(MAP + 2 * (row + n)), gl.load(MAP + 2 * (row + n) + 1)
    first = tile * (F.chunks * F.scale_rows) + n0 % F.scale_rows
    g, n, q = axes(WARPS, BN, 4, quads(WARPS, 1))
    within = (g * 128 + q * RUN) // F.chunk * F.scale_rows + n % F.scale_rows
    zeros = Z + first + within, g
    if F.span != 0:
        g, n, _ = axes(WARPS, BN, BM, C)
        within = g * (F.parts * F.scale_rows) + n % F.scale_rows
    scales = S + first + within, g

    # For a dense layer these loads overlap the previous kernel, which must not write the weights.
    ahead = ()
    for i in gl.static_range(min(DEPTH, STEPS)):
        ahead += (fetch_step(codes, scales, zeros, i, RUN, F),)
    if F.routing == "dense":
        await_inputs(F.overlap)
    admit_next(F.overlap)

    GATHERED: gl.constexpr = gl.BlockedLayout([WARPS, 1, 1], [1, 16, 2], [1, 1, WARPS], [1, 2, 0])
    OUT: gl.constexpr = gl.SliceLayout(0, GATHERED)
    outputs = n0 + gl.arange(0, BN, gl.SliceLayout(1, OUT))[:, None]
    g, k, m = axes(WARPS, 32, BM, B)
    column = g * 128 + (k if RUN == 8 else k // 8 * RUN + k % 8)
    if F.routing == "dense":
        inputs = X + (m * F.columns + column)
    else:
        inputs = X + (find_rows(ORDER, start, count, m, F) // FAN).to(gl.int64) * F.columns + column
    live = m < count

    total = gl.zeros([WARPS, BN, BM], gl.float32, C)
    for i in gl.static_range(STEPS):
        if i == STEPS // 2:  # late enough to find registers, early enough to arrive in time
            factor, bias = row_terms(S, SECOND, BIAS, expert, outputs, N, F)
        stored, scale, zero = ahead[0]
        ahead = ahead[1:]
        if i + DEPTH < STEPS:
            ahead += (fetch_step(codes, scales, zeros, i + DEPTH, RUN, F),)
        if RUN == 8:
            quarters = windows(stored, gl.DotOperandLayout(0, C, 8), F)
        elif RUN == 16:
            quarters = halves(stored[0]) + halves(stored[1])
        else:
            low, high = halves(ccq_windows(stored[0], slope, offset).reshape([WARPS, BN, 128]))
            quarters = halves(low) + halves(high)
        total = multiply(
            total, quarters, scale, zero, inputs, column, live, i * WARPS * 128, RUN, F
        )

    y = gl.sum(gl.convert_layout(total, GATHERED), 0) * factor + bias
    m = gl.arange(0, BM, gl.SliceLayout(0, OUT))[None, :]
    store_rows(Y, y, expert, find_rows(ORDER, start, count, m, F), m < count, outputs, N, F)


@gluon.jit
def multiply(total, quarters, scales, zeros, inputs, column, live,
             FIRST: gl.constexpr, RUN: gl.constexpr, F: gl.constexpr):  # fmt: skip
    """`total` plus the product of each warp's strip. The first warp's starts at column FIRST."""
    A: gl.constexpr = gl.DotOperandLayout(0, total.type.layout, 8)
    LOADS: gl.constexpr = min(F.parts, 32 // RUN)
    part = total
    for j in gl.static_range(4):
        shift = FIRST + j * 8 // RUN * 4 * RUN + j * 8 % RUN
        ragged = column + shift < F.columns
        mask = live & ragged if FIRST + total.shape[0] * 128 > F.columns else live
        x = gl.load(inputs + shift, mask=mask, other=0.0)
        zero = spread(zero_term(zeros[j * LOADS // 4], F), A) if F.zero_point else None
        scale = spread(scale_term(scales[j * LOADS // 4], F), A) if F.prescale != 0 else None
        if F.span != 0 and j * LOADS % 4 == 0:
            part = gl.zeros_like(total)
        part = mma_v2(decode(operand(quarters[j], A), j, zero, scale, F), x, part)
        if F.span == 0:
            total = part
        elif (j + 1) * LOADS % 4 == 0:
            total += part * scale_value(scales[j * LOADS // 4], F)
    return total


class FewRows(KernelVariant):
    """Quantized inputs arrive rounded but in 16 bits: at this size 8 bits would gain nothing."""

    name = "few_rows"
    multiplies_codes = False
    soft_register_limit = True

    @staticmethod
    def takes(spec: MatmulSpec, size: SizeClass) -> bool:
        layout = spec.layout
        # It is unrolled over K. With more than 8 rows a long K spills, and `tiled` reads x less.
        longest = 1 << 16 if size.rows <= 8 else 1 << 13
        return size.rows <= 16 and layout.width <= longest and layout.chunk >= run_of(layout)

    def __init__(self, spec: MatmulSpec, size: SizeClass) -> None:
        layout, run = spec.layout, run_of(spec.layout)
        constants = constants_of(
            spec, spec.dtype, size.routing, 4 * run if size.rows <= 8 else STRIP
        )
        strips = layout.width // STRIP
        plain = constants.parts == 1  # a strip has one scale for each output
        lean = plain and len(layout.planes) == 1
        if size.rows > 8:
            wide = layout.n > 4096 and strips <= 32 and lean
            outputs, warps, registers = 64 if wide else 32, 8, 255
            depth = 2 if wide else 4
        elif strips > 32:
            outputs, warps, registers = 32 if plain and strips <= 128 else 16, 16, 128
            depth = 2 if outputs == 32 else 4
        else:
            outputs, warps, depth, registers = 16, 8, 4, 80
        while warps >= max(strips, 2):  # every warp has a second strip to wait for
            warps //= 2
        while outputs > 16 and ceil_div(layout.n, outputs) * size.weights < 0.9 * size.processors:
            outputs //= 2
        if not lean:  # a step holds twice the registers
            depth //= 2
        self.block_rows, self.block_outputs = size.rows, outputs
        tile = {"BN": outputs, "WARPS": warps, "DEPTH": depth, "RUN": run}
        options = {"num_warps": warps, "maxnreg": registers}
        self.build(spec, few_rows, spec.dtype, constants, tile, None, **options)

    def grid(self, columns: int, blocks: int) -> tuple[int, int, int]:
        return columns, blocks, 1
