"""A checkpoint before its values: every file's text and every tensor's header.

An outline is read back like any checkpoint, before anything is written. A format holds a model
only if our own reader then finds each layer to be what it was.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..arrays import FLOATS, to_numpy
from ..checkpoint import Checkpoint, Header
from ..checkpoint.modules import group_modules
from ..errors import QuantizationError, about, unknown, warn
from ..formats.compressed_tensors import CompressedTensorsTarget
from ..formats.fastdeploy import FastDeployTarget
from ..formats.fp8 import FP8Target
from ..formats.gptq import AWQTarget, GPTQTarget
from ..formats.modelopt import ModelOptTarget
from ..formats.mxfp4 import MXFP4Target
from ..formats.native import NativeTarget
from ..formats.target import Block, Inventory, Schemes, Target, shape_of
from ..loading import Plan
from ..names import Layer, classify
from ..registry import fold
from ..resolution import resolve
from ..scheme import NVFP4, Scheme, Shape
from .contents import Contents, Lazy, Matrix, fused_by_engines
from .fusion import arranged
from .restate import restate, share_second_scale

NATIVE, FLOAT = NativeTarget(), "float"
TARGETS: dict[str, Target] = {
    target.name: target
    for target in (
        CompressedTensorsTarget(),
        ModelOptTarget(),
        FP8Target(),
        MXFP4Target(),
        GPTQTarget(),
        AWQTarget(),
        FastDeployTarget(),
        NATIVE,
    )
}
FORMATS = (*TARGETS, FLOAT)
_GENERAL = ("compressed-tensors", "modelopt", "mxfp4")  # tried after a model's own format
_EXPERT = re.compile(r"(.*\bexperts)\.(\d+)\.(\w+)")

Arrays = Iterator[tuple[str, np.ndarray]]


class Item(NamedTuple):
    """Tensors that are made together. `make` gives a stack's values one expert at a time."""

    headers: list[Header]
    make: Callable[[], Arrays]


@dataclass
class Outline:
    format: str
    contents: Contents
    documents: dict[str, Any]
    items: list[Item]


def format_named(name: str) -> str:
    names = {fold(each): each for each in FORMATS}
    if not isinstance(name, str) or fold(name) not in names:
        raise unknown("format", name, FORMATS)
    return names[fold(name)]


def outline(contents: Contents, format: str | None, dtype: str | None = None) -> Outline:
    """In this format, or by default in the one that serving engines read. `dtype` is for float."""
    if format is None and not (contents.matrices or contents.cache):
        format = FLOAT
    if format and format_named(format) == FLOAT:
        return _in_float(arranged(contents, for_paddle=False), dtype)
    if not (contents.matrices or contents.cache):
        raise QuantizationError(f"nothing is quantized, so there is nothing to store as {format}")
    found = _in_format(contents, format_named(format)) if format else _by_default(contents)
    block = found.documents["config.json"]["quantization_config"]
    if block.get("dynamic_fp4_inputs"):
        warn(
            "NVFP4 inputs have no calibrated scale, so other programs will leave them in 16 bits; "
            "for W4A4 there, quantize with calibration"
        )
    return found


def _in_format(contents: Contents, name: str) -> Outline:
    try:
        return _draft(contents, TARGETS[name])
    except QuantizationError as error:
        able = [each for each in TARGETS if each != name and _holds(contents, each)]
        raise QuantizationError(
            f"the format {name} cannot hold this model: {error}. "
            f"These can: {', '.join([*able, FLOAT])}."
        ) from None


def _holds(contents: Contents, name: str) -> bool:
    try:
        return bool(_draft(contents, TARGETS[name]))
    except QuantizationError:
        return False


def _by_default(contents: Contents) -> Outline:
    own = [t.name for t in TARGETS.values() if contents.preferred in (t.name, *t.methods)]
    reasons = {}
    for name in dict.fromkeys([*own, *_GENERAL]):
        try:
            if TARGETS[name] is not NATIVE:
                return _draft(contents, TARGETS[name])
        except QuantizationError as error:
            reasons[name] = error
    found, first = _draft(contents, NATIVE), next(iter(reasons))
    able = [n for n in TARGETS if n not in (*reasons, NATIVE.name) and _holds(contents, n)]
    warn(
        f"this is saved in the format qregistry, which only qregistry reads. {first} cannot hold "
        f"it: {reasons[first]}." + f" You may ask for {' or '.join(able)}." * bool(able)
    )
    return found


def _draft(contents: Contents, target: Target) -> Outline:
    contents = arranged(contents, target.transposes)
    _check_layers(contents, target)
    schemes = target.adapt({m.layer: m.scheme for m in contents.matrices.values()})
    tensors = _for_paddle(contents) if target.transposes else dict(contents.tensors)
    cache_size = 0
    for name, scales in contents.cache_scales.items() if contents.cache else ():
        arrays = {k: np.asarray(a, np.float32) for k, a in vars(scales).items() if a is not None}
        cache_size = max(cache_size, *(array.size for array in arrays.values()))
        assert contents.cache is not None
        for key, array in target.cache_tensors(arrays, contents.cache).items():
            tensors[f"{name}.{key}"] = Lazy("float32", array.shape, array.copy)
    inventory = Inventory(schemes, _float_layers(contents), contents.cache, cache_size)
    if not schemes and target.name not in ("compressed-tensors", "fastdeploy", NATIVE.name):
        raise QuantizationError("it describes weights, and only the KV cache is quantized")
    block = target.block(inventory)
    block |= _our_keys(contents, block, schemes, target)
    settings = contents.settings | {"quantization_config": block}
    if target.transposes and "torch_dtype" in settings:  # FastDeploy tells layouts by this key
        settings["dtype"] = settings.pop("torch_dtype")
    items = _float_items(tensors) + _quantized_items(contents, target, schemes)
    _read_back(contents, settings, items, schemes)
    return Outline(
        target.name, contents, {"config.json": settings, **target.side_files(block)}, items
    )


def _check_layers(contents: Contents, target: Target) -> None:
    conv1d = set() if target.conv1d else _conv1d(contents, contents.matrices)
    for name, matrix in contents.matrices.items():
        interleaved = contents.is_gpt_oss and matrix.layer.is_expert
        if matrix.layer.kind not in target.kinds:
            raise QuantizationError(f"it has no quantized {matrix.layer.kind}, such as {name}")
        if name in conv1d or (interleaved and not target.gpt_oss):
            what = "gpt-oss experts" if interleaved else "Conv1D layers"
            raise QuantizationError(f"its readers know no quantized {what}, such as {name}")
        if target.name == "mxfp4" and not interleaved:
            raise QuantizationError(f"it is for gpt-oss's experts alone, not for {name}")


def _our_keys(contents: Contents, block: Block, schemes: Schemes, target: Target) -> Block:
    """What qregistry reads in any block, and other programs pass over."""
    keys: Block = {"runtime": contents.runtime} if contents.runtime else {}
    if contents.cache and not block.get("kv_cache_scheme"):
        keys["kv_cache_quant_type"] = contents.cache.type
        keys |= {"is_channel_wise": True} if contents.cache.per_channel else {}
        keys |= {"has_zero_point": True} if contents.cache.zero_point else {}
    if target is not NATIVE and any(scheme.input == NVFP4 for scheme in schemes.values()):
        keys["dynamic_fp4_inputs"] = True
    return keys


def _float_layers(contents: Contents) -> list[Layer]:
    names = [
        name.removesuffix(".weight")
        for name, tensor in contents.tensors.items()
        if (len(tensor.shape) == 2 and name.endswith(".weight"))
        or (len(tensor.shape) == 3 and classify(name) == "expert")
    ]
    names += [name for name in contents.tied if contents.settings and name not in contents.matrices]
    layers = [Layer(name, classify(name)) for name in sorted(set(names), key=natural)]
    return [layer for layer in layers if layer.kind != "embedding"]


def _conv1d(contents: Contents, names: Iterable[str]) -> set[str]:
    """Those layers whose float weight is [in, out] in a torch checkpoint."""
    headers = [Header(f"{name}.weight", "float32", (1, 1)) for name in names]
    modules = group_modules(_checkpoint(contents.settings, headers))
    return {name for name, module in modules.items() if module.transposed}


def _for_paddle(contents: Contents) -> dict[str, Lazy]:
    tensors, layers = dict(contents.tensors), _float_layers(contents)
    done = _conv1d(contents, (layer.name for layer in layers))
    for layer in layers:
        if layer.name in tensors:
            raise QuantizationError(f"it has no stack of float experts, such as {layer.name}")
        if layer.name not in done and (tensor := tensors.get(f"{layer.name}.weight")):
            # A head whose first axis is as long as the vocabulary is taken to be a table.
            is_table = layer.kind == "head" and tensor.shape[1] == contents.setting("vocab_size")
            tensors[f"{layer.name}.weight"] = tensor if is_table else tensor.transposed()
    return tensors


def _float_items(tensors: Mapping[str, Lazy]) -> list[Item]:
    def make(name: str) -> Arrays:
        yield name, tensors[name].read()

    return [Item([Header(n, t.dtype, t.shape)], partial(make, n)) for n, t in tensors.items()]


def _quantized_items(contents: Contents, target: Target, schemes: Schemes) -> list[Item]:
    def declare(matrix: Matrix) -> list[Header]:
        scheme = schemes[matrix.layer]
        tensors = target.format(scheme).tensors(scheme, shape_of(matrix.layer))
        return [Header(t.names[0], t.dtypes[0], t.shape) for t in tensors]

    def encode(matrices: list[Matrix]) -> Iterator[tuple[Matrix, dict[str, np.ndarray]]]:
        weights = [matrix.read().map(to_numpy) for matrix in matrices]
        if target is not NATIVE and matrices[0].scheme.weight == NVFP4:
            weights = share_second_scale(weights)
        for matrix, weight in zip(matrices, weights, strict=True):
            scheme = schemes[matrix.layer]
            with about(matrix.layer.name):
                arrays = target.format(scheme).write(restate(weight, scheme))
            yield matrix, arrays

    def make(matrices: list[Matrix]) -> Arrays:
        for matrix, arrays in encode(matrices):
            yield from ((_key(matrix.layer.name, suffix), a) for suffix, a in arrays.items())

    def make_stack(name: str, experts: list[Matrix]) -> Arrays:
        for _, arrays in (pair for matrix in experts for pair in encode([matrix])):
            yield from ((f"{name}_{suffix}", array) for suffix, array in arrays.items())

    if target.name == "mxfp4":
        return [
            Item(
                [
                    Header(f"{name}_{h.name}", h.dtype, (len(each), *h.shape))
                    for h in declare(each[0])
                ],
                partial(make_stack, name, each),
            )
            for name, each in _stacks(contents).items()
        ]
    sets: dict[tuple, list[Matrix]] = {}
    for matrix in contents.matrices.values():
        sets.setdefault((fused_by_engines(matrix.layer), matrix.scheme.weight), []).append(matrix)
    return [
        Item(
            [h._replace(name=_key(m.layer.name, h.name)) for m in each for h in declare(m)],
            partial(make, each),
        )
        for each in sets.values()
    ]


def _key(layer: str, suffix: str) -> str:
    return f"{layer}.{suffix}" if layer else suffix


def _stacks(contents: Contents) -> dict[str, list[Matrix]]:
    """gpt-oss's experts in order, by the name of their stack."""
    stacks: dict[str, list[Matrix]] = {}
    for name in sorted(contents.matrices, key=natural) if contents.is_gpt_oss else ():
        if match := _EXPERT.fullmatch(name):
            stacks.setdefault(f"{match[1]}.{match[3]}", []).append(contents.matrices[name])
    return stacks


def _in_float(contents: Contents, dtype: str | None) -> Outline:
    own = contents.setting("dtype") or contents.setting("torch_dtype")
    if own not in FLOATS:
        own = next((t.dtype for t in contents.tensors.values() if t.dtype in FLOATS), "float32")
    dtype = dtype or own
    for key in {"dtype", "torch_dtype"} & contents.settings.keys():
        contents.set(key, dtype)

    def converted(tensor: Lazy) -> Lazy:  # what a model keeps in a wider type stays so
        return tensor._replace(dtype=dtype) if tensor.dtype == own else tensor

    def decoded(matrix: Matrix) -> Lazy:
        return Lazy(dtype, shape_of(matrix.layer), lambda: to_numpy(matrix.read().effective()))

    def make_stack(name: str, experts: list[Matrix]) -> Arrays:
        return ((name, decoded(matrix).read().T) for matrix in experts)

    stacks, conv1d = _stacks(contents), _conv1d(contents, contents.matrices)
    stacked = {matrix.layer.name for experts in stacks.values() for matrix in experts}
    tensors = {name: converted(tensor) for name, tensor in contents.tensors.items()}
    for name, matrix in contents.matrices.items():
        if name not in stacked:
            tensor = decoded(matrix)
            tensors[_key(name, "weight")] = tensor.transposed() if name in conv1d else tensor
    items = _float_items(tensors)
    for name, experts in stacks.items():
        header = Header(name, dtype, (len(experts), *shape_of(experts[0].layer)[::-1]))
        items.append(Item([header], partial(make_stack, name, experts)))
    return Outline(FLOAT, contents, {"config.json": contents.settings}, items)


def natural(name: str) -> list[str]:
    """Sorts layer 2 before layer 10."""
    return [part.zfill(12) if part.isdecimal() else part for part in name.split(".")]


def _checkpoint(settings: Mapping[str, Any], headers: Iterable[Header]) -> Checkpoint:
    checkpoint = Checkpoint(settings)
    checkpoint.tensors = {header.name: header for header in headers}
    return checkpoint


def _meaning(scheme: Scheme, shape: Shape) -> tuple:
    """What a scheme computes, apart from how its scales were chosen."""
    weight = replace(scheme.weight, group=scheme.weight.group_shape(shape), fit="amax")
    inputs = scheme.input and replace(scheme.input, fit="amax")
    return weight, inputs, scheme.column_scale, scheme.permuted, scheme.hadamard


def _read_back(contents: Contents, settings: Block, items: list[Item], schemes: Schemes) -> None:
    checkpoint = _checkpoint(settings, (header for item in items for header in item.headers))
    plan = Plan(checkpoint, resolve(None, checkpoint))
    for layer, scheme in schemes.items():
        entry, shape = plan.entries.get(layer.name), shape_of(layer)
        found = entry and entry.scheme
        if not found or _meaning(found, shape) != _meaning(scheme, shape):
            raise QuantizationError(f"{layer.name} is {scheme}, and would be read as {found}")
    for name, entry in plan.entries.items():
        if entry.scheme and name not in contents.matrices:
            raise QuantizationError(f"{name} is float, and would be quantized when it is read")
    if plan.cache != contents.cache:
        raise QuantizationError(f"the KV cache is {contents.cache}, and would be {plan.cache}")
