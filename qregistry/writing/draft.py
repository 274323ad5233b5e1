"""A checkpoint in one format, before its values: every file's text and every tensor's header.

A draft is read back like any checkpoint before anything is written. A format holds a model only if
our own reader then finds each layer to be what it was.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from qregistry.base.errors import QuantizationError
from qregistry.config.resolution import resolve
from qregistry.formats.target import Block, CheckpointFormat, Inventory, Schemes, shape_of
from qregistry.loading import Plan
from qregistry.naming.names import Layer, classify
from qregistry.numerics.scheme import NVFP4, Scheme, Shape

from .contents import Contents, LazyTensor, natural_order, virtual_checkpoint
from .folds import unfolded
from .fusion import arranged
from .items import Item, dequantized_items, float_items, quantized_items


@dataclass
class Draft:
    format: str
    contents: Contents
    documents: dict[str, Any]
    items: list[Item]


def draft_float(contents: Contents, dtype: str | None) -> Draft:
    """In `dtype`, or else the model's own. What a model keeps in a wider type stays so."""
    contents = arranged(contents, for_paddle=False)
    own, tensors = contents.dtype(), contents.tensors
    dtype = dtype or own
    for key in {"dtype", "torch_dtype"} & contents.settings.keys():
        contents.change(key, dtype)
    tensors |= {name: t._replace(dtype=dtype) for name, t in tensors.items() if t.dtype == own}
    items = unfolded(float_items(tensors) + dequantized_items(contents, dtype), contents)
    return Draft("float", replace(contents, folds={}), {"config.json": contents.settings}, items)


def draft(contents: Contents, target: CheckpointFormat) -> Draft:
    """Raises the reason why the format cannot hold the model, if there is one."""
    contents = arranged(contents, target.transposes)
    _check_layers(contents, target)
    schemes = target.adapt({m.layer: m.scheme for m in contents.matrices.values()})
    floats, cache = _float_layers(contents), _cache_tensors(contents, target)
    cache_size = max((int(np.prod(tensor.shape)) for tensor in cache.values()), default=0)
    block = target.block(Inventory(schemes, floats, contents.cache, cache_size))
    block |= _our_keys(contents, block, schemes, target)
    if target.name == "compressed-tensors" and _embeds_text(contents):
        # transformers would decompress in a hook, which sentence-transformers' calls go past.
        block["dequantize"] = True
    settings, tensors = contents.settings | {"quantization_config": block}, contents.tensors
    if target.transposes:
        tensors = _for_paddle(contents, floats)
        if "torch_dtype" in settings:  # FastDeploy tells the layout by this key
            settings["dtype"] = settings.pop("torch_dtype")
    items = float_items(tensors | cache) + quantized_items(contents, target, schemes)
    checkpoint = virtual_checkpoint(settings, (header for item in items for header in item.headers))
    _compare(Plan(checkpoint, resolve(None, checkpoint)), contents, schemes, target)
    return Draft(
        target.name, contents, {"config.json": settings, **target.side_documents(block)}, items
    )


def _check_layers(contents: Contents, target: CheckpointFormat) -> None:
    if not (contents.matrices or target.cache_alone):
        raise QuantizationError("it describes weights, and only the KV cache is quantized")
    conv1d = set() if target.conv1d else contents.conv1d(contents.matrices)
    is_gpt_oss = contents.is_gpt_oss()
    for name, (layer, _, _) in contents.matrices.items():
        if layer.kind not in target.kinds:
            raise QuantizationError(f"it has no quantized {layer.kind}, such as {name}")
        if name in conv1d:
            raise QuantizationError(f"its readers know no quantized Conv1D, such as {name}")
        if target.for_engines and target.stacks != (is_gpt_oss and layer.is_expert):
            what = "only" if target.stacks else "no"
            raise QuantizationError(f"it holds {what} gpt-oss experts, and so not {name}")


def _embeds_text(contents: Contents) -> bool:
    """Whether it is a model of the kinds that sentence-transformers runs."""
    classes = contents.settings.get("architectures")
    name = str(classes[0]) if isinstance(classes, list) and classes else ""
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
    tied = {*contents.tied, *["lm_head"] * bool(contents.setting("vocab_size"))}
    names |= tied - contents.matrices.keys()
    layers = [Layer(name, classify(name)) for name in sorted(names, key=natural_order)]
    return [layer for layer in layers if layer.kind != "embedding"]


def _cache_tensors(contents: Contents, target: CheckpointFormat) -> dict[str, LazyTensor]:
    if contents.cache is None:
        return {}
    tensors, heads = {}, contents.setting("num_key_value_heads")
    for name, scales in contents.cache_scales.items():
        arrays = {k: np.asarray(a, np.float32) for k, a in vars(scales).items() if a is not None}
        for key, array in target.cache_tensors(arrays, contents.cache, heads or 1).items():
            tensors[f"{name}.{key}"] = LazyTensor("float32", array.shape, array.copy)
    return tensors


def _our_keys(
    contents: Contents, block: Block, schemes: Schemes, target: CheckpointFormat
) -> Block:
    """What qregistry reads in any block, and other programs pass over."""
    keys: Block = {"runtime": contents.runtime}
    if (cache := contents.cache) and not block.get("kv_cache_scheme"):
        keys["kv_cache_quant_type"] = cache.type
        keys |= {"is_channel_wise": cache.per_channel, "has_zero_point": cache.zero_point}
    if target.for_engines:
        keys["dynamic_fp4_inputs"] = any(scheme.input == NVFP4 for scheme in schemes.values())
    return {key: value for key, value in keys.items() if value}


def _for_paddle(contents: Contents, floats: list[Layer]) -> dict[str, LazyTensor]:
    tensors, done = dict(contents.tensors), contents.conv1d(layer.name for layer in floats)
    for layer in floats:
        if layer.name in tensors:
            raise QuantizationError(f"it has no stack of float experts, such as {layer.name}")
        if layer.name not in done and (tensor := tensors.get(f"{layer.name}.weight")):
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


def _compare(plan: Plan, contents: Contents, schemes: Schemes, target: CheckpointFormat) -> None:
    for layer, scheme in schemes.items():
        entry, shape = plan.entries.get(layer.name), shape_of(layer)
        found = entry and entry.scheme
        if not found or _meaning(found, shape) != _meaning(scheme, shape):
            read_as = "another rounding of it" if str(found) == str(scheme) else found
            raise QuantizationError(f"{layer.name} is {scheme}, and would be read as {read_as}")
    for name, entry in plan.entries.items():
        if entry.scheme and name not in contents.matrices:
            raise QuantizationError(f"{name} is float, and would be quantized when it is read")
    if plan.cache != contents.cache:
        raise QuantizationError(f"the KV cache is {contents.cache}, and would be {plan.cache}")
    if plan.paddle_layout != target.transposes:
        raise QuantizationError("the float weights would be read transposed")
