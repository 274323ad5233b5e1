"""Calibration's channel factors in a checkpoint.

They lie in a file that no other reader takes for weights, under the names of the checkpoint's
modules. Files get copied and weights replaced, so it also holds a fingerprint of its own weights.
"""

import hashlib
import zipfile
from collections.abc import Mapping

import numpy as np

from qregistry.base.errors import QuantizationError, warn
from qregistry.checkpoint import Checkpoint, Header
from qregistry.naming.names import Layer
from qregistry.numerics.folds import Fold, set_fold

from .matching import Matcher

FOLDS_FILE = "qregistry_folds.npz"
FINGERPRINT = "fingerprint"
_SAMPLED_TENSORS = 512
_SAMPLED_BYTES = 4096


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
        if not all(_is_valid(factors) for fold in folds.values() for factors in fold):
            raise ValueError("its factors must be positive numbers")
    except (OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise QuantizationError(f"{path} is damaged; copy or download it again") from error
    if stored != fingerprint(checkpoint.tensors):
        warn(f"{path} was made for other weights than those beside it, and is not used; delete it")
        return {}
    return folds


def restore_folds(matcher: Matcher) -> None:
    """Give each module of a loaded model the factors of the tensors that it now holds."""
    # No modules are matched where the model's library has loaded a float checkpoint alone.
    folds = read_folds(matcher.plan.checkpoint) if matcher.modules and not matcher.empty else {}
    for name, module in matcher.modules.items():
        fold = None
        if folds and (source := matcher.sources.find(name)) and folds.keys() & source.names:
            parts = [folds.get(part, Fold()) for part in source.names]
            fold = source.fold(parts, [part.shape[0] for part in matcher.planned(name)])
        set_fold(module, fold)


def _is_valid(factors: np.ndarray) -> bool:
    is_vector = factors.dtype == np.float32 and factors.ndim == 1 and factors.size > 0
    return is_vector and bool(np.all((factors > 0) & np.isfinite(factors)))
