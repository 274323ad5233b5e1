"""Weights that were simply cast to FP8, with no scales and no block."""

import numpy as np

from qregistry.numerics.scheme import TENSOR, Grid, Scheme, Shape
from qregistry.numerics.weight import QuantizedWeight

from .base import Headers, StoredTensor, WeightFormat, byte_codes, matrix

UNSCALED = Scheme(Grid("e4m3", TENSOR, "float32"))


class UnscaledFP8(WeightFormat):
    def inspect(self, headers: Headers, scheme: Scheme) -> tuple[Scheme, Shape]:
        n, k = matrix(headers, "weight")
        return scheme, (n, k)

    def tensors(self, scheme: Scheme, shape: Shape) -> list[StoredTensor]:
        return [byte_codes("weight", scheme, shape)]

    def read(self, headers: Headers, scheme: Scheme, shape: Shape) -> QuantizedWeight:
        codes = headers["weight"].read().view(np.uint8)
        return QuantizedWeight(scheme, codes, np.ones((1, 1), np.float32))
