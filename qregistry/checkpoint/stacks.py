"""Tensors that hold a projection of all a layer's experts, and each expert's part of them."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import repeat

import numpy as np

from qregistry.base.arrays import FLOATS
from qregistry.base.errors import QuantizationError
from qregistry.naming.families import FLAT_STACKS, USUAL_STACKS, family_of
from qregistry.numerics.elements import E2M1, E4M3

from .folder import MAX_TENSORS, Checkpoint
from .headers import Header

# What follows the name of a stack that is a bare parameter, and the same for a linear layer.
STACK_SUFFIXES = {None: "weight", "scale2": "weight_scale_2"} | {
    suffix: f"weight_{suffix}" for suffix in ("scale", "scale_inv", "scale_2", "packed")
}

Tensors = dict[str, Header]  # by suffix


def find_stacks(checkpoint: Checkpoint) -> dict[str, Tensors]:
    """The tensors of each stack, by its usual name."""
    family = family_of(checkpoint.config)
    headers = _unflattened(checkpoint) if family.flat_stacks else checkpoint.tensors
    ends = {**USUAL_STACKS, **family.stacks}
    pattern = re.compile(rf"\b({'|'.join(map(re.escape, ends))})(?:[._](\w+))?$")
    found: dict[str, Tensors] = defaultdict(dict)
    stacks = {}
    for name, header in headers.items():
        if match := pattern.search(name):
            stack = name[: match.start()] + ends[match[1]]
            suffix = STACK_SUFFIXES.get(match[2], match[2])
            if twin := found[stack].get(suffix):
                raise QuantizationError(f"{twin.name} and {name} are both the {suffix} of {stack}")
            found[stack][suffix] = header
            # A family's own names also serve its dense layers. A stack of biases has two axes.
            if len(header.shape) > (1 if match[1] in USUAL_STACKS else 2):
                stacks[stack] = found[stack]
    if sum(map(_expert_count, stacks.values())) > MAX_TENSORS:
        raise QuantizationError(f"more than the limit of {MAX_TENSORS:,} experts")
    return stacks


def _unflattened(checkpoint: Checkpoint) -> dict[str, Header]:
    """Its tensors, with an axis of experts for those that have one expert below the other."""
    settings = checkpoint.setting("ffn_config")
    count = settings.get("moe_num_experts") if isinstance(settings, Mapping) else None
    headers = dict(checkpoint.tensors)
    for name, header in headers.items():
        if len(header.shape) == 2 and _flat_stack(name):
            rows, columns = header.shape
            if not isinstance(count, int) or count < 1 or rows % count:
                raise QuantizationError(
                    f"{name} has {rows} rows, but config.json's moe_num_experts is {count}"
                )
            headers[name] = header._replace(shape=(count, rows // count, columns))
    return headers


def _flat_stack(tensor: str) -> str | None:
    return next((own for own in FLAT_STACKS if own in tensor), None)


def _expert_count(tensors: Tensors) -> int:
    fullest = max(tensors.values(), key=lambda header: (len(header.shape), header.nbytes))
    return fullest.shape[0]


def is_transposed(name: str, stacks: Mapping[str, Tensors], checkpoint: Checkpoint) -> bool:
    """Whether a stack is [experts, in, out]. Its family says, unless shapes disprove that."""

    def weight(stack: str) -> Header | None:
        tensors = stacks.get(stack, {})
        header = tensors.get("weight") or tensors.get("weight_packed")
        return header if header and len(header.shape) == 3 else None

    parent, _, leaf = name.rpartition(".")
    own = weight(name)
    family = family_of(checkpoint.config)
    if own is None:  # its format has an order of its own, or the weights come one by one
        return False
    if family.sorted_experts:  # the shapes in its attention prove nothing
        return False
    if flat := _flat_stack(own.name):
        return FLAT_STACKS[flat]
    fused, down = weight(f"{parent}.gate_up_proj"), weight(f"{parent}.down_proj")
    if fused and down:
        # Either may be square, but these two axes are 2 * inner and inner as [out, in], and both
        # hidden as [in, out]. Packing along the inputs only widens the gap.
        return fused.shape[1] <= down.shape[2]
    is_hidden = [size == checkpoint.setting("hidden_size") for size in own.shape[1:]]
    if own.dtype in FLOATS and is_hidden.count(True) == 1:
        return is_hidden[1 if leaf == "down_proj" else 0]
    return family.transposed_stacks


def has_two_scales(tensors: Tensors) -> bool:
    """Whether each expert has two second scales: that of its gate, and that of up."""
    seconds = (tensors.get(suffix) for suffix in ("weight_scale_2", "weight_global_scale"))
    return any(header and header.shape[1:] == (2,) for header in seconds)


def unstacked(tensors: Tensors, transposed: bool) -> Iterator[Tensors]:
    """Each expert's tensors. Those of a `transposed` stack are read as [out, in]."""
    tensors = _as_in_modelopt(tensors)
    count = _expert_count(tensors)
    slices = [_slices(suffix, header, count) for suffix, header in tensors.items()]
    for own in zip(*slices, strict=True):
        if transposed:
            own = tuple(each.derived(np.transpose, each.shape[::-1]) for each in own)
        yield dict(zip(tensors, own, strict=True))


def _as_in_modelopt(tensors: Tensors) -> Tensors:
    """Inkling's NVFP4 repeats the weight's shape, and has its inputs' amax for their scale."""
    if "original_shape" not in tensors:
        return tensors
    tensors = {suffix: each for suffix, each in tensors.items() if suffix != "original_shape"}
    if amax := tensors.pop("input_amax", None):
        tensors["input_scale"] = amax.derived(
            lambda values: values.astype(np.float32) / (E2M1.max * E4M3.max), dtype="float32"
        )
    return tensors


def _slices(suffix: str, header: Header, count: int) -> Iterator[Header]:
    """Each expert's part of a tensor; or all of it, if it is one value or row for the stack."""
    is_shared_row = suffix == "pre_quant_scale" and len(header.shape) == 1
    if header.shape[:1] == (count,) and not is_shared_row:
        return map(header.item, range(count))
    if suffix in ("weight", "bias") or any(size > 1 for size in header.shape[:-1]):
        raise QuantizationError(
            f"{header.name} has the shape {list(header.shape)}, but its stack has {count} experts"
        )
    return repeat(header, count)


def deinterleaved(tensors: Tensors) -> Tensors:
    """An expert whose gate and up rows take turns, with the gate's first."""
    height = max(tensors.values(), key=lambda header: header.nbytes).shape[0]
    found = dict(tensors)
    for suffix, header in tensors.items():
        if header.shape[:1] == (height,) and suffix != "pre_quant_scale":
            found[suffix] = header.derived(lambda rows: np.concatenate([rows[::2], rows[1::2]]))
        elif len(header.shape) > 1 and header.shape[0] > 1:
            raise QuantizationError(
                f"{header.name} is not for single rows, and the rows of gate and up take turns"
            )
    return found


def halves(header: Header) -> dict[str, Header]:
    if math.prod(header.shape) == 1:
        return {"gate_proj": header, "up_proj": header}
    rows, *rest = header.shape
    if rows % 2:
        raise QuantizationError(f"{header.name} has {rows} rows, which gate and up cannot share")
    shape = rows // 2, *rest
    return {
        "gate_proj": header.derived(lambda whole: whole[: rows // 2], shape),
        "up_proj": header.derived(lambda whole: whole[rows // 2 :], shape),
    }
