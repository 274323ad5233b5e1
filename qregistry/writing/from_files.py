"""The contents of a checkpoint, with what its plan quantizes."""

import json
import os
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np

from qregistry.backend import get_backend
from qregistry.base.errors import QuantizationError, error_context, require
from qregistry.checkpoint import Header
from qregistry.kernels.devices import find_device
from qregistry.kernels.quantizing import loops_for
from qregistry.layers.packed import array_on
from qregistry.loading import Plan
from qregistry.loading.folds import read_folds
from qregistry.loading.weights import Place, PlannedWeight
from qregistry.naming.names import fused_name, parts_of
from qregistry.numerics.quantizers import quantize_weight
from qregistry.numerics.weight import QuantizedWeight

from .contents import Contents, LazyTensor, Matrix
from .fusion import interleave_experts, unfuse


def placer(device: str | None) -> Place:
    """Moves arrays to the GPU that is to work on them, if there is one: by torch, or else CuPy."""
    found = find_device(device)
    if found.type != "cuda":
        return np.asarray
    index = found.index if ":" in (device or "") else int(os.environ.get("LOCAL_RANK", 0))
    if find_spec("torch") and (backend := get_backend("torch")).has_gpu():
        return partial(array_on, backend.on_device(f"cuda:{index}"), backend=backend)
    if not find_spec("cupy"):
        if device in (None, "auto"):
            return np.asarray
        raise QuantizationError(
            f"quantizing on {device} needs a CUDA build of torch, or CuPy; or pass --device cpu"
        )
    cupy = require("cupy", "cuda")
    cupy.cuda.Device(index).use()
    return lambda a: cupy.asarray(a.astype(np.float32) if a.dtype.name == "bfloat16" else a)


def read_plan(plan: Plan, place: Place = np.asarray) -> Contents:
    checkpoint, config = plan.checkpoint, plan.config
    entries = {name: entry for name, entry in plan.entries.items() if entry.scheme}
    stored = next((entry.format.name for entry in entries.values() if entry.format), None)
    contents = Contents(
        dict(checkpoint.config),
        cache=plan.cache,
        cache_scales=plan.cache_scales,
        folds=read_folds(checkpoint),
        runtime=config and config.runtime,
        preferred=stored or (config.name() if config else None),
        folder=checkpoint.folder,
        stored_adapter=True,
        stamp=_stamp(plan),
    )
    heads = [entry for entry in entries.values() if entry.tied_to]
    for name, entry in entries.items():
        assert entry.scheme is not None
        if not entry.tied_to:
            tied = tuple(head.layer for head in heads if head.tied_to == name)
            read = partial(entry.weight, place)
            contents.matrices[name] = Matrix(entry.layer, entry.scheme, read, tied)
    _settle_stacks(contents, plan)
    _add_floats(contents, plan, entries)
    _share_amax(contents, entries, place)
    _untie(contents, plan)
    if contents.family.interleaving_markers:
        interleave_experts(contents)
    if not contents.has_interleaved_experts():
        for name in filter(parts_of, entries):
            if entries[name].module.stacked:
                unfuse(contents, name)
    return contents


def _settle_stacks(contents: Contents, plan: Plan) -> None:
    """Float stacks keep the source's order, where the model's class can tell which that is."""
    family = contents.family
    experts = [entry for entry in plan.entries.values() if entry.layer.is_expert]
    stacked = [entry for entry in experts if entry.module.stacked]
    one_by_one = [entry for entry in experts if entry.scheme or not entry.module.stacked]
    contents.stacked = any(family.stacks or entry.module.stacked for entry in one_by_one)
    is_square = any(entry.shape[0] == entry.shape[1] for entry in stacked)
    if family.transposed_stacks or (family.stacks and is_square):
        contents.transposed_stacks = family.transposed_stacks
    else:
        contents.transposed_stacks = any(entry.module.transposed_stack for entry in stacked)


def _stamp(plan: Plan) -> object:
    """The files, and all that says how to read them: their own block, and the flag."""
    checkpoint, config = plan.checkpoint, plan.config
    configs = [config.to_dict(), config.resolution.additions] if config else []
    options = json.dumps([checkpoint.quantization_block(), configs], sort_keys=True, default=str)
    files = [_identity(path) for path in checkpoint.weight_files]
    return (files, options) if files else None


def _identity(path: Path) -> tuple:
    status = path.stat()
    return str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _lazy(header: Header) -> LazyTensor:
    return LazyTensor(header.wide_dtype, header.shape, header.map_wide)


def _add_floats(contents: Contents, plan: Plan, entries: dict[str, PlannedWeight]) -> None:
    """A stack of experts that stays float is kept whole."""
    used = set()
    for name, module in plan.modules.items():
        entry = entries.get(name)
        for suffix, header in module.tensors.items():
            if entry and (suffix != "bias" if entry.format else suffix == "weight"):
                used.add(header.name)
                continue
            tensor = _lazy(plan.checkpoint.tensors[header.name])
            if module.stacked:
                flip = module.transposed_stack != contents.transposed_stacks
            else:
                flip = plan.paddle_layout and module.transposed
            flip = flip and suffix == "weight" and len(module.shape(suffix)) == 2
            contents.tensors[header.name] = tensor.transposed() if flip else tensor
    if partly := sorted(used & contents.tensors.keys()):
        raise QuantizationError(f"{partly[0]}: rules must treat a layer's experts alike")


def _untie(contents: Contents, plan: Plan) -> None:
    """A head and a token table that are stored apart stay so, once either is quantized."""
    size = contents.setting("vocab_size")
    ends = [each for each in plan.entries.values() if each.shape[0] == size and not each.tied_to]
    is_apart = {"head", "embedding"} <= {each.layer.kind for each in ends}
    if is_apart and any(each.scheme for each in ends if each.layer.kind in ("head", "embedding")):
        contents.change("tie_word_embeddings", False)


def _share_amax(contents: Contents, entries: dict[str, PlannedWeight], place: Place) -> None:
    """Without a search, second scales cannot be made equal later. So, as ModelOpt does, the
    layers that engines fuse are quantized as one."""
    sets: dict[tuple, list[PlannedWeight]] = {}
    for entry in entries.values():
        scheme = entry.scheme
        is_fp4 = scheme and scheme.weight.element == "e2m1" and scheme.weight.second_scale
        if scheme and is_fp4 and scheme.algorithm == "rtn" and not (entry.format or entry.tied_to):
            key = fused_name(entry.name), scheme, entry.shape[1]
            sets.setdefault(key, []).append(entry)

    def together(members: list[PlannedWeight]) -> QuantizedWeight:
        assert members[0].scheme is not None
        with error_context(", ".join(entry.name for entry in members)):
            whole = np.concatenate([entry.module.read_weight() for entry in members])
            weight = place(whole)
            return quantize_weight(weight, members[0].scheme, loops=loops_for(weight))

    def part(read: Callable[[], QuantizedWeight], rows: slice) -> QuantizedWeight:
        return contents.once(read).rows(rows)

    for members in sets.values():
        if len(members) < 2:
            continue
        read = partial(together, members)
        ends = accumulate((member.shape[0] for member in members), initial=0)
        for member, (start, stop) in zip(members, pairwise(ends), strict=True):
            own = partial(part, read, slice(start, stop))
            contents.matrices[member.name] = contents.matrices[member.name]._replace(read=own)
