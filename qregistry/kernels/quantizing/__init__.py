"""The quantizers' inner loops on a GPU. Choosing them imports no compiler."""

from ...arrays import Array
from ...quantizers.loops import PLAIN_LOOPS, Loops


def loops_for(matrix: Array) -> Loops:
    """The fastest loops for quantizing a weight, or for the moments of its inputs."""
    return PLAIN_LOOPS
