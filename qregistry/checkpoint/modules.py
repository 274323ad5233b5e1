"""A checkpoint's tensors grouped by module, with stacked experts taken apart."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import repeat

import numpy as np

from qregistry.base.arrays import FLOATS
from qregistry.base.errors import QuantizationError
from qregistry.naming.families import FLAT_STACKS, USUAL_STACKS, Family, family_of
from qregistry.naming.names import in_language_model
from qregistry.numerics.scheme import Shape

from .folder import MAX_TENSORS, Checkpoint
from .headers import Header
from .signatures import quantized_suffixes

# What follows the name of a stack that is a bare parameter, and the same for a linear layer.
STACK_SUFFIXES = {None: "weight"} | {
    suffix: f"weight_{suffix}" for suffix in ("scale", "scale_inv", "packed")
}
_NUMBER_LAST = re.compile(r"(?<=\bexperts)(\.\w+_proj)(\.\d+)$")  # as ModelOpt once named them
_TOWER = re.compile(r".*?\.(?=\d+\.)")  # what the names of numbered blocks start with

Tensors = dict[str, Header]  # by suffix


class _TransposedHeader(Header):
    """Reads as [out, in] the codes or scales of an expert that lie the other way round."""

    def read(self) -> np.ndarray:
        stored = Header(*self)._replace(shape=self.shape[::-1])
        return np.ascontiguousarray(stored.read().T)


@dataclass
class StoredModule:
    """One module's tensors.

    Attributes:
        transposed: Its float weight is stored as [in, out].
        stacked: It is an expert whose weight is a slice of a stack.
        transposed_stack: That stack, float or not, has three axes: [experts, in, out].
    """

    tensors: Tensors = field(default_factory=dict)
    transposed: bool = False
    stacked: bool = False
    transposed_stack: bool = False

    @property
    def weight_shape(self) -> Shape | None:
        """(outputs, inputs), if it has a plain matrix."""
        shape = self.shape("weight") if "weight" in self.tensors else ()
        return (shape[0], shape[1]) if len(shape) == 2 else None

    def shape(self, suffix: str) -> tuple[int, ...]:
        shape = self.tensors[suffix].shape
        return shape[::-1] if self.transposed and suffix == "weight" else shape

    def read(self, suffix: str) -> np.ndarray:
        return self.read_weight() if suffix == "weight" else self.tensors[suffix].read_wide()

    def read_weight(self) -> np.ndarray:
        weight = self.tensors["weight"].read_wide()
        return weight.T if self.transposed else weight


def group_modules(checkpoint: Checkpoint) -> dict[str, StoredModule]:
    """Expert e of a stack `experts.down_proj` appears as the module `experts.e.down_proj`."""
    family = family_of(checkpoint.config)
    headers = _unflattened(checkpoint) if family.flat_stacks else checkpoint.tensors
    stacks = _find_stacks(headers, {**USUAL_STACKS, **family.stacks})
    in_stacks = {header.name for tensors in stacks.values() for header in tensors.values()}
    dotted = tuple(f".{suffix}" for suffix in quantized_suffixes() if "." in suffix)
    modules: dict[str, StoredModule] = defaultdict(StoredModule)
    for name, header in checkpoint.tensors.items():
        if name not in in_stacks:
            owner, _, suffix = name.rpartition(".")
            if name.endswith(dotted):
                suffix = next(each[1:] for each in dotted if name.endswith(each))
                owner = name.removesuffix(f".{suffix}")
            modules[_NUMBER_LAST.sub(r"\2\1", owner)].tensors[suffix] = header
    if sum(map(_expert_count, stacks.values())) > MAX_TENSORS:
        raise QuantizationError(f"more than the limit of {MAX_TENSORS:,} experts")
    for name, tensors in stacks.items():
        _add_experts(modules, name, tensors, _is_transposed(name, stacks, checkpoint), family)
    for name, module in modules.items() if family.transposed_layers else ():
        module.transposed |= name.rpartition(".")[2] in family.transposed_layers
    if family.extra_tensors:
        _move_extra_tensors(modules, family.extra_tensors)
    return dict(modules)


def _move_extra_tensors(modules: dict[str, StoredModule], extras: tuple[str, ...]) -> None:
    """From each quantized layer, whose tensors are all its format's, to the module around it."""
    quantized = quantized_suffixes()
    for name, module in list(modules.items()):
        if not quantized.isdisjoint(module.tensors):
            parent, _, leaf = name.rpartition(".")
            for suffix in module.tensors.keys() & extras:
                modules[parent].tensors[f"{leaf}.{suffix}"] = module.tensors.pop(suffix)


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


def _find_stacks(headers: Mapping[str, Header], ends: Mapping[str, str]) -> dict[str, Tensors]:
    """The tensors of each stack, by its usual name."""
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
    return stacks


def _expert_count(tensors: Tensors) -> int:
    fullest = max(tensors.values(), key=lambda header: (len(header.shape), header.nbytes))
    return fullest.shape[0]


def _is_transposed(name: str, stacks: Mapping[str, Tensors], checkpoint: Checkpoint) -> bool:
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


def _add_experts(
    modules: dict[str, StoredModule],
    stack: str,
    tensors: Tensors,
    transposed: bool,
    family: Family,
) -> None:
    parent, _, leaf = stack.rpartition(".")
    has_weights = any(len(h.shape) > 2 and "scale" not in suffix for suffix, h in tensors.items())
    is_float = "weight" in tensors and tensors["weight"].dtype in (*FLOATS, "float64")
    if has_weights:
        is_halved = _has_two_scales(tensors) and not (transposed or family.interleaving_markers)
    else:  # transformers saves fused scales beside separate weights
        is_halved = f"{parent}.0.gate_proj" in modules
    is_halved &= leaf == "gate_up_proj"
    for expert, own in enumerate(unstacked(tensors, transposed and not is_float)):
        for suffix, tensor in own.items():
            for part, piece in (_halves(tensor) if is_halved else {leaf: tensor}).items():
                module = modules[f"{parent}.{expert}.{part}"]
                module.tensors[suffix] = piece
                if has_weights:
                    module.stacked = True
                    module.transposed_stack = transposed and not family.flat_stacks
                    module.transposed = transposed and is_float


def _has_two_scales(tensors: Tensors) -> bool:
    """Whether each expert has two second scales: that of its gate, and that of up."""
    seconds = (tensors.get(suffix) for suffix in ("weight_scale_2", "weight_global_scale"))
    return any(header and header.shape[1:] == (2,) for header in seconds)


def unstacked(tensors: Tensors, transposed: bool) -> Iterator[Tensors]:
    """Each expert's tensors. Those of a `transposed` stack are read as [out, in]."""
    count = _expert_count(tensors)
    slices = [_slices(suffix, header, count) for suffix, header in tensors.items()]
    for own in zip(*slices, strict=True):
        if transposed:
            own = tuple(_TransposedHeader(*each._replace(shape=each.shape[::-1])) for each in own)
        yield dict(zip(tensors, own, strict=True))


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


def _halves(header: Header) -> dict[str, Header]:
    if math.prod(header.shape) == 1:
        return {"gate_proj": header, "up_proj": header}
    rows, *rest = header.shape
    if rows % 2:
        raise QuantizationError(f"{header.name} has {rows} rows, which gate and up cannot share")
    halves = header._replace(shape=(2, rows // 2, *rest))
    return {"gate_proj": halves.item(0), "up_proj": halves.item(1)}


def has_paddle_layout(checkpoint: Checkpoint) -> bool:
    """Whether linear weights are [in, out]. The shapes decide; config.json's keys cannot."""
    hidden, tensors = checkpoint.setting("hidden_size"), checkpoint.tensors
    names = filter(in_language_model, tensors)  # a vision tower's inner width may equal `hidden`
    towers = Counter(match[0] for match in map(_TOWER.match, names) if match)
    blocks = max(towers, key=towers.__getitem__, default="")  # a connector's widths may be any
    votes = [
        header.shape[1] == hidden
        for name, header in tensors.items()
        if name.endswith(("down_proj.weight", "linear2.weight"))
        and "experts.down" not in name
        and name.startswith(blocks)
        and in_language_model(name)
        and header.dtype in FLOATS
        and len(header.shape) == 2
        and header.shape.count(hidden) == 1
    ]
    if votes:
        return votes.count(True) > votes.count(False)
    pickled = bool(tensors) and any(file.suffix == ".pdparams" for file in checkpoint.weight_files)
    return pickled or any(name.endswith(".quant_weight") for name in tensors)
