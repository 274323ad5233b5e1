"""Block-diagonal Hadamard rotation."""

from functools import cache

import numpy as np

from qregistry.base.arrays import Array, asarray_like, namespace
from qregistry.base.errors import QuantizationError


@cache
def sylvester(size: int) -> np.ndarray:
    """The orthonormal Sylvester matrix. It is symmetric, so it is its own inverse."""
    matrix = np.ones((1, 1))
    while len(matrix) < size:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    return (matrix / size**0.5).astype(np.float32)


def rotate(values: Array, block: int) -> Array:
    """Rotate each run of `block` float32 values along the last axis; 0 leaves them alone."""
    if block <= 1:
        return values
    if values.shape[-1] % block:
        raise QuantizationError(
            f"the Hadamard block {block} does not divide the input width {values.shape[-1]}; "
            "set hadamard_block_size to a power of two that does"
        )
    xp, runs = namespace(values), values.reshape(-1, block)
    rotated = xp.empty_like(runs)
    xp.matmul(
        runs, asarray_like(values, sylvester(block)), out=rotated
    )  # `out` keeps autocast away
    return rotated.reshape(values.shape)
