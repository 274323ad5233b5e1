"""Calibration's channel factors in a checkpoint.

They lie in a file that no other reader takes for weights, under the names of the checkpoint's
modules. Files get copied and weights replaced, so it also holds a fingerprint of its own weights.
"""

import hashlib
import zipfile
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from qregistry.base.errors import QuantizationError, warn
from qregistry.checkpoint import Checkpoint, Header
from qregistry.naming.names import Layer
from qregistry.numerics.folds import Fold, joined, set_fold

if TYPE_CHECKING:
    from .loader import Loader

FOLDS_FILE = "qregistry_folds.npz"
FINGERPRINT = "fingerprint"
_SAMPLED_TENSORS, _SAMPLED_BYTES = 512, 4096


def fingerprint(tensors: Mapping[str, Header]) -> str:
    """Of the first bytes of the blocks' tensors. It outlasts new shards and a larger vocabulary."""
    names = sorted([name for name in tensors if Layer(name).block is not None] or tensors)
    digest = hashlib.sha256()
    for name in names[:: len(names) // _SAMPLED_TENSORS + 1]:
        size = min(tensors[name].nbytes, _SAMPLED_BYTES)
        digest.update(tensors[name]._replace(dtype="uint8", shape=(size,)).read().data)
    return digest.hexdigest()


def read_folds(checkpoint: Checkpoint) -> dict[str, Fold]:
    """The factors of a checkpoint's modules; none if it was not calibrated here."""
    path = checkpoint.folder and checkpoint.folder / FOLDS_FILE
    if not (path and path.exists() and checkpoint.tensors):
        return {}
    try:
        with path.open("rb") as stream, np.load(stream, allow_pickle=False) as file:
            stored = str(file[FINGERPRINT])
            names = [key.removesuffix(".rows") for key in file if key.endswith(".rows")]
            folds = {name: Fold(file[f"{name}.rows"], file[f"{name}.columns"]) for name in names}
        if not all(_is_valid(side) for fold in folds.values() for side in fold):
            raise ValueError("its factors must be positive numbers")
    except (OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise QuantizationError(f"{path} is damaged; copy or download it again") from error
    if stored != fingerprint(checkpoint.tensors):
        warn(f"{path} was made for other weights than those beside it, and is not used; delete it")
        return {}
    return folds


def restore_folds(loader: "Loader") -> None:
    """Give each module of a loaded model the factors of the tensors that it now holds."""
    if not hasattr(loader, "modules"):  # the model's library has loaded a float checkpoint alone
        return
    folds = {} if loader.empty else read_folds(loader.plan.checkpoint)
    for name, module in loader.modules.items():
        pieces = loader.sources.find(name) if folds else []
        if not any(piece.name in folds for piece in pieces):
            set_fold(module, None)
            continue
        parts = [folds.get(piece.name, Fold()).take(piece.rows) for piece in pieces]
        entries = [loader.plan.entries.get(piece.name) for piece in pieces]
        fold = joined(parts, [entry.shape[0] for entry in entries if entry])
        order = loader.row_order(name, pieces)
        set_fold(module, fold if order is None else fold.take(order))


def _is_valid(factors: np.ndarray) -> bool:
    is_vector = factors.dtype == np.float32 and factors.ndim == 1 and factors.size > 0
    return is_vector and bool(np.all((factors > 0) & np.isfinite(factors)))
