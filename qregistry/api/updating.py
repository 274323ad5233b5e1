"""New float weights into a live quantized model."""

import re
from collections.abc import Iterable, Iterator, Mapping
from functools import partial

import numpy as np

from qregistry.backend import Backend, backend_of
from qregistry.base.arrays import FLOATS, Array, Module, Tensor, all_finite, dtype_name
from qregistry.base.errors import QuantizationError, abbreviate, error_context
from qregistry.layers.linear import PackedLinearMethod, packed_method
from qregistry.layers.packed import Write
from qregistry.layers.updating import requantize
from qregistry.loading.library import language_library, without_adapters
from qregistry.loading.mapping import Arrangement, Sources
from qregistry.loading.state import QuantizationState
from qregistry.naming.names import expert_names
from qregistry.numerics.folds import Fold, fold_of
from qregistry.numerics.scheme import Shape


def update_weights(
    model: Module, tensors: Mapping[str, Tensor | Array] | Iterable[tuple[str, Tensor | Array]]
) -> None:
    """Quantize float tensors into a model's layers, and copy those that are float in it too.

    Any subset may be given, named and shaped as in the float model's `state_dict`; fused layers and
    experts may also come in a checkpoint's separate parts. No address changes, so a captured CUDA
    graph sees the new values. Nothing is written until every tensor has been checked and packed.
    On a model with adapters, the names may be those with the adapters or without.
    """
    backend = backend_of(model)
    given = {name: _array(name, value) for name, value in dict(tensors).items()}
    owners = {name.rpartition(".")[0] for name in given} & dict(backend.modules(model)).keys()
    with backend.full_precision():
        with without_adapters(model) as base:
            if owners <= dict(backend.modules(base)).keys():
                return _Update(base, given, backend).run()
        return _Update(model, given, backend).run()  # the names are those with adapters


def _array(name: str, value: Tensor | Array) -> Array:
    with error_context(name):
        return value if isinstance(value, np.ndarray) else backend_of(value).array(value)


def _whole_shape(method: PackedLinearMethod) -> Shape:
    return method.whole.shape if method.whole else (method.layout.n, method.layout.k)


def _batches(weights: Iterable[tuple[int, Array]], size: int) -> Iterator[tuple[int, list[Array]]]:
    """Runs of up to `size` consecutive experts, each after the number of its first."""
    first, batch = 0, list[Array]()
    for expert, weight in weights:
        if batch and (len(batch) == size or expert != first + len(batch)):
            yield first, batch
            batch = []
        first = expert - len(batch)
        batch.append(weight)
    if batch:
        yield first, batch


class _Update:
    """Loading from arrays, which lie as the float model holds them."""

    def __init__(self, model: Module, given: dict[str, Array], backend: Backend) -> None:
        self.model = model
        self.backend = backend
        self.state = QuantizationState.of(model)
        self.modules = dict(backend.modules(model))
        self.given = given
        self.unused = dict(given)
        self.keys = {key.rpartition(".")[0]: key for key in given if f".{key}".endswith(".weight")}
        self.sources = Sources(
            self.keys, row_order=partial(language_library(model).row_order, model)
        )

    def run(self) -> None:
        writes: list[Write] = []
        packed = set()
        for name, layer in self.modules.items():
            if method := packed_method(layer):
                packed |= {id(buffer) for buffer in self.backend.buffers(layer).values()}
                fold = fold_of(layer) or Fold()
                with error_context(name):
                    size = len(method.batches(layer, _whole_shape(method))[0])
                    for first, batch in _batches(self._weights(name, method), size):
                        writes += requantize(method, layer, list(map(fold.apply, batch)), first)
        tensors = self.backend.state(self.model)
        floats = {key for key, tensor in tensors.items() if id(tensor) not in packed}
        if stray := [key for key in self.unused if key not in floats]:
            raise QuantizationError(
                f"the model has no weight {abbreviate(stray)}; the parts of a fused layer must "
                "come together"
            )
        for key in self.unused:
            with error_context(key):
                writes.append((tensors[key], self._floats(key, list(tensors[key].shape))))
        for tensor, array in writes:
            self.backend.write(tensor, array)
        if self.state.cache and not self.state.cache_scales:
            # It balances the channels of keys by what the weights give.
            language_library(self.model).attach_cache(self.model)

    def _weights(self, name: str, method: PackedLinearMethod) -> Iterator[tuple[int, Array]]:
        """The number of each expert that is given, or 0 for a dense layer, and its [out, in]."""
        count = method.layout.experts
        if count:
            name = re.sub(r"\.0\.(\w+)\.stack$", r".\1", name)  # the stack of a list of experts
        if count and name in self.given:
            stack = self.unused.pop(name)
            yield from enumerate(self._arrangement(name, count).matrices(stack))
            return
        for expert, member in enumerate(expert_names(name, count) or [name]):
            if source := self.sources.find(member):
                held, parts = self._arrangement(f"{member}.weight"), []
                for key in map(self.keys.__getitem__, source.names):
                    parts += held.matrices(self.given[key])
                    self.unused.pop(key, None)
                source.check([tuple(part.shape) for part in parts], _whole_shape(method))
                yield expert, source.floats(parts)

    def _floats(self, name: str, shape: list[int]) -> Array:
        """The values for a tensor that is float in the model."""
        array = self.given[name]
        if dtype_name(array) in FLOATS and not all_finite(array):
            raise QuantizationError("it holds NaN or infinity")
        is_divided_stack = expert_names(name.removesuffix("_bias"), 1)[0] in self.state.shards
        held = self._arrangement(name, shape[0] if is_divided_stack else 0)
        matrices = held.matrices(array)
        fold = fold_of(self.modules.get(held.layers[0]))
        if fold and held.suffix in ("weight", "bias"):
            matrices = [fold.apply(matrix) for matrix in matrices]
        array = held.tensor(matrices)
        if list(array.shape) != shape:
            raise QuantizationError(f"the model needs {shape}, not {list(array.shape)}")
        return array

    def _arrangement(self, name: str, experts: int = 0) -> Arrangement:
        transposed = self.backend.is_transposed(self.modules.get(name.rpartition(".")[0]))
        return Arrangement(name, experts, transposed, self.state.shards)
