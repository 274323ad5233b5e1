"""A checkpoint's tensors grouped by module, with stacked experts taken apart."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from qregistry.base.arrays import FLOATS
from qregistry.base.errors import QuantizationError
from qregistry.naming.families import family_of
from qregistry.naming.names import in_language_model
from qregistry.numerics.scheme import Shape

from .folder import MAX_TENSORS, Checkpoint
from .headers import Header

_STACK_SUFFIXES = {None: "weight", "scale_inv": "weight_scale_inv"}


@dataclass
class StoredModule:
    """`tensors` are keyed by suffix. A `transposed` float weight is stored as [in, out]."""

    tensors: dict[str, Header] = field(default_factory=dict)
    transposed: bool = False

    @property
    def weight_shape(self) -> Shape | None:
        """(outputs, inputs), if it has a plain matrix."""
        shape = self.shape("weight") if "weight" in self.tensors else ()
        return (shape[0], shape[1]) if len(shape) == 2 else None

    def shape(self, suffix: str) -> tuple[int, ...]:
        shape = self.tensors[suffix].shape
        return shape[::-1] if self.transposed and suffix == "weight" else shape

    def read(self, suffix: str) -> np.ndarray:
        return self.read_weight() if suffix == "weight" else self.tensors[suffix].read()

    def read_weight(self) -> np.ndarray:
        weight = self.tensors["weight"].read()
        return weight.T if self.transposed else weight


class _Stack(NamedTuple):
    """Expert e of it is the tensor `suffix` of the module `<parent>.<e>.<leaf>`."""

    parent: str
    leaf: str
    suffix: str


def group_modules(checkpoint: Checkpoint) -> dict[str, StoredModule]:
    """Expert e of a stack `experts.down_proj` appears as the module `experts.e.down_proj`."""
    family = family_of(checkpoint.config)
    ends = "|".join(map(re.escape, family.stacks))
    stack_name = re.compile(rf"({ends})(?:[._](\w+))?$")
    modules: dict[str, StoredModule] = defaultdict(StoredModule)
    stacks: dict[_Stack, Header] = {}
    for name, header in checkpoint.tensors.items():
        match = stack_name.search(name) if ends and len(header.shape) > 1 else None
        if match and name[: match.start()][-1:] in ("", "."):
            parent = f"{name[: match.start()]}experts"
            suffix = _STACK_SUFFIXES.get(match[2], match[2])
            stacks[_Stack(parent, family.stacks[match[1]], suffix)] = header
        else:
            owner, _, suffix = name.rpartition(".")
            modules[owner].tensors[suffix] = header
    _add_experts(modules, stacks)
    for name, module in modules.items() if family.transposed_layers else ():
        module.transposed |= name.rpartition(".")[2] in family.transposed_layers
    return dict(modules)


def _add_experts(modules: dict[str, StoredModule], stacks: Mapping[_Stack, Header]) -> None:
    if sum(header.shape[0] for header in stacks.values()) > MAX_TENSORS:
        raise QuantizationError(f"more than the limit of {MAX_TENSORS:,} experts")
    for (parent, leaf, suffix), header in stacks.items():
        fused = stacks.get(_Stack(parent, "gate_up_proj", "weight"))
        down = stacks.get(_Stack(parent, "down_proj", "weight"))
        transposed = False
        if fused and down:  # as [in, out], they are [hidden, 2 * inner] and [inner, hidden]
            transposed = fused.shape[-2:] == (down.shape[-1], 2 * down.shape[-2])
        for expert in range(header.shape[0]):
            parts = {leaf: header.item(expert)}
            if leaf == "gate_up_proj" and f"{parent}.{expert}.gate_proj" in modules:
                # transformers saves fused scales beside separate weights.
                rows, *rest = parts[leaf].shape
                halves = parts[leaf]._replace(shape=(2, rows // 2, *rest))
                parts = {"gate_proj": halves.item(0), "up_proj": halves.item(1)}
            for part, tensor in parts.items():
                module = modules[f"{parent}.{expert}.{part}"]
                module.tensors[suffix] = tensor
                module.transposed = transposed


def has_paddle_layout(checkpoint: Checkpoint) -> bool:
    """Whether linear weights are [in, out]. The shapes decide; config.json's keys cannot."""
    hidden, tensors = checkpoint.setting("hidden_size"), checkpoint.tensors
    votes = [
        header.shape[1] == hidden
        for name, header in tensors.items()
        if name.endswith(("down_proj.weight", "linear2.weight"))
        and "experts.down" not in name
        and in_language_model(name)  # a vision tower's inner width may equal `hidden`
        and header.dtype in FLOATS
        and len(header.shape) == 2
        and header.shape.count(hidden) == 1
    ]
    if votes:
        return votes.count(True) > votes.count(False)
    pickled = bool(tensors) and any(file.suffix == ".pdparams" for file in checkpoint.weight_files)
    return pickled or any(name.endswith(".quant_weight") for name in tensors)
