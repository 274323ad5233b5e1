"""A checkpoint in one format, before its values: every file's text and every tensor's header.

A draft is read back like any checkpoint before anything is written. A format holds a model only if
our own reader then finds each layer to be what it was.
"""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from qregistry.base.errors import QuantizationError
from qregistry.checkpoint.weights import GUARD
from qregistry.config.resolution import resolve
from qregistry.formats.checkpoint_format import (
    Block,
    CheckpointFormat,
    Inventory,
    Schemes,
    shape_of,
)
from qregistry.loading import Plan
from qregistry.naming.classes import model_types
from qregistry.naming.names import Layer, classify, in_language_model
from qregistry.numerics.scheme import NVFP4, Scheme, Shape

from .contents import Contents, LazyTensor, natural_order, virtual_checkpoint
from .folds import unfolded
from .fusion import arranged
from .items import TensorGroup, float_items, float_model_items, quantized_items
from .readers import TRANSFORMERS, Output, Verdict, dequantizes, fitted_to_transformers, verdicts
from .ties import untied


@dataclass
class Draft:
    format: str
    contents: Contents
    documents: dict[str, Any]
    items: list[TensorGroup]
    verdicts: dict[str, Verdict] = field(default_factory=dict)  # by reader, if any could apply


def draft_float(contents: Contents, dtype: str | None) -> Draft:
    """In `dtype`, or else the model's own. What a model keeps in a wider type stays so."""
    contents = arranged(contents, for_paddle=False)
    own = contents.dtype()
    dtype = dtype or own
    for key in {"dtype", "torch_dtype"} & contents.settings.keys():
        contents.change(key, dtype)
    tensors = contents.tensors
    tensors |= {name: t._replace(dtype=dtype) for name, t in tensors.items() if t.dtype == own}
    items = [_flattened(item, contents) for item in float_model_items(contents, dtype)]
    items = unfolded(items, contents)
    return Draft("float", replace(contents, folds={}), {"config.json": contents.settings}, items)


def _flattened(item: TensorGroup, contents: Contents) -> TensorGroup:
    """A stack as the bare matrix that some classes have instead, one expert below the other."""
    header = item.headers[0]
    own = next(filter(header.name.endswith, contents.family.flat_stacks), None)
    if not own or len(header.shape) != 3:
        return item
    transposed = contents.family.flat_stacks[own]
    rows, columns = header.shape[:0:-1] if transposed else header.shape[1:]
    return TensorGroup(
        [header._replace(shape=(header.shape[0] * rows, columns))],
        lambda: ((name, each.T if transposed else each) for name, each in item.make()),
    )


def draft(contents: Contents, format: CheckpointFormat) -> Draft:
    """Raises the reason why the format cannot hold the model, if there is one."""
    contents = arranged(contents, format.paddle_layout)
    if not format.shared_tables:
        contents = untied(contents)
    _check_layers(contents, format)
    schemes = format.adapt(contents.schemes())
    output = output_of(contents, format.name, schemes)
    schemes = fitted_to_transformers(output, contents.dtype())
    output = output._replace(schemes=schemes)
    floats = output.floats
    cache = _cache_tensors(contents, format)
    cache_size = max((math.prod(tensor.shape) for tensor in cache.values()), default=0)
    inventory = Inventory(schemes, floats, contents.cache, cache_size)
    block = format.block(inventory)
    block |= _our_keys(contents, block, schemes, format)
    if dequantizes(output):
        block["dequantize"] = True
    settings = format.settings(contents.settings) | {"quantization_config": block}
    tensors = contents.tensors
    if format.paddle_layout:
        tensors = _for_paddle(contents, floats)
    items = float_items(tensors | cache) + quantized_items(contents, format, schemes)
    checkpoint = virtual_checkpoint(settings, (header for item in items for header in item.headers))
    _compare(Plan(checkpoint, resolve(None, checkpoint)), contents, schemes, format)
    found = verdicts(output)
    if "model_type" in settings and (verdict := found.get(TRANSFORMERS.name)) and verdict.silent:
        settings["transformers_weights"] = f"{GUARD}: {verdict.reason}. qregistry.load reads them."
    documents = {"config.json": settings, **format.side_documents(block)}
    return Draft(format.name, contents, documents, items, found)


def output_of(contents: Contents, format: str, schemes: Schemes) -> Output:
    stacked = contents.stacked and not contents.has_interleaved_experts()
    types = quantized_types = model_types(contents.settings)
    if all(in_language_model(layer.name) for layer in schemes):
        towers = dict.fromkeys(("vision_config", "audio_config"))
        quantized_types = model_types(contents.settings | towers)
    return Output(
        format,
        schemes,
        _float_layers(contents),
        _architecture(contents),
        types,
        quantized_types,
        _embeds_text(contents),
        stacked,
    )


def _check_layers(contents: Contents, format: CheckpointFormat) -> None:
    if not (contents.matrices or format.cache_alone):
        raise QuantizationError("it describes weights, and only the KV cache is quantized")
    interleaved = contents.has_interleaved_experts()
    for name, matrix in contents.matrices.items():
        layer = matrix.layer
        if layer.kind not in format.kinds:
            raise QuantizationError(f"it has no quantized {layer.kind}, such as {name}")
        if not format.transposed_layers and contents.is_transposed(name):
            raise QuantizationError(f"its readers know no quantized Conv1D, such as {name}")
        if format.for_engines and format.interleaved_experts != (interleaved and layer.is_expert):
            what = "only" if format.interleaved_experts else "no"
            raise QuantizationError(f"it holds {what} interleaved experts, and so not {name}")


def _architecture(contents: Contents) -> str:
    classes = contents.settings.get("architectures")
    return str(classes[0]) if isinstance(classes, list) and classes else ""


def _embeds_text(contents: Contents) -> bool:
    """Whether it is a model of the kinds that sentence-transformers runs."""
    name = _architecture(contents)
    if name.endswith(("Model", "ForSequenceClassification", "ForMaskedLM")):
        return not name.endswith("LMHeadModel")
    return bool(contents.folder and (contents.folder / "modules.json").exists())


def _float_layers(contents: Contents) -> list[Layer]:
    names = {
        name.removesuffix(".weight")
        for name, tensor in contents.tensors.items()
        if (len(tensor.shape) == 2 and name.endswith(".weight"))
        or (len(tensor.shape) == 3 and classify(name) == "expert")
    }
    for own, usual in {**contents.family.stack_tensors(), **contents.family.bare_layers}.items():
        names |= {n.removesuffix(own) + usual for n in contents.tensors if n.endswith(own)}
    tied = {*contents.tied, "lm_head"} if contents.setting("vocab_size") else set(contents.tied)
    names |= tied - contents.matrices.keys()
    layers = [Layer(name, classify(name)) for name in sorted(names, key=natural_order)]
    return [layer for layer in layers if layer.kind != "embedding"]


def _cache_tensors(contents: Contents, format: CheckpointFormat) -> dict[str, LazyTensor]:
    if contents.cache is None:
        return {}
    tensors = {}
    heads = contents.setting("num_key_value_heads") or 1
    for name, scales in contents.cache_scales.items():
        arrays = {k: np.asarray(a, np.float32) for k, a in vars(scales).items() if a is not None}
        for key, array in format.cache_tensors(arrays, contents.cache, heads).items():
            tensors[f"{name}.{key}"] = LazyTensor("float32", array.shape, array.copy)
    return tensors


def _our_keys(
    contents: Contents, block: Block, schemes: Schemes, format: CheckpointFormat
) -> Block:
    """What qregistry reads in any block, and other programs pass over."""
    keys: Block = {"runtime": contents.runtime}
    if (cache := contents.cache) and not block.get("kv_cache_scheme"):
        keys["kv_cache_quant_type"] = cache.type
        keys |= {"is_channel_wise": cache.per_channel, "has_zero_point": cache.zero_point}
    if format.for_engines:
        keys["dynamic_fp4_inputs"] = any(scheme.input == NVFP4 for scheme in schemes.values())
    return {key: value for key, value in keys.items() if value}


def _for_paddle(contents: Contents, floats: list[Layer]) -> dict[str, LazyTensor]:
    tensors = dict(contents.tensors)
    for layer in floats:
        if layer.name in tensors:
            raise QuantizationError(f"it has no stack of float experts, such as {layer.name}")
        tensor = tensors.get(f"{layer.name}.weight")
        is_paddles = layer.leaf in contents.family.paddle_layers
        if tensor and not (is_paddles or contents.is_transposed(layer.name)):
            # A head whose first axis is as long as the vocabulary is taken to be a table.
            is_table = layer.kind == "head" and tensor.shape[1] == contents.setting("vocab_size")
            tensors[f"{layer.name}.weight"] = tensor if is_table else tensor.transposed()
    return tensors


def _meaning(scheme: Scheme, shape: Shape) -> tuple:
    """What a scheme computes, apart from how its scales were chosen."""
    weight = replace(scheme.weight, group=scheme.weight.group_shape(shape), fit="amax")
    inputs = scheme.input
    if inputs and (inputs.static or inputs.number.is_float) and inputs.fit == "range":
        inputs = replace(inputs, fit="amax")  # there, the two are the same
    return weight, inputs, scheme.column_scale, scheme.permuted, scheme.hadamard


def _compare(plan: Plan, contents: Contents, schemes: Schemes, format: CheckpointFormat) -> None:
    for layer, scheme in schemes.items():
        shape = shape_of(layer)
        found = plan.entries[layer.name].scheme if layer.name in plan.entries else None
        if not found or _meaning(found, shape) != _meaning(scheme, shape):
            read_as = "another rounding of it" if str(found) == str(scheme) else found
            raise QuantizationError(f"{layer.name} is {scheme}, and would be read as {read_as}")
    for name, planned in plan.entries.items():
        if planned.scheme and (planned.tied_to or name) not in contents.matrices:
            raise QuantizationError(f"{name} is float, and would be quantized when it is read")
    if plan.cache != contents.cache:
        raise QuantizationError(f"the KV cache is {contents.cache}, and would be {plan.cache}")
    if plan.paddle_layout != format.paddle_layout:
        raise QuantizationError("the float weights would be read transposed")
