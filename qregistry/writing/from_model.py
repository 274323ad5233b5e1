"""The contents of a live model of either backend."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from qregistry.backend import Backend, backend_of
from qregistry.base.arrays import Module, Tensor, to_numpy
from qregistry.base.errors import QuantizationError, abbreviate
from qregistry.layers.linear import LinearMethod, packed_method
from qregistry.loading.library import NO_LIBRARY, libraries_in, library_of, without_adapters
from qregistry.loading.state import QuantizationState, quantized_layers
from qregistry.naming.names import (
    Layer,
    as_stored,
    classify,
    parts_of,
    text_expert_count,
    ungrouped,
)
from qregistry.numerics.scheme import TENSOR, Shape
from qregistry.numerics.weight import QuantizedWeight
from qregistry.training.saving import snapshots

from . import source
from .choice import choose
from .contents import Contents, LazyTensor, Matrix
from .destination import Destination
from .folds import model_folds
from .fusion import layer_names, unfuse
from .output import write
from .replacement import RULES_FILE

_PADDLE_STACK = re.compile(r"\.0(\.\w+)\.stack$")

State = Mapping[str, Tensor]


def write_model(
    model: Module, to: Destination, format: str | None = None, state: State | None = None
) -> list[str]:
    """Returns the names of the files that it wrote."""
    contents = read_model(model, state)
    if contents.matrices:
        protect_original(contents.folder, to)
    return write(choose(contents, format), to)


def protect_original(folder: Path | None, to: Destination) -> None:
    """A quantized checkpoint may be saved over itself, but never over its float original."""
    if folder and not source.is_quantized(folder):
        to.protect(folder)


def source_folder(model: object) -> Path | None:
    return QuantizationState.of(model).folder or source.origin(model)


def read_model(model: Module, state: State | None = None) -> Contents:
    """`state` has the values to save, if they are not the model's own."""
    if save_adapter := library_of(model).adapter_saver(model):
        with without_adapters(model) as base:
            return replace(_read_model(base, state), save_adapter=save_adapter)
    return _read_model(model, state)


def _read_model(model: Module, state: State | None) -> Contents:
    backend = backend_of(model)
    library = library_of(model)
    modules = dict(backend.modules(model))
    record = _first_record(modules)
    if record.shards:
        raise QuantizationError(
            "each rank holds only slices of this model; write it with qregistry quantize instead"
        )
    contents = Contents(
        library.settings(model),
        cache=record.cache,
        cache_scales=record.cache_scales,
        runtime=record.policies(),
        preferred=record.config.name() if record.config else None,
        folder=source_folder(model),
    )
    if record.size_plan:
        contents.documents[RULES_FILE] = record.size_plan["rules"]
    layers = {_PADDLE_STACK.sub(r"\1", name): layer for name, layer in quantized_layers(model)}
    _check_modules(model, modules)
    floats = _floats(model, backend, layers, state)
    live = [*floats, *(f"{name}.weight" for name in layers)]
    tied = _take_tied(layers)
    for name, snapshot in snapshots(model).items():  # layers that train under a recipe
        del floats[f"{name}.weight".lstrip(".")]
        layers[name] = snapshot  # type: ignore[assignment]  # it is never called
        contents.preferred = "modelopt"
        if classify(name) == "head":
            contents.change("tie_word_embeddings", False)
    stored = library.on_disk(model, floats, layers)
    contents.tied = stored.tied
    contents.stacked = stored.stacked
    owners = (modules.get(name.rpartition(".")[0]) for name in layers)
    is_transposed = contents.family.transposed_stacks or any(map(backend.is_transposed, owners))
    contents.transposed_stacks = stored.stacked and is_transposed
    contents.folds = model_folds(modules, stored.names, floats, stored.floats)
    for name, tensor in stored.floats.items():
        read = partial(_read, backend, tensor)
        lazy = LazyTensor(backend.dtype(tensor), tuple(tensor.shape), read)
        owner, _, suffix = name.rpartition(".")
        flip = suffix == "weight" and backend.is_transposed(modules.get(owner))
        contents.tensors[name] = lazy.transposed() if flip and not stored.keeps_transposed else lazy
    for name, layer in layers.items():
        _add(contents, layer, stored.names[name])
    for name, others in tied.items():
        [key] = stored.names[name]
        contents.matrices[key] = contents.matrices[key]._replace(tied=others)
    if stored.from_paddle:
        _to_torch_layout(contents, partial(library.row_order, model))
    if library.has_language_models:
        contents.rename(partial(ungrouped, count=text_expert_count(contents.setting)))
        _describe(contents, model)
    for name, matrix in contents.matrices.items():
        contents.matrices[name] = _coarsest(matrix)
    source.add_unbuilt(contents, record, live, stored.is_loaded)
    return contents


def _take_tied(layers: dict[str, Module]) -> dict[str, tuple[Layer, ...]]:
    """Leave a shared table under its first embedding's name. Gives the layers that share each."""
    holders = defaultdict(list)
    for name in sorted(layers, key=lambda name: not _is_embedding(layers[name])):
        holders[packed_method(layers[name])].append(name)
    tied = {}
    for method, (first, *others) in holders.items():
        if method and others and _is_embedding(layers[first]):
            shape = method.layout.n, method.layout.k
            tied[first] = tuple(
                Layer(name, "embedding" if _is_embedding(layers.pop(name)) else "head", shape)
                for name in others
            )
    return tied


def _is_embedding(module: Module) -> bool:
    return any(cls.__name__ == "Embedding" for cls in type(module).__mro__)  # any backend's


def _first_record(modules: Mapping[str, Module]) -> QuantizationState:
    """The model's, or else that of the first part of it that was quantized by itself."""
    for prefix, module in modules.items():
        if record := vars(module).get("qregistry"):
            scales = {f"{prefix}.{n}".lstrip("."): s for n, s in record.cache_scales.items()}
            return replace(record, cache_scales=scales)
    return QuantizationState(None)


def _describe(contents: Contents, model: Module) -> None:
    """What a language model's config.json and generation_config.json must say of it now."""
    contents.settings.pop("torch_dtype", None)
    contents.change("dtype", contents.dtype())
    contents.settings["architectures"] = [type(model).__name__]
    if generation := getattr(model, "generation_config", None):
        contents.documents["generation_config.json"] = json.loads(generation.to_json_string())


def holds_packed_buffers(module: Module) -> bool:
    """A method that a program calls by hand leaves them, and a layout's tag, on a plain layer."""
    names = backend_of(module).buffers(module)
    return "codes" in names and any(name.startswith("holds_") for name in names)


def _check_modules(model: Module, modules: Mapping[str, Module]) -> None:
    libraries = [] if library_of(model) is NO_LIBRARY else list(libraries_in(model))
    for name, module in modules.items():
        method = getattr(module, "quant_method", None)
        if isinstance(method, LinearMethod) and not packed_method(module):
            raise QuantizationError(
                f"{name} runs {type(method).__name__}, whose buffers no format describes; "
                "save the model's state dict instead"
            )
        if method is None and holds_packed_buffers(module):
            raise QuantizationError(
                f"{name or 'the layer'} holds a packed weight, but not the method that reads it; "
                "set the layer's quant_method to that method, then save"
            )
        if any(library.is_adapter(module) for library in libraries):
            raise QuantizationError(
                f"{name} holds an adapter, which {type(model).__name__} cannot load from a "
                "checkpoint; save the adapter by itself, and unload it to save the model"
            )


def _floats(
    model: Module, backend: Backend, layers: Mapping[str, Module], given: State | None
) -> dict[str, Tensor]:
    state = backend.state(model)
    packed = {id(buffer) for layer in layers.values() for buffer in backend.buffers(layer).values()}
    floats = {name: tensor for name, tensor in state.items() if id(tensor) not in packed}
    if given is not None:
        floats = _given_floats(backend, state, floats, given)
    if absent := [name for name, t in {**state, **floats}.items() if _is_meta(backend, t)]:
        raise QuantizationError(f"{absent[0]} is offloaded or has no values; load the whole model")
    return floats


def _given_floats(backend: Backend, state: State, floats: State, given: State) -> dict[str, Tensor]:
    """Tensors that are tied in the model stay so. Packed buffers must be the model's own."""
    values = {id(state[name]): tensor for name, tensor in given.items() if name in floats}
    missing = [name for name in state if name not in given and id(state[name]) not in values]
    if missing:
        raise QuantizationError(
            f"state_dict lacks {abbreviate(missing)}; a quantized checkpoint holds the whole model"
        )
    for name in state.keys() - floats.keys():
        if _read(backend, given[name]).tobytes() != _read(backend, state[name]).tobytes():
            raise QuantizationError(
                f"state_dict has another {name} than the model; call load_state_dict, then save"
            )
    extra = {name: tensor for name, tensor in given.items() if name not in state}
    return {name: values[id(tensor)] for name, tensor in floats.items()} | extra


def _is_meta(backend: Backend, tensor: Tensor) -> bool:
    return backend.device(tensor).type == "meta"


def _read(backend: Backend, tensor: Tensor) -> np.ndarray:
    return backend.array(tensor.cpu())


def _add(contents: Contents, module: Any, names: list[str]) -> None:
    """`names` are the layer's on disk: two for a stack that fuses gate and up, else one."""
    method = module.quant_method
    layout = method.layout
    for expert in range(layout.experts) or [None]:
        each = names
        if expert is not None:
            each = [f".{expert}.".join(name.rsplit(".", 1)).lstrip(".") for name in names]
        kind = "embedding" if _is_embedding(module) else classify(each[0], "linear")
        layer = Layer(each[0], kind, (layout.n, layout.k))
        contents.matrices[each[0]] = Matrix(
            layer, layout.scheme, partial(method.weight, module, expert)
        )
        if len(each) > 1:
            unfuse(contents, each[0], each)


def _to_torch_layout(contents: Contents, row_order: Callable[[str], np.ndarray | None]) -> None:
    """A Paddle model fuses projections that checkpoints keep apart, and has names of its own."""
    if not contents.family.fused_on_disk:
        for name in filter(parts_of, layer_names(contents)):
            unfuse(contents, name, order=row_order(name))
    contents.rename(as_stored)
    contents.change("tie_word_embeddings", "lm_head" not in layer_names(contents))


def _coarsest(matrix: Matrix) -> Matrix:
    """Fusing gave each row its own copy of a tensor's or a block's FP8 scale. Undo that."""
    grid = matrix.scheme.weight
    if grid.element != "e4m3" or grid.group[0] != 1:
        return matrix
    group: Shape = TENSOR if grid.group[1] == -1 else (grid.group[1], grid.group[1])
    scheme = matrix.scheme.with_weight(group=group)
    scales = to_numpy(matrix.read().scales)
    height = len(scales) if group == TENSOR else group[0]
    if len(scales) == 1 or (scales[::height].repeat(height, 0)[: len(scales)] != scales).any():
        return matrix

    def read() -> QuantizedWeight:
        weight = matrix.read()
        return replace(weight, scheme=scheme, scales=weight.scales[::height])

    return matrix._replace(scheme=scheme, read=read)
