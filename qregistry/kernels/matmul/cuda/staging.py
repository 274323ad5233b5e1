"""Reading codes that a Gluon kernel has copied to shared memory."""

# mypy: disable-error-code="no-untyped-def, annotation-unchecked, assignment, misc"

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def in_stage(rings, stage):
    found = ()
    for i in gl.static_range(len(rings)):
        found += (rings[i].index(stage),)
    return found


@gluon.jit
def read_words(stored, L: gl.constexpr):
    """For each bit plane in `stored`, the word that holds each of a plane's 32 columns.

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
