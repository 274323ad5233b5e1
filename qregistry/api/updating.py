"""New float weights into a live quantized model."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from qregistry.backend import Backend, backend_of
from qregistry.base.arrays import (
    FLOATS,
    Array,
    Module,
    Tensor,
    all_finite,
    asarray_like,
    cast,
    dtype_name,
    pad,
    to_numpy,
)
from qregistry.base.errors import QuantizationError, abbreviate, error_context
from qregistry.kernels.quantizing import loops_for
from qregistry.layout import Layout
from qregistry.loading.mapping import Arrangement, Sources
from qregistry.loading.models import QuantizationState, quantized_layers
from qregistry.naming.names import expert_names
from qregistry.numerics.folds import Fold, fold_of
from qregistry.numerics.quantizers import quantize_weight
from qregistry.numerics.weight import QuantizedWeight

Write = tuple[Tensor, Array]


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
        with backend.without_adapters(model) as base:
            if owners <= dict(backend.modules(base)).keys():
                return _Update(base, given, backend).run()
        return _Update(model, given, backend).run()  # the names are those with adapters


def _array(name: str, value: Tensor | Array) -> Array:
    with error_context(name):
        return value if isinstance(value, np.ndarray) else backend_of(value).array(value)


class _Update:
    def __init__(self, model: Module, given: dict[str, Array], backend: Backend) -> None:
        self.model = model
        self.given = given
        self.backend = backend
        self.unused = dict(given)
        self.state = getattr(model, "qregistry", None) or QuantizationState(None)
        self.modules = dict(backend.modules(model))
        self.keys = {key.rpartition(".")[0]: key for key in given if f".{key}".endswith(".weight")}
        self.sources = Sources(self.keys, row_order=partial(backend.row_order, model))

    def run(self) -> None:
        layers = dict(quantized_layers(self.model))
        writes: list[Write] = []
        for name, layer in layers.items():
            with error_context(name):
                for expert, weight in self._weights(name, layer):
                    writes += _requantize(layer, expert, (fold_of(layer) or Fold()).apply(weight))
        packed = {id(buffer) for layer in layers.values() for buffer in layer._buffers.values()}
        floats = {
            key: t for key, t in self.backend.state(self.model).items() if id(t) not in packed
        }
        if stray := [name for name in self.unused if name not in floats]:
            raise QuantizationError(
                f"the model has no weight {abbreviate(stray)}; the parts of a fused layer must "
                "come together"
            )
        for name, array in self.unused.items():
            with error_context(name):
                writes.append((floats[name], self._float(name, array, floats[name])))
        for tensor, array in writes:
            self.backend.write(tensor, array)
        if self.state.cache and not self.state.cache_scales:
            # It balances the channels of keys by what the weights give.
            self.backend.attach_cache(self.model)

    def _arrangement(self, name: str, experts: int = 0) -> Arrangement:
        transposed = self.backend.is_transposed(self.modules.get(name.rpartition(".")[0]))
        return Arrangement(name, experts, transposed, self.state.shards)

    def _weights(self, name: str, layer: Module) -> Iterator[tuple[int | None, Array]]:
        """The number of each expert that is given, and its [out, in]; None for a dense layer."""
        method = layer.quant_method
        count = method.layout.experts
        if count:
            name = re.sub(r"\.0\.(\w+)\.stack$", r".\1", name)  # the stack of a list of experts
        if count and name in self.given:
            if (shape := self.given[name].shape)[:-2] != (count,):
                raise QuantizationError(f"{count} experts are expected, not {list(shape)}")
            yield from enumerate(self._arrangement(name, count).matrices(self.unused.pop(name)))
            return
        for expert, member in enumerate(expert_names(name, count) or [name]):
            if source := self.sources.find(member):
                held = self._arrangement(f"{member}.weight")
                keys = [self.keys[part] for part in source.names]
                parts = [held.matrices(self.given[key])[0] for key in keys]
                for key in keys:
                    self.unused.pop(key, None)
                shape = method.whole.shape if method.whole else (method.layout.n, method.layout.k)
                source.check([tuple(part.shape) for part in parts], shape)
                yield expert if count else None, source.floats(parts)

    def _float(self, name: str, array: Array, tensor: Tensor) -> Array:
        """The values for a tensor that is float in the model."""
        if dtype_name(array) in FLOATS and not all_finite(array):
            raise QuantizationError("it holds NaN or infinity")
        is_divided_stack = expert_names(name.removesuffix("_bias"), 1)[0] in self.state.shards
        held = self._arrangement(name, len(array) if is_divided_stack else 0)
        if held.shard:
            array = to_numpy(cast(array, "float32"))
        matrices = held.matrices(array)
        if held.suffix in ("weight", "bias") and (
            fold := fold_of(self.modules.get(held.layers[0]))
        ):
            matrices = [fold.apply(matrix) for matrix in matrices]
        array = held.tensor(matrices)
        if tuple(array.shape) != tuple(tensor.shape):
            raise QuantizationError(
                f"the model needs {list(tensor.shape)}, not {list(array.shape)}"
            )
        return array


def _requantize(layer: Module, expert: int | None, weight: Array) -> list[Write]:
    """Calibrated input scales, column scales and the order of groups all stay as they are."""
    method = layer.quant_method
    weight = method.place(layer, weight)
    present = method.weight(layer, expert, asarray_like(weight, [0]))
    old, shape = replace(present, scheme=method.scheme), (method.layout.n, method.layout.k)
    if method.whole:
        old, shape = (
            method.whole.weights[expert].map(lambda a: asarray_like(weight, a)),
            method.whole.shape,
        )
    if tuple(weight.shape) != shape:
        raise QuantizationError(
            f"its weight is {list(shape)} as [out, in], not {list(weight.shape)}"
        )
    new = _quantize_like(old, weight)
    new = method.whole.shard.weight(new) if method.whole else new
    assert Layout.of(new).stacked(method.layout.experts) == method.layout
    return [
        (layer._buffers[key] if expert is None else layer._buffers[key][expert], array)
        for key, array in method.layout.pack(new).items()
    ]


def _quantize_like(old: QuantizedWeight, weight: Array) -> QuantizedWeight:
    """`weight` in the scheme of `old`, of which only the arrays that act on inputs are used."""
    scheme, (n, k) = old.scheme, weight.shape
    if old.column_scale is not None:
        weight = cast(weight, "float32") / old.column_scale
    if old.group_index is None:
        new = quantize_weight(weight, scheme, loops=loops_for(weight))
    else:  # lay the groups side by side, each padded to the size of the largest
        groups = old.column_groups()
        sizes, order = np.bincount(groups, minlength=old.scales.shape[1]), np.argsort(groups)
        place = np.empty(k, np.int64)
        place[order] = np.arange(k) - (sizes.cumsum() - sizes)[groups[order]]
        place = asarray_like(weight, place + groups * sizes.max())
        spread = pad(weight[:, :0], n, len(sizes) * int(sizes.max()))
        spread[:, place] = weight
        even = scheme.with_weight(group=(scheme.weight.group[0], int(sizes.max())))
        new = quantize_weight(spread, even, loops=loops_for(weight))
        new = replace(new, codes=new.codes[:, place])
    kept = ("group_index", "column_scale", "input_scale", "input_zero")
    return replace(new, scheme=scheme, **{name: getattr(old, name) for name in kept})
