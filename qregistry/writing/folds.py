"""Calibration's channel factors on their way to disk: beside the weights, or out of them."""

from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ..arrays import Tensor
from ..backend import backend_of
from ..checkpoint import Checkpoint
from ..folds import Fold, fold_of
from ..loading.folds import FINGERPRINT, FOLDS_FILE, fingerprint
from .contents import Contents
from .items import Item


def model_folds(
    model: Any, names: Mapping[str, list[str]], floats: Mapping[str, Tensor]
) -> dict[str, Fold]:
    """A live model's factors under the names on disk.

    Args:
        names: Those of each quantized layer.
        floats: The other tensors, under those names.
    """
    owners = {tensor.data_ptr(): key.rpartition(".")[0] for key, tensor in floats.items()}
    folds = {}
    for name, module in backend_of(model).modules(model):
        if fold := fold_of(module):
            stored = names[name][0] if name in names else owners.get(module.weight.data_ptr(), name)
            folds[stored] = fold
    return folds


def write_folds(folder: Path, contents: Contents) -> None:
    """Add the factors to a folder that holds the finished weights."""
    (folder / FOLDS_FILE).unlink(missing_ok=True)  # the source's, if it came with its other files
    arrays: dict[str, Any] = {
        f"{name}.{side}": factors
        for name, fold in contents.folds.items()
        for side, factors in fold._asdict().items()
    }
    if arrays:
        arrays[FINGERPRINT] = fingerprint(Checkpoint.of(folder).tensors)
        np.savez_compressed(folder / FOLDS_FILE, **arrays)


def unfolded(items: list[Item], contents: Contents) -> list[Item]:
    """Float tensors with the factors taken out, so that any program can treat them as usual."""
    folds = contents.folds
    conv1d = contents.conv1d(folds)

    def make(item: Item) -> Iterator[tuple[str, np.ndarray]]:
        for name, array in item.make():
            owner, _, suffix = name.rpartition(".")
            is_folded = owner in folds and suffix in ("weight", "bias")
            yield name, folds[owner].inverse().apply(array, owner in conv1d) if is_folded else array

    return [item._replace(make=partial(make, item)) for item in items]
