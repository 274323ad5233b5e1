"""The channel factors that calibration has moved between a model's modules.

A norm that is divided by factors, and the layers after it that are multiplied by them, compute what
they did before. But tensors made for the float model, such as new weights and adapters, no longer
fit unless they are scaled alike. So each module that changed carries its factors.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from qregistry.base.arrays import FLOATS, Array, asarray_like, cast, dtype_name

from .weight import Index

FOLD = "qregistry_fold"  # the attribute of a module that holds its factors
ONE = np.ones(1, np.float32)


class Fold(NamedTuple):
    """What the rows and the columns of a float weight [N, K] were multiplied by.

    A bias and a norm's weight have rows alone. A side that did not change is `ONE`. Under tensor
    parallelism, these are still the factors of the whole weight.
    """

    rows: np.ndarray = ONE
    columns: np.ndarray = ONE

    def then(self, later: "Fold") -> "Fold":
        return Fold(self.rows * later.rows, self.columns * later.columns)

    def inverse(self) -> "Fold":
        return Fold(1 / self.rows, 1 / self.columns)

    def take(self, rows: Index) -> "Fold":
        return self if len(self.rows) == 1 else self._replace(rows=self.rows[rows])

    def apply(self, array: Array, transposed: bool = False) -> Array:
        """A weight or a bias, scaled. One of another shape or type is the caller's to refuse."""
        if dtype_name(array) not in FLOATS or array.ndim not in (1, 2):
            return array
        sides = self[::-1] if transposed and array.ndim == 2 else self
        for axis, factors in enumerate(sides[: array.ndim]):
            if len(factors) == array.shape[axis]:
                shape = (-1,) + (1,) * (array.ndim - 1 - axis)
                array = cast(array, "float32") * asarray_like(array, factors.reshape(shape))
        return array


def fold_of(module: object) -> Fold | None:
    """A module's own factors. Adapters pass other attributes on from the layers that they wrap."""
    return getattr(module, "__dict__", {}).get(FOLD)


def set_fold(module: object, fold: Fold | None) -> None:
    if fold:
        vars(module)[FOLD] = fold
    else:
        vars(module).pop(FOLD, None)


def joined(parts: Sequence[Fold], heights: Sequence[int]) -> Fold:
    """The factors of a fused layer. Its parts read one input, and so agree on the columns."""
    if all(len(part.rows) == 1 for part in parts) or len(parts) == 1:
        return parts[0]
    rows = [np.broadcast_to(part.rows, n) for part, n in zip(parts, heights, strict=True)]
    return Fold(np.concatenate(rows), parts[0].columns)
