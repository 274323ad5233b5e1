"""What there is to write, from files or from a live model. Nothing is read until it is needed."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from qregistry.base.arrays import FLOATS
from qregistry.checkpoint import Checkpoint, Header
from qregistry.formats.checkpoint_format import shape_of
from qregistry.loading.cache_scales import CacheScales
from qregistry.naming.families import INTERLEAVING_MARKERS, Family, family_of
from qregistry.naming.names import Layer
from qregistry.numerics.folds import Fold
from qregistry.numerics.scheme import CacheScheme, Scheme
from qregistry.numerics.weight import QuantizedWeight

# Keys of config.json that describe the source's files, and not the model.
_OF_THE_SOURCE = {"quantization_config", "compression_config", "is_quantized", "expert_dtype"}
_OF_THE_SOURCE |= {"transformers_weights"}


class LazyTensor(NamedTuple):
    """A tensor that is not quantized."""

    dtype: str
    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]

    def transposed(self) -> "LazyTensor":
        """With its last two axes swapped."""
        *lead, rows, columns = self.shape
        return LazyTensor(self.dtype, (*lead, columns, rows), lambda: self.read().swapaxes(-1, -2))


class Matrix(NamedTuple):
    """A quantized weight. `read` gives it in arrays of any library. The layers `tied` share it."""

    layer: Layer
    scheme: Scheme
    read: Callable[[], QuantizedWeight]
    tied: tuple[Layer, ...] = ()

    def blank(self) -> QuantizedWeight:
        """One column of it with no values, to learn the scheme of a slice or of a join."""
        column = np.empty((shape_of(self.layer)[0], 1), np.int8)
        return QuantizedWeight(self.scheme, column, column)


@dataclass
class Contents:
    """A model under the names, and with float weights in the order, of a torch checkpoint.

    Attributes:
        settings: config.json, without a quantization block.
        folds: Calibration's channel factors, by module.
        preferred: The format that it was read from, or the method that it was quantized with.
        tied: Layers that have no tensor, because they share another's.
        stacked: Some experts are here one by one, and a float checkpoint has them stacked.
        transposed_stacks: Those stacks are [experts, in, out].
        folder: Where its tokenizer and other files lie.
        documents: JSON files that replace those of `folder`.
        stored_adapter: An adapter that lies in `folder` comes along.
        save_adapter: Writes the adapter of a live model to a folder.
        stamp: Whatever changes when the source does; None if that cannot be known.
    """

    settings: dict[str, Any]
    matrices: dict[str, Matrix] = field(default_factory=dict)
    tensors: dict[str, LazyTensor] = field(default_factory=dict)
    cache: CacheScheme | None = None
    cache_scales: Mapping[str, CacheScales] = field(default_factory=dict)
    folds: dict[str, Fold] = field(default_factory=dict)
    runtime: object = None
    preferred: str | None = None
    tied: Sequence[str] = ()
    stacked: bool = False
    transposed_stacks: bool = False
    folder: Path | None = None
    documents: dict[str, Any] = field(default_factory=dict)
    stored_adapter: bool = False
    save_adapter: Callable[[str], object] | None = None
    stamp: object = None
    # Parts of one weight are written one after the other, and it is read once for all of them.
    once: Callable = field(default_factory=lambda: lru_cache(1)(lambda read: read()))

    def __post_init__(self) -> None:
        self.settings = _without_block(self.settings)

    def copy(self) -> "Contents":
        return replace(
            self, matrices=dict(self.matrices), tensors=dict(self.tensors), folds=dict(self.folds)
        )

    def setting(self, key: str) -> Any:
        return Checkpoint(self.settings).setting(key)

    def change(self, key: str, value: Any) -> None:
        """Change a setting, also where `text_config` repeats it."""
        self.settings[key] = value
        if key in (self.settings.get("text_config") or ()):
            self.settings["text_config"][key] = value

    def schemes(self) -> dict[Layer, Scheme]:
        return {matrix.layer: matrix.scheme for matrix in self.matrices.values()}

    def shared_tables(self) -> list[str]:
        """The quantized weights that several layers hold."""
        return [name for name, matrix in self.matrices.items() if matrix.tied]

    def dtype(self) -> str:
        """The type of most of the float tensors."""
        dtypes = [tensor.dtype for tensor in self.tensors.values()]
        return max(FLOATS, key=dtypes.count)

    @property
    def family(self) -> Family:
        return family_of(self.settings)

    def has_interleaved_experts(self) -> bool:
        """Whether its experts are stacked, with gate and up rows taking turns."""
        return any(name.endswith(INTERLEAVING_MARKERS) for name in self.tensors)

    def is_transposed(self, name: str) -> bool:
        """Whether a layer's float weight is [in, out] in a torch checkpoint."""
        return name.rpartition(".")[2] in self._transposed_layers

    @cached_property
    def _transposed_layers(self) -> tuple[str, ...]:
        return self.family.transposed_layers

    def rename(self, change: Callable[[str], str]) -> None:
        self.tensors = {change(name): tensor for name, tensor in self.tensors.items()}
        self.cache_scales = {change(name): each for name, each in self.cache_scales.items()}
        self.folds = {change(name): fold for name, fold in self.folds.items()}
        self.matrices = {
            change(name): matrix._replace(layer=replace(matrix.layer, name=change(name)))
            for name, matrix in self.matrices.items()
        }


def natural_order(name: str) -> list[str]:
    """Sorts layer 2 before layer 10."""
    return [part.zfill(12) if part.isdecimal() else part for part in name.split(".")]


def virtual_checkpoint(settings: Mapping[str, Any], headers: Iterable[Header]) -> Checkpoint:
    """A checkpoint that has no files yet."""
    checkpoint = Checkpoint(settings)
    checkpoint.tensors = {header.name: header for header in headers}
    return checkpoint


def _without_block(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: _without_block(value) if key == "text_config" and value else value
        for key, value in settings.items()
        if key.strip().lower() not in _OF_THE_SOURCE
    }
