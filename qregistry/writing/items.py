"""The tensors of a checkpoint: their headers now, and their values when asked for."""

import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np

from qregistry.base.arrays import to_numpy
from qregistry.base.errors import error_context
from qregistry.checkpoint import Header
from qregistry.formats.checkpoint_format import CheckpointFormat, Schemes, shape_of
from qregistry.naming.names import fused_name
from qregistry.numerics.scheme import NVFP4

from .contents import Contents, LazyTensor, Matrix, natural_order
from .scales import convert_scales, share_second_scale

Arrays = Iterator[tuple[str, np.ndarray]]

_EXPERT = re.compile(r"(.*\bexperts)\.\d+\.(\w+)")


class TensorGroup(NamedTuple):
    """Tensors that are made together. `make` gives a stack's values one expert at a time."""

    headers: list[Header]
    make: Callable[[], Arrays]


def float_items(tensors: Mapping[str, LazyTensor]) -> list[TensorGroup]:
    def make(name: str) -> Arrays:
        yield name, tensors[name].read()

    return [
        TensorGroup([Header(n, t.dtype, t.shape)], partial(make, n)) for n, t in tensors.items()
    ]


def quantized_items(
    contents: Contents, format: CheckpointFormat, schemes: Schemes
) -> list[TensorGroup]:
    def declare(matrix: Matrix, prefix: str, *lead: int) -> list[Header]:
        scheme = schemes[matrix.layer]
        tensors = format.weight_format(scheme).tensors(scheme, shape_of(matrix.layer))
        return [Header(prefix + t.names[0], t.dtypes[0], lead + t.shape) for t in tensors]

    def make(matrices: list[Matrix], stack: str | None = None) -> Arrays:
        weights = [matrix.read().map(to_numpy) for matrix in matrices]
        if format.for_engines and matrices[0].scheme.weight == NVFP4:
            weights = share_second_scale(weights)
        for matrix, weight in zip(matrices, weights, strict=True):
            scheme, prefix = schemes[matrix.layer], stack or _prefix(matrix)
            with error_context(matrix.layer.name):
                arrays = format.weight_format(scheme).write(convert_scales(weight, scheme))
            yield from ((prefix + suffix, array) for suffix, array in arrays.items())

    def make_stack(prefix: str, experts: list[Matrix]) -> Arrays:
        return (pair for matrix in experts for pair in make([matrix], prefix))

    if format.interleaved_experts:
        return [
            TensorGroup(
                declare(each[0], f"{name}_", len(each)), partial(make_stack, f"{name}_", each)
            )
            for name, each in _stacks(contents).items()
        ]
    sets: dict[tuple, list[Matrix]] = {}
    for matrix in contents.matrices.values():
        sets.setdefault((fused_name(matrix.layer.name), matrix.scheme.weight), []).append(matrix)
    return [
        TensorGroup(
            [header for m in each for header in declare(m, _prefix(m))], partial(make, each)
        )
        for each in sets.values()
    ]


def dequantized_items(contents: Contents, dtype: str) -> list[TensorGroup]:
    """Each quantized weight in float, with its rotation and its column scale taken into it."""

    def decoded(matrix: Matrix) -> LazyTensor:
        return LazyTensor(
            dtype, shape_of(matrix.layer), lambda: to_numpy(matrix.read().effective())
        )

    def make_stack(name: str, experts: list[Matrix]) -> Arrays:
        return ((name, decoded(matrix).read().T) for matrix in experts)

    items, rest = [], dict(contents.matrices)
    for name, experts in _stacks(contents).items():
        header = Header(name, dtype, (len(experts), *shape_of(experts[0].layer)[::-1]))
        items.append(TensorGroup([header], partial(make_stack, name, experts)))
        for matrix in experts:
            del rest[matrix.layer.name]
    tensors = {}
    for name, matrix in rest.items():
        tensor = decoded(matrix).transposed() if contents.is_transposed(name) else decoded(matrix)
        tensors[f"{_prefix(matrix)}weight"] = tensor
    return items + float_items(tensors)


def _prefix(matrix: Matrix) -> str:
    return matrix.layer.name and f"{matrix.layer.name}."


def _stacks(contents: Contents) -> dict[str, list[Matrix]]:
    """The experts that stay stacked, as interleaved ones do: in order, by their stack's name."""
    stacks: dict[str, list[Matrix]] = {}
    names = contents.matrices if contents.has_interleaved_experts() else ()
    for name in sorted(names, key=natural_order):
        if match := _EXPERT.fullmatch(name):
            stacks.setdefault(f"{match[1]}.{match[2]}", []).append(contents.matrices[name])
    return stacks
