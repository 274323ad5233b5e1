"""The contents of a live model of either backend."""

import json
import pkgutil
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from qregistry.backend import Backend, backend_of
from qregistry.base.arrays import Tensor, to_numpy
from qregistry.base.errors import QuantizationError, abbreviate
from qregistry.layers.linear import LinearMethod, PackedLinearMethod
from qregistry.loading import models
from qregistry.naming.names import Layer, classify, parts_of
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

_PADDLE_STACK = re.compile(r"\.0(\.\w+)\.stack$")
_FUSED_ON_DISK = ("phi3", "glm", "glm4")
_LIBRARY_MODELS = ("PreTrainedModel", "PretrainedModel", "ModelMixin")

State = Mapping[str, Tensor]


def is_a(model: Any, class_name: str) -> bool:
    return any(cls.__name__ == class_name for cls in type(model).__mro__)


def write_model(
    model: Any, to: Destination, format: str | None = None, state: State | None = None
) -> None:
    contents = read_model(model, state)
    if contents.matrices:
        protect_original(contents.folder, to)
    write(choose(contents, format), to)


def protect_original(folder: Path | None, to: Destination) -> None:
    """A quantized checkpoint may be saved over itself, but never over its float original."""
    if folder and not source.is_quantized(folder):
        to.protect(folder)


def source_folder(model: Any) -> Path | None:
    return getattr(getattr(model, "qregistry", None), "folder", None) or source.origin(model)


def read_model(model: Any, state: State | None = None) -> Contents:
    """`state` has the values to save, if they are not the model's own."""
    backend = backend_of(model)
    is_adapted = getattr(model, "_hf_peft_config_loaded", False)
    if is_a(model, "PeftModel") or (is_adapted and is_a(model, "PreTrainedModel")):
        with backend.without_adapters(model) as base:
            return replace(_read_model(base, backend, state), save_adapter=model.save_pretrained)
    return _read_model(model, backend, state)


def _read_model(model: Any, backend: Backend, state: State | None) -> Contents:
    applied = _applied(model, backend)
    if applied.shards:
        raise QuantizationError(
            "each rank holds only slices of this model; write it with qregistry quantize instead"
        )
    config = applied.config
    contents = Contents(
        _settings(model),
        cache=applied.cache,
        cache_scales=applied.cache_scales,
        runtime=config and config.runtime if applied.runtime is None else applied.runtime,
        preferred=config.name() if config else None,
        folder=source_folder(model),
    )
    modules = dict(backend.modules(model))
    layers = {_PADDLE_STACK.sub(r"\1", name): m for name, m in models.quantized_layers(model)}
    _check_modules(model, modules)
    floats = _floats(model, backend, layers, state)
    live = [*floats, *(f"{name}.weight" for name in layers)]
    is_loaded: Callable[[str], bool] = set(live).__contains__
    for name, snapshot in snapshots(model).items():  # layers that train under a recipe
        del floats[f"{name}.weight".lstrip(".")]
        layers[name], contents.preferred = snapshot, "modelopt"
        if classify(name) == "head":
            contents.change("tie_word_embeddings", False)
    names = {name: [name] for name in layers}
    own_floats = floats
    if is_transformers := is_a(model, "PreTrainedModel"):
        on_disk = pkgutil.resolve_name("qregistry_torch.transformers.saving:on_disk")
        floats, names, contents.tied, contents.stacked, is_loaded = on_disk(model, floats, layers)
    else:  # of tied tensors, the first stands for all
        firsts = {id(tensor): name for name, tensor in reversed(floats.items())}
        floats = {name: tensor for name, tensor in floats.items() if firsts[id(tensor)] == name}
    contents.folds = model_folds(modules, names, own_floats, floats)
    for name, tensor in floats.items():
        lazy = LazyTensor(
            backend.dtype(tensor), tuple(tensor.shape), partial(_read, backend, tensor)
        )
        owner, _, suffix = name.rpartition(".")
        flip = suffix == "weight" and backend.is_transposed(modules.get(owner))
        contents.tensors[name] = lazy.transposed() if flip and not is_transformers else lazy
    for name, layer in layers.items():
        _add(contents, layer, names[name])
    if is_a(model, "PretrainedModel"):
        _as_on_the_hub(contents, model, backend)
    if is_transformers or is_a(model, "PretrainedModel"):
        _describe(contents, model)
    for name, matrix in contents.matrices.items():
        contents.matrices[name] = _coarsest(matrix)
    source.add_unbuilt(contents, config, live, is_loaded)
    return contents


def _applied(model: Any, backend: Backend) -> models.QuantizationState:
    """The model's record, or else that of the first part of it that was quantized by itself."""
    for prefix, module in backend.modules(model):
        if applied := vars(module).get("qregistry"):
            scales = applied.cache_scales.items()
            return replace(
                applied, cache_scales={f"{prefix}.{n}".lstrip("."): s for n, s in scales}
            )
    return models.QuantizationState(None)


def _settings(model: Any) -> dict[str, Any]:
    if is_a(model, "ModelMixin"):
        settings = json.loads(model.to_json_string())
        return {key: value for key, value in settings.items() if key != "_name_or_path"}
    if is_a(model, "PreTrainedModel") or is_a(model, "PretrainedModel"):
        return json.loads(model.config.to_json_string())
    return {}


def _describe(contents: Contents, model: Any) -> None:
    """What a language model's config.json and generation_config.json must say of it now."""
    contents.settings.pop("torch_dtype", None)
    contents.change("dtype", contents.dtype())
    contents.settings["architectures"] = [type(model).__name__]
    if generation := getattr(model, "generation_config", None):
        contents.documents["generation_config.json"] = json.loads(generation.to_json_string())


def _check_modules(model: Any, modules: dict[str, Any]) -> None:
    is_library_model = any(is_a(model, name) for name in _LIBRARY_MODELS)
    for name, module in modules.items():
        method = getattr(module, "quant_method", None)
        if isinstance(method, LinearMethod) and not isinstance(method, PackedLinearMethod):
            raise QuantizationError(
                f"{name} runs {type(method).__name__}, whose buffers no format describes; "
                "save the model's state dict instead"
            )
        if is_library_model and is_a(module, "BaseTunerLayer"):
            raise QuantizationError(
                f"{name} holds an adapter, which {type(model).__name__} cannot load from a "
                "checkpoint; save the adapter by itself, and unload it to save the model"
            )


def _floats(
    model: Any, backend: Backend, layers: dict[str, Any], given: State | None
) -> dict[str, Tensor]:
    state = backend.state(model)
    packed = {id(buffer) for layer in layers.values() for buffer in layer._buffers.values()}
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
    return backend.array(tensor.detach().cpu())


def _add(contents: Contents, module: Any, names: list[str]) -> None:
    """`names` are the layer's on disk: two for a stack that fuses gate and up, else one."""
    method = module.quant_method
    layout = method.layout
    for expert in range(layout.experts) or [None]:
        each = names
        if expert is not None:
            each = [f".{expert}.".join(name.rsplit(".", 1)).lstrip(".") for name in names]
        kind = "embedding" if is_a(module, "Embedding") else classify(each[0], "linear")
        layer = Layer(each[0], kind, (layout.n, layout.k))
        contents.matrices[each[0]] = Matrix(
            layer, layout.scheme, partial(method.weight, module, expert)
        )
        if len(each) > 1:
            unfuse(contents, each[0], each)


def _as_on_the_hub(contents: Contents, model: Any, backend: Backend) -> None:
    """paddleformers fuses projections that its checkpoints, and transformers', keep apart."""
    if contents.setting("model_type") not in _FUSED_ON_DISK:
        for name in filter(parts_of, layer_names(contents)):
            unfuse(contents, name, order=backend.row_order(model, name))
    contents.rename(lambda name: re.sub(r"^ernie\.", "model.", name))
    contents.rename(lambda name: name.replace("gate.moe_statics", "moe_statics"))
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

    return Matrix(matrix.layer, scheme, read)
