"""Which projections are one tensor on disk. Some families fuse them, and some only for Paddle."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from qregistry.base.errors import QuantizationError
from qregistry.checkpoint import Checkpoint
from qregistry.formats.checkpoint_format import shape_of
from qregistry.loading.mapping import Source, interleaving, part_heights
from qregistry.naming.families import PADDLE_ROOTS
from qregistry.naming.names import as_stored, expert_names, fused_name, parts_of
from qregistry.numerics.folds import Fold
from qregistry.numerics.weight import Index

from .contents import Contents, LazyTensor, Matrix

T = TypeVar("T")

_BIAS = re.compile(r"(.*\bexperts)\.\d+(\.\w+)\.bias")


def layer_names(contents: Contents) -> list[str]:
    floats = [name.removesuffix(".weight") for name in contents.tensors if name.endswith(".weight")]
    return [*contents.matrices, *floats]


def arranged(contents: Contents, for_paddle: bool) -> Contents:
    """Under the names of the framework that is to read it, if its family has two sets."""
    contents = contents.copy()
    family = contents.family
    names = layer_names(contents)
    if not for_paddle:
        if contents.setting("model_type") in PADDLE_ROOTS and not family.paddle_root:
            return contents  # the first ERNIE, an encoder, has this root on torch too
        in_paddle_names = [name for name in names if name.partition(".")[0] in PADDLE_ROOTS]
        fused = [name for name in names if name.endswith(family.paddle_fused)]
        for name in filter(parts_of, in_paddle_names or fused):
            unfuse(contents, name)
        if in_paddle_names:
            contents.rename(as_stored)
        return contents
    fused_leaves = {parts_of(leaf)[0]: leaf for leaf in family.paddle_fused}
    for parent, _, leaf in (name.rpartition(".") for name in names):
        if leaf in fused_leaves:
            _fuse(contents, f"{parent}.{fused_leaves[leaf]}")
    if family.paddle_root:
        contents.rename(lambda name: re.sub(r"^model\.", f"{family.paddle_root}.", name))
    return contents


def unfuse(
    contents: Contents, name: str, parts: list[str] | None = None, order: np.ndarray | None = None
) -> None:
    """Split q, k and v, or gate and up. `order` is that of its rows, if they are rearranged."""
    parts = parts or parts_of(name)
    height = _height(contents, name)
    ends = np.cumsum(part_heights(name, height, Checkpoint(contents.settings)))
    rows = np.split(np.arange(height) if order is None else np.argsort(order), ends[:-1])
    _replace(contents, (name,), dict(zip(parts, rows, strict=True)))


def interleave_experts(contents: Contents) -> None:
    """Undo a producer's splitting of interleaved experts into linear layers with biases."""
    for name in layer_names(contents):
        if re.search(r"\bexperts\.\d+\.gate_proj$", name):
            fused = fused_name(name)
            order = interleaving(2 * _height(contents, name))
            _replace(contents, tuple(parts_of(fused)), {fused: order})
            if name in contents.matrices or f"{name}.weight" in contents.tensors:
                raise QuantizationError(f"{fused}: its gate and up must be stored alike")
    matches = filter(None, map(_BIAS.fullmatch, contents.tensors))
    counts = Counter(match[1] + match[2] for match in matches)
    for stack, count in counts.items():
        biases = _pop_all(contents.tensors, [f"{name}.bias" for name in expert_names(stack, count)])
        if not biases:
            raise QuantizationError(f"some experts of {stack} have no bias")
        contents.tensors[f"{stack}_bias"] = _stacked(biases)


def _stacked(parts: list[LazyTensor]) -> LazyTensor:
    shape = len(parts), *parts[0].shape
    return LazyTensor(parts[0].dtype, shape, lambda: np.stack([part.read() for part in parts]))


def _fuse(contents: Contents, name: str) -> None:
    """Parts that are not all alike stay apart."""
    parts = tuple(parts_of(name))
    matrices = [contents.matrices.get(part) for part in parts]
    if len({matrix and matrix.scheme for matrix in matrices}) == 1:
        _replace(contents, parts, {name: None})


def _replace(contents: Contents, old: tuple[str, ...], new: Mapping[str, Index | None]) -> None:
    """Replace layers, quantized or not, by others that each have some or all of their rows."""
    sources = {name: Source(old, rows) for name, rows in new.items()}
    if any(name in contents.folds for name in old):
        heights = [_height(contents, name) for name in old]
        folds = [contents.folds.pop(name, Fold()) for name in old]
        contents.folds |= {name: source.fold(folds, heights) for name, source in sources.items()}
    if matrices := _pop_all(contents.matrices, old):
        for name, source in sources.items():
            contents.matrices[name] = _matrix(contents, name, source, matrices)
    for suffix in ("weight", "bias"):
        if tensors := _pop_all(contents.tensors, [f"{name}.{suffix}" for name in old]):
            for name, source in sources.items():
                contents.tensors[f"{name}.{suffix}"] = _tensor(source, tensors)


def _matrix(contents: Contents, name: str, source: Source, parts: list[Matrix]) -> Matrix:
    blank = source.weight([part.blank() for part in parts])
    shape = len(blank.codes), shape_of(parts[0].layer)[1]
    return Matrix(
        replace(parts[0].layer, name=name, shape=shape),
        blank.scheme,
        lambda: source.weight([contents.once(part.read) for part in parts]),
    )


def _tensor(source: Source, parts: list[LazyTensor]) -> LazyTensor:
    shape = len(source.floats([np.empty(part.shape[0]) for part in parts])), *parts[0].shape[1:]
    return LazyTensor(parts[0].dtype, shape, lambda: source.floats([part.read() for part in parts]))


def _height(contents: Contents, name: str) -> int:
    matrix = contents.matrices.get(name)
    return (shape_of(matrix.layer) if matrix else contents.tensors[f"{name}.weight"].shape)[0]


def _pop_all(values: dict[str, T], names: Sequence[str]) -> list[T]:
    """Nothing is taken unless all are there."""
    return [values.pop(name) for name in names] if all(name in values for name in names) else []
