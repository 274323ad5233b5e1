"""A tile's way through shared memory, for the Gluon kernels: codes in, and results out."""

# mypy: disable-error-code="no-untyped-def, annotation-unchecked, assignment, misc"

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .decoders import row_terms
from .routing import find_rows, store_rows


@gluon.jit
def in_stage(rings, stage):
    found = ()
    for i in gl.static_range(len(rings)):
        found += (rings[i].index(stage),)
    return found


@gluon.jit
def read_words(stored, L: gl.constexpr):
    """For each bit plane in `stored`, the word that holds each of a quarter's 32 columns.

    A narrow bit plane's words repeat along a row, in the same registers.
    """
    ROWS: gl.constexpr = stored[0].shape[0]
    found = ()
    for i in gl.static_range(len(stored)):
        if stored[i].shape[1] == 32:
            words = stored[i].load(L)
        else:
            repeats = gl.zeros([ROWS, 32], gl.int16, L).reshape(
                [ROWS, 32 // stored[i].shape[1], stored[i].shape[1]]
            )
            once = stored[i].load(gl.SliceLayout(1, repeats.type.layout))
            words = (once[:, None, :] | repeats).reshape([ROWS, 32])
            words = gl.convert_layout(words, L, assert_trivial=True)
        found += (words,)
    return found


@gluon.jit
def outputs(first, tiles, BN: gl.constexpr, L: gl.constexpr):
    """Each output's tile, and its row in that. Outputs past the last tile repeat that."""
    n = gl.arange(0, BN, gl.SliceLayout(1, L))[:, None]
    return gl.minimum(first + n // 64, tiles - 1), n % 64


@gluon.jit
def finish(total, pointers, expert, start, count, n0, N, F: gl.constexpr):
    """Store a tile's results, 16 bytes to a thread."""
    S, SECOND, BIAS, Y, ORDER = pointers
    C: gl.constexpr = total.type.layout
    OUT: gl.constexpr = gl.BlockedLayout([8, 1], [8, 4], [1, C.warps_per_cta[0]], [0, 1])
    n = n0 + gl.arange(0, total.shape[0], gl.SliceLayout(1, C))[:, None]
    factor, bias = row_terms(S, SECOND, BIAS, expert, n, N, F)
    y = gl.convert_layout((total * factor + bias).to(Y.dtype.element_ty), OUT)
    n = n0 + gl.arange(0, total.shape[0], gl.SliceLayout(1, OUT))[:, None]
    m = gl.arange(0, total.shape[1], gl.SliceLayout(0, OUT))[None, :]
    store_rows(Y, y, expert, find_rows(ORDER, start, count, m, F), m < count, n, N, F)
