"""Quantized weights of over two axes that no layer can pack: convolutions, and unknown stacks."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress

import numpy as np

from qregistry.base.arrays import FLOATS, numpy_dtype
from qregistry.base.errors import QuantizationError, error_context
from qregistry.checkpoint import Header
from qregistry.checkpoint.modules import StoredModule
from qregistry.checkpoint.stacks import STACK_SUFFIXES, Tensors, unstacked

from .weights import PlannedWeight

Recognize = Callable[[str, StoredModule], PlannedWeight]

_CODES = ("weight", "weight_packed", "qweight")
_OF_CODES = re.compile(r"scale|zero|shape|packed|g_idx")


class DequantizedHeader(Header):
    """A float tensor that the files hold as the codes and scales named in `stored`."""

    stored: list[str]
    matrices: list[PlannedWeight]
    transposed: bool

    def read_wide(self) -> np.ndarray:
        values = np.stack([matrix.weight().effective() for matrix in self.matrices])
        return (values.swapaxes(1, 2) if self.transposed else values).reshape(self.shape)

    def read(self) -> np.ndarray:
        return self.read_wide().astype(numpy_dtype(self.dtype))


def dequantized_tensors(
    modules: Mapping[str, StoredModule], recognize: Recognize, dtype: str
) -> Iterator[DequantizedHeader]:
    """`recognize` checks one quantized matrix against the config."""
    for owner, module in modules.items():
        for suffix, header in () if module.stacked else module.tensors.items():
            if len(header.shape) < 3 or header.dtype in (*FLOATS, "float64"):
                continue
            if suffix in _CODES:
                layer, name = owner, f"{owner}.weight".lstrip(".")
                tensors = {key: each for key, each in module.tensors.items() if key != "bias"}
            else:
                layer = name = header.name.removesuffix("_packed")
                tensors = _of_parameter(suffix.removesuffix("_packed"), module, modules.get(name))
            if any("scale" in key for key in tensors) and not tensors.keys().isdisjoint(_CODES):
                with error_context(layer):
                    yield _dequantized(name, layer, tensors, recognize, dtype)


def _of_parameter(leaf: str, owner: StoredModule, under: StoredModule | None) -> Tensors:
    """A bare parameter's scales lie beside it, or under it."""
    tensors = dict(under.tensors) if under else {}
    for key, header in owner.tensors.items():
        suffix = key.removeprefix(f"{leaf}_")
        if key == leaf:
            tensors["weight"] = header
        elif suffix != key and _OF_CODES.search(suffix):
            tensors[STACK_SUFFIXES.get(suffix, suffix)] = header
    return tensors


def _dequantized(
    name: str, layer: str, tensors: Tensors, recognize: Recognize, dtype: str
) -> DequantizedHeader:
    """It is one matrix with a row for each output channel, or else a stack of matrices."""
    key = next(each for each in _CODES if each in tensors)
    codes = tensors[key]
    *lead, last = codes.shape
    transposed = key != "qweight" and _has_outputs_last(codes, tensors)
    rows = codes._replace(shape=(lead[0], math.prod(codes.shape[1:])))
    matrices = []
    if not transposed:
        with suppress(QuantizationError):
            matrices = [recognize(layer, StoredModule(tensors | {key: rows}))]
            shape = *lead, last * matrices[0].shape[1] // rows.shape[1]
    if not matrices:
        matrices = [recognize(layer, StoredModule(each)) for each in unstacked(tensors, transposed)]
        shape = len(matrices), *matrices[0].shape[:: -1 if transposed else 1]
    header = DequantizedHeader(name, dtype, shape)
    header.stored = [each.name for each in tensors.values()]
    header.matrices = matrices
    header.transposed = transposed
    return header


def _has_outputs_last(codes: Header, tensors: Tensors) -> bool:
    """Whether a stack is [count, in, out]. Scales are as long as the codes along the outputs."""
    scales = [each.shape for key, each in tensors.items() if "scale" in key]
    return any(
        len(shape) == len(codes.shape) == 3
        and shape[2] == codes.shape[2] > 1
        and shape[1] != codes.shape[1]
        for shape in scales
    )
