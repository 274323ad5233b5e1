"""A checkpoint's tensors grouped by module, with stacked experts taken apart."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field

import numpy as np

from qregistry.base.arrays import FLOATS
from qregistry.naming.families import Family, family_of
from qregistry.naming.names import in_language_model
from qregistry.numerics.scheme import Shape

from .folder import Checkpoint
from .signatures import quantized_suffixes
from .stacks import (
    Tensors,
    deinterleaved,
    find_stacks,
    halves,
    has_two_scales,
    is_transposed,
    unstacked,
)

_NUMBER_LAST = re.compile(r"(?<=\bexperts)(\.\w+_proj)(\.\d+)$")  # as ModelOpt once named them
_TOWER = re.compile(r".*?\.(?=\d+\.)")  # what the names of numbered blocks start with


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
    stacks = find_stacks(checkpoint)
    in_stacks = {header.name for tensors in stacks.values() for header in tensors.values()}
    dotted = tuple(f".{suffix}" for suffix in quantized_suffixes() if "." in suffix)
    bare = tuple(family.bare_layers)
    modules: dict[str, StoredModule] = defaultdict(StoredModule)
    for name, header in checkpoint.tensors.items():
        if name.endswith(bare):
            own = next(filter(name.endswith, bare))
            layer = name.removesuffix(own) + family.bare_layers[own]
            modules[layer] = StoredModule({"weight": header}, transposed=True)
        elif name not in in_stacks:
            owner, _, suffix = name.rpartition(".")
            if name.endswith(dotted):
                suffix = next(each[1:] for each in dotted if name.endswith(each))
                owner = name.removesuffix(f".{suffix}")
            modules[_NUMBER_LAST.sub(r"\2\1", owner)].tensors[suffix] = header
    for name, tensors in stacks.items():
        _add_experts(modules, name, tensors, is_transposed(name, stacks, checkpoint), family)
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
    # transformers saves fused scales beside separate weights.
    is_halved = has_two_scales(tensors) if has_weights else f"{parent}.0.gate_proj" in modules
    is_halved &= leaf == "gate_up_proj"
    is_interleaved = any(
        own in header.name for own in family.interleaved_stacks for header in tensors.values()
    )
    is_interleaved |= is_halved and has_weights and bool(family.interleaving_markers)
    for expert, own in enumerate(unstacked(tensors, transposed and not is_float)):
        for suffix, tensor in (deinterleaved(own) if is_interleaved else own).items():
            for part, piece in (halves(tensor) if is_halved else {leaf: tensor}).items():
                module = modules[f"{parent}.{expert}.{part}"]
                module.tensors[suffix] = piece
                if has_weights:
                    module.stacked = True
                    module.transposed_stack = transposed and not family.flat_stacks
                    module.transposed = transposed and is_float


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
