"""The contents of a live model of either backend."""

import json
import pkgutil
import re
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from .. import models
from ..arrays import Tensor, to_numpy
from ..backend import Backend, backend_of
from ..checkpoint import hub
from ..errors import QuantizationError
from ..linear import LinearMethod, PackedLinearMethod
from ..names import Layer, classify, parts_of
from ..scheme import TENSOR, Shape
from ..training.saving import snapshots
from ..weight import QuantizedWeight
from .contents import Contents, Lazy, Matrix
from .fusion import layer_names, unfuse

_PADDLE_STACK = re.compile(r"\.0(\.\w+)\.stack$")
_FUSED_ON_DISK = ("phi3", "glm", "glm4")


def is_a(model: Any, class_name: str) -> bool:
    return any(cls.__name__ == class_name for cls in type(model).__mro__)


def read_model(model: Any) -> Contents:
    backend = backend_of(model)
    applied = getattr(model, "qregistry", None) or models.Applied(None)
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
        folder=applied.folder or _origin(model),
    )
    modules = dict(backend.modules(model))
    layers = {_PADDLE_STACK.sub(r"\1", name): m for name, m in models.quantized_layers(model)}
    floats = _floats(model, backend, modules, layers)
    for name, snapshot in snapshots(model).items():  # layers that train under a recipe
        del floats[f"{name}.weight".lstrip(".")]
        layers[name], contents.preferred = snapshot, "modelopt"
        if classify(name) == "head":
            contents.change("tie_word_embeddings", False)
    names = {name: [name] for name in layers}
    if is_transformers := is_a(model, "PreTrainedModel"):
        on_disk = pkgutil.resolve_name("qregistry_torch.saving:on_disk")
        floats, names, contents.tied, contents.stacked = on_disk(model, floats, layers)
    else:  # of tied tensors, the first stands for all
        firsts = {id(tensor): name for name, tensor in reversed(floats.items())}
        floats = {name: tensor for name, tensor in floats.items() if firsts[id(tensor)] == name}
    for name, tensor in floats.items():
        lazy = Lazy(backend.dtype(tensor), tuple(tensor.shape), partial(_read, backend, tensor))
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
    return contents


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


def _origin(model: Any) -> Path | None:
    """The folder of a model that its own library loaded."""
    name = str(getattr(model, "name_or_path", None) or "")
    if name and Path(name).is_dir():
        return Path(name)
    with suppress(QuantizationError):
        revision = getattr(getattr(model, "config", None), "_commit_hash", None)
        if hub.is_hub_id(name):
            return hub.download(name, False, revision=revision, local_files_only=True)
    return None


def _floats(
    model: Any, backend: Backend, modules: dict[str, Any], layers: dict[str, Any]
) -> dict[str, Tensor]:
    for name, module in modules.items():
        method = getattr(module, "quant_method", None)
        if isinstance(method, LinearMethod) and not isinstance(method, PackedLinearMethod):
            raise QuantizationError(
                f"{name} runs {type(method).__name__}, whose buffers no format describes; "
                "save the model's state dict instead"
            )
    state = backend.state(model)
    if absent := [name for name, t in state.items() if backend.device(t).type == "meta"]:
        raise QuantizationError(f"{absent[0]} is offloaded or has no values; load the whole model")
    packed = {id(buffer) for layer in layers.values() for buffer in layer._buffers.values()}
    return {name: tensor for name, tensor in state.items() if id(tensor) not in packed}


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
