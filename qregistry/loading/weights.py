"""One matrix of a plan, and reading or quantizing it."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import zip_longest

import numpy as np

from qregistry.base.arrays import Array
from qregistry.base.errors import QuantizationError, abbreviate, error_context
from qregistry.checkpoint.modules import StoredModule
from qregistry.config.base import Decision
from qregistry.formats.base import WeightFormat
from qregistry.kernels.quantizing import loops_for
from qregistry.layout import Layout
from qregistry.naming.names import FUSED, Layer
from qregistry.numerics.quantizers import quantize_stack, quantize_weight
from qregistry.numerics.scheme import ROW, TENSOR, Scheme, Shape
from qregistry.numerics.weight import QuantizedWeight

from .mapping import Source
from .scales import check_scales

Place = Callable[[np.ndarray], Array]  # moves an array to the device that is to work on it


@dataclass(frozen=True)
class PlannedWeight:
    """One matrix. `format` is set if it is stored quantized; `scheme` is None if it stays float.

    Attributes:
        held_in_float: It has a scheme, but the model's class will hold it as floats.
        tied_to: For a head that shares the token table, that table's name.
    """

    layer: Layer
    module: StoredModule
    decision: Decision
    format: WeightFormat | None = None
    held_in_float: bool = False
    tied_to: str | None = None

    @property
    def name(self) -> str:
        return self.layer.name

    @property
    def shape(self) -> Shape:
        assert self.layer.shape is not None
        return self.layer.shape

    @property
    def scheme(self) -> Scheme | None:
        return self.decision.scheme

    @property
    def layout(self) -> Layout | None:
        """How a loaded model packs it, if it does."""
        if self.scheme is None or self.held_in_float:
            return None
        is_joined = self.layer.is_expert and self.layer.leaf in FUSED["gate_up_proj"]
        if is_joined and self.scheme.weight.group == TENSOR:  # each row then keeps its part's scale
            return Layout.plan(self.scheme.with_weight(group=ROW), self.shape)
        return Layout.plan(self.scheme, self.shape)

    def weight(self, place: Place = np.asarray) -> QuantizedWeight:
        """Read or quantize it."""
        assert self.scheme is not None
        with error_context(self.name):
            if self.format is None:
                stored = self.module.tensors["weight"].map_wide()
                floats = place(stored.T if self.module.transposed else stored)
                return quantize_weight(floats, self.scheme, loops=loops_for(floats))
            weight = self.format.read(self.module.tensors, self.scheme, self.shape)
            check_scales(weight, self.layer)
            return weight.map(place).validate()


class Dequantized:
    """A stored quantized module, read like a `StoredModule` whose weight is float."""

    def __init__(self, planned: PlannedWeight) -> None:
        self.planned = planned
        self.tensors = {"weight"} | (planned.module.tensors.keys() & {"bias"})

    def shape(self, suffix: str) -> tuple[int, ...]:
        return self.planned.shape if suffix == "weight" else self.planned.module.shape(suffix)

    def read(self, suffix: str) -> np.ndarray:
        if suffix == "weight":
            return self.planned.weight().effective()
        return self.planned.module.read(suffix)


def read_sources(
    sources: Sequence[Source], entries: Mapping[str, PlannedWeight], place: Place, name: str
) -> list[QuantizedWeight]:
    """The weight of the dense layer `name`, or those of some of its experts."""
    stored: dict[str, QuantizedWeight] = {}
    for alike in zip_longest(*(source.names for source in sources)):  # such as all the gates
        names = [part for part in alike if part is not None]
        stored |= zip(names, _read_alike([entries[part] for part in names], place), strict=True)
    weights = []
    for source in sources:
        with error_context(f"{name}, made of {abbreviate(source.names)}"):
            weights.append(source.weight([stored[part] for part in source.names]))
    return weights


def _read_alike(parts: Sequence[PlannedWeight], place: Place) -> list[QuantizedWeight]:
    """Each one's `weight`. Float ones of one scheme are quantized in one batch."""
    scheme = parts[0].scheme
    if scheme and len(parts) > 1 and all(not p.format and p.scheme == scheme for p in parts):
        with suppress(QuantizationError):  # raised again below, with the name of the one at fault
            floats = [place(part.module.read_weight()) for part in parts]
            return quantize_stack(floats, scheme, loops_for(floats[0]))
    return [part.weight(place) for part in parts]
