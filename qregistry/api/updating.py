"""New float weights into a live quantized model."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from qregistry.backend import Backend, Slot, backend_of
from qregistry.base.arrays import (
    FLOATS,
    Array,
    Tensor,
    all_finite,
    asarray_like,
    cast,
    dtype_name,
    namespace,
    pad,
    to_numpy,
)
from qregistry.base.errors import QuantizationError, abbreviate, error_context
from qregistry.kernels.quantizing import loops_for
from qregistry.layout import Layout
from qregistry.loading.models import QuantizationState, quantized_layers
from qregistry.loading.sources import Sources
from qregistry.numerics.folds import Fold, fold_of
from qregistry.numerics.quantizers import quantize_weight
from qregistry.numerics.weight import QuantizedWeight

Write = tuple[Tensor, Array]


def update_weights(model: Any, tensors: Mapping[str, Any] | Iterable[tuple[str, Any]]) -> None:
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
                return _update(base, given, backend)
        return _update(model, given, backend)  # the names are those of a model with adapters


def _update(model: Any, given: dict[str, Array], backend: Backend) -> None:
    layers = dict(quantized_layers(model))
    applied = getattr(model, "qregistry", None) or QuantizationState(None)
    modules = dict(backend.modules(model))
    unused, writes = dict.fromkeys(given), list[Write]()
    sources = Sources(name.removesuffix(".weight") for name in given if name.endswith(".weight"))
    for name, layer in layers.items():
        with error_context(name):
            for expert, weight, used in _weights(name, layer, modules, given, sources, backend):
                writes += _requantize(layer, expert, (fold_of(layer) or Fold()).apply(weight))
                for key in used:
                    unused.pop(key, None)
    packed = {id(buffer) for layer in layers.values() for buffer in layer._buffers.values()}
    state = {k: tensor for k, tensor in backend.state(model).items() if id(tensor) not in packed}
    if stray := [name for name in unused if name not in state]:
        raise QuantizationError(
            f"the model has no weight {abbreviate(stray)}; the parts of a fused layer must come "
            "together"
        )
    for name in unused:
        owner, _, suffix = name.rpartition(".")
        fold = fold_of(modules.get(owner)) if suffix in ("weight", "bias") else None
        flip = backend.is_transposed(modules.get(owner))
        with error_context(name):
            array = fold.apply(given[name], flip) if fold else given[name]
            writes.append((state[name], _float(name, array, state[name], applied.shards, flip)))
    for tensor, array in writes:
        backend.write(tensor, array)
    if applied.cache and not applied.cache_scales:
        backend.attach_cache(model)  # it balances the channels of keys by what the weights give


def _array(name: str, value: Any) -> Array:
    with error_context(name):
        return value if isinstance(value, np.ndarray) else backend_of(value).array(value)


def _weights(
    name: str, layer: Any, modules: dict, given: dict, sources: Sources, backend: Backend
) -> Iterator[tuple[int | None, Array, list[str]]]:
    """(expert, its float [N, K], the tensors that it came from) for each weight that is given."""
    count = layer.quant_method.layout.experts
    name = re.sub(r"\.0\.(\w+)\.stack$", r".\1", name) if count else name  # a list's stack
    if count and name in given:
        flip, stack = backend.is_transposed(modules[name.rpartition(".")[0]]), given[name]
        if stack.ndim != 3 or len(stack) != count:
            raise QuantizationError(f"{count} experts are expected, not {list(stack.shape)}")
        for expert in range(count):
            yield expert, stack[expert].T if flip else stack[expert], [name]
        return
    for expert, member in enumerate(Slot(name, "linear", (0, 0), list, count).layers()):
        keys = [f"{piece.name}.weight" for piece in sources.find(member.name)]
        keys = keys or ["weight"] * (not name and "weight" in given)
        if not keys:
            continue
        flip = backend.is_transposed(modules.get(member.name))
        parts = [given[key].T if flip else given[key] for key in keys]
        if any(part.ndim != 2 or part.shape[1] != parts[0].shape[1] for part in parts):
            raise QuantizationError(f"{abbreviate(keys)} must be matrices of one input width")
        weight = namespace(parts[0]).concat(parts) if len(parts) > 1 else parts[0]
        order = backend.row_order(modules[""], name) if len(parts) > 1 else None
        if order is not None and len(order) == len(weight):
            weight = weight[order]
        yield expert if count else None, weight, keys


def _requantize(layer: Any, expert: int | None, weight: Array) -> list[Write]:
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


def _float(name: str, array: Array, tensor: Tensor, shards: dict, flip: bool) -> Array:
    """The values for a tensor that is float in the model; `flip` if it is held as [in, out]."""
    if dtype_name(array) in FLOATS and not all_finite(array):
        raise QuantizationError("it holds NaN or infinity")
    owner, _, suffix = name.rpartition(".")
    stack = shards.get(f"{owner}.0.{suffix.removesuffix('_bias')}")
    if shard := stack or shards.get(owner):
        array = to_numpy(cast(array, "float32"))
        wholes = array if stack else [array]
        parts = [shard.floats(whole.T).T if flip else shard.floats(whole) for whole in wholes]
        array = np.stack(parts) if stack else parts[0]
    if tuple(array.shape) != tuple(tensor.shape):
        raise QuantizationError(f"the model needs {list(tensor.shape)}, not {list(array.shape)}")
    return array
