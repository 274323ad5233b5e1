"""The tensors of a checkpoint: their headers now, and their values when asked for."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import groupby
from typing import NamedTuple

import numpy as np

from qregistry.base.arrays import to_numpy
from qregistry.base.errors import QuantizationError, error_context
from qregistry.checkpoint import Header
from qregistry.formats.checkpoint_format import CheckpointFormat, Schemes, shape_of
from qregistry.loading.mapping import interleaving
from qregistry.naming.names import fused_name
from qregistry.numerics.scheme import NVFP4

from .contents import Contents, LazyTensor, Matrix, natural_order
from .fusion import layer_names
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

    def stack_item(prefix: str, names: list[str]) -> TensorGroup:
        experts = [contents.matrices[name] for name in names]
        return TensorGroup(
            declare(experts[0], prefix, len(experts)),
            lambda: (pair for matrix in experts for pair in make([matrix], prefix)),
        )

    if format.interleaved_experts:
        stacks = _stacks(contents.matrices, lambda name: name)
        return [stack_item(f"{name}_", members) for name, members in stacks.items()]
    sets: dict[tuple, list[Matrix]] = {}
    for matrix in contents.matrices.values():
        sets.setdefault((fused_name(matrix.layer.name), matrix.scheme.weight), []).append(matrix)
    return [
        TensorGroup(
            [header for m in each for header in declare(m, _prefix(m))], partial(make, each)
        )
        for each in sets.values()
    ]


def float_model_items(contents: Contents, dtype: str) -> list[TensorGroup]:
    """Every tensor as the model's class loads it in float. Quantized weights become `dtype`."""
    tensors = dict(contents.tensors)
    for name, matrix in contents.matrices.items():
        tensor = LazyTensor(dtype, shape_of(matrix.layer), partial(dequantized, matrix))
        flip = contents.is_transposed(name)
        tensors[f"{_prefix(matrix)}weight"] = tensor.transposed() if flip else tensor
    # A class that loads experts either way may have had a few in float one by one; they stay so.
    names = layer_names(contents) if contents.family.stacks else contents.matrices
    stacks = _stacks(names, partial(_stack_name, contents)) if contents.stacked else {}
    items = [_float_stack(contents, name, members, tensors) for name, members in stacks.items()]
    return items + float_items(tensors)


def dequantized(matrix: Matrix) -> np.ndarray:
    """With its rotation and its column scale taken into it."""
    return to_numpy(matrix.read().effective())


def _float_stack(
    contents: Contents, name: str, members: list[str], tensors: dict[str, LazyTensor]
) -> TensorGroup:
    """Takes its members out of `tensors`. An expert's gate and up may be two of them."""
    experts = [
        [tensors.pop(f"{member}.weight") for member in parts]
        for _, parts in groupby(members, key=fused_name)
    ]
    shapes = {(sum(part.shape[0] for part in parts), parts[0].shape[1]) for parts in experts}
    if len(shapes) > 1:
        raise QuantizationError(f"the experts of {name} differ in shape, and cannot be stacked")
    shape = shapes.pop()[::-1] if contents.transposed_stacks else shapes.pop()

    def make() -> Arrays:
        for parts in experts:
            weight = np.concatenate([part.read() for part in parts])
            if name.endswith(contents.family.interleaved_stacks):
                weight = weight[interleaving(len(weight))]
            yield name, weight.T if contents.transposed_stacks else weight

    return TensorGroup([Header(name, experts[0][0].dtype, (len(experts), *shape))], make)


def _stack_name(contents: Contents, projection: str) -> str:
    """The tensor in which a checkpoint stacks `<experts>.<projection>`."""
    parent = projection.rpartition(".")[0]
    gate = f"{parent}.0.gate_proj"
    has_gate = gate in contents.matrices or f"{gate}.weight" in contents.tensors
    fused = fused_name(projection) if has_gate else projection
    for own, usual in contents.family.stack_tensors().items():
        for name in (projection, fused):
            if name.endswith(usual):
                return name.removesuffix(usual) + own
    return fused


def _prefix(matrix: Matrix) -> str:
    return matrix.layer.name and f"{matrix.layer.name}."


def _stacks(names: Iterable[str], stack_of: Callable[[str], str]) -> dict[str, list[str]]:
    """The experts among these layers, in order, by the stack of their projection."""
    stacks: dict[str, list[str]] = {}
    for name in sorted(names, key=natural_order):
        if match := _EXPERT.fullmatch(name):
            stacks.setdefault(stack_of(f"{match[1]}.{match[2]}"), []).append(name)
    return stacks
