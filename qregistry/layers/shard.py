"""One rank's part of a layer. Styles have the names that transformers' plans use.

A weight is always quantized whole and then sliced, so it does not change with the number of ranks.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from qregistry.base.errors import QuantizationError
from qregistry.naming.names import Layer
from qregistry.numerics.scheme import Scheme, Shape
from qregistry.numerics.weight import QuantizedWeight


class Style(NamedTuple):
    """`axis` 0 divides outputs, 1 inputs. `whole` layers take and give undivided tensors."""

    axis: int
    parts: int = 1  # fused parts, each of which is divided
    whole: bool = False


STYLES = {
    "colwise": Style(0),
    "packed_colwise": Style(0, parts=2),
    "colwise_gather_output": Style(0, whole=True),
    "rowwise": Style(1),
    "rowwise_split_input": Style(1, whole=True),
}


@dataclass(frozen=True)
class Shard:
    """One rank's part of one layer."""

    style: Style
    rank: int
    size: int
    sections: tuple[int, ...] = ()  # the rows of fused parts of unequal size; each is divided

    def of_heads(self, heads: int) -> "Shard":
        """The same rank's part of whole heads. Where ranks outnumber them, neighbours share one."""
        if heads % self.size and self.size % heads:
            raise QuantizationError(f"{heads} heads cannot be divided over {self.size} ranks")
        sharing = max(1, self.size // heads)
        return replace(self, rank=self.rank // sharing, size=self.size // sharing)

    def shape(self, shape: Shape) -> Shape:
        n, k = shape
        return (n, k // self.size) if self.style.axis else (n // self.size, k)

    def index(self, length: int) -> np.ndarray:
        """The rank's rows or columns."""
        sections = self.sections or (length // self.style.parts,) * self.style.parts
        parts = np.split(np.arange(length), np.cumsum(sections)[:-1])
        return np.concatenate([part.reshape(self.size, -1)[self.rank] for part in parts])

    def weight(self, weight: QuantizedWeight) -> QuantizedWeight:
        index = self.index(weight.shape[self.style.axis])
        if self.style.axis:
            return weight.columns(int(index[0]), int(index[-1]) + 1)
        return weight.rows(index)

    def floats(self, array: np.ndarray) -> np.ndarray:
        """Part of a weight [N, K] or a bias [N]. Where outputs are summed, rank 0 has the bias."""
        if self.style.axis and array.ndim == 1:
            return np.zeros_like(array) if self.rank else array
        return array.take(self.index(array.shape[self.style.axis]), self.style.axis)

    def obstacle(self, layer: Layer, scheme: Scheme | None) -> str | None:
        assert layer.shape is not None
        if self.size == 1:
            return None
        length = layer.shape[self.style.axis]
        unit = self.style.parts
        if scheme and self.style.axis:
            if scheme.permuted and layer.is_expert:
                return "experts in activation order cannot be divided"
            unit = max(scheme.hadamard or 1, scheme.weight.number.column_multiple)
        if length % (unit * self.size):
            return f"its width {length} is not {self.size} times a multiple of {unit}"
        return None
