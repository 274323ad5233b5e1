"""Calibration's channel factors on their way to disk: beside the weights, or out of them."""

from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from qregistry.base.arrays import Tensor
from qregistry.checkpoint import Checkpoint
from qregistry.loading.folds import FINGERPRINT, FOLDS_FILE, fingerprint
from qregistry.numerics.folds import Fold, fold_of

from .contents import Contents
from .items import TensorGroup


def model_folds(
    modules: Mapping[str, object],
    names: Mapping[str, list[str]],
    floats: Mapping[str, Tensor],
    stored_floats: Mapping[str, Tensor],
) -> dict[str, Fold]:
    """A live model's factors under the names on disk.

    Args:
        names: Those of each quantized layer.
        floats: The other tensors, as the model names them.
        stored_floats: The same under the names on disk.
    """
    stored = {tensor.data_ptr(): key.rpartition(".")[0] for key, tensor in stored_floats.items()}

    def on_disk(name: str) -> str:
        if name in names:
            return names[name][0]
        return stored.get(floats[f"{name}.weight"].data_ptr(), name)

    return {on_disk(name): fold for name, module in modules.items() if (fold := fold_of(module))}


def write_folds(folder: Path, contents: Contents) -> None:
    """Add the factors to a folder that holds the finished weights."""
    arrays: dict[str, Any] = {
        f"{name}.{axis}": factors
        for name, fold in contents.folds.items()
        for axis, factors in fold._asdict().items()
    }
    if arrays:
        arrays[FINGERPRINT] = fingerprint(Checkpoint.of(folder).tensors)
        np.savez_compressed(folder / FOLDS_FILE, **arrays)


def unfolded(items: list[TensorGroup], contents: Contents) -> list[TensorGroup]:
    """Float tensors with the factors taken out, so that any program can treat them as usual."""
    folds = contents.folds

    def make(item: TensorGroup) -> Iterator[tuple[str, np.ndarray]]:
        for name, array in item.make():
            owner, _, suffix = name.rpartition(".")
            if owner in folds and suffix in ("weight", "bias"):
                array = folds[owner].inverse().apply(array, contents.is_transposed(owner))
            yield name, array

    return [item._replace(make=partial(make, item)) for item in items]
