"""A checkpoint's tensors grouped by module, with stacked experts taken apart."""

import re
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from qregistry.base.arrays import FLOATS
from qregistry.base.errors import QuantizationError
from qregistry.naming.families import family_of
from qregistry.naming.names import in_language_model
from qregistry.numerics.scheme import Shape

from .folder import MAX_TENSORS, Checkpoint
from .headers import Header

_STACK = re.compile(r"(.*\bexperts)\.((?:gate_up|gate|up|down)_proj)(?:[._](\w+))?")


@dataclass
class StoredModule:
    """`tensors` are keyed by suffix. A `transposed` float weight is stored as [in, out]."""

    tensors: dict[str, Header] = field(default_factory=dict)
    transposed: bool = False

    @property
    def weight_shape(self) -> Shape | None:
        """(outputs, inputs), if it has a plain matrix."""
        weight = self.tensors.get("weight")
        if weight is None or len(weight.shape) != 2:
            return None
        rows, columns = weight.shape
        return (columns, rows) if self.transposed else (rows, columns)

    def read_weight(self) -> np.ndarray:
        weight = self.tensors["weight"].read()
        return weight.T if self.transposed else weight


def group_modules(checkpoint: Checkpoint) -> dict[str, StoredModule]:
    """Expert e of a stack `experts.down_proj` appears as the module `experts.e.down_proj`."""
    modules: dict[str, StoredModule] = defaultdict(StoredModule)
    stacks: list[tuple[str, str, str, Header]] = []
    family = family_of(checkpoint.config)
    for name, header in checkpoint.tensors.items():
        if (
            not family.fixed_stacks
            and "experts." in name
            and len(header.shape) > 1
            and (stack := _STACK.fullmatch(name))
        ):
            stacks.append((stack[1], stack[2], stack[3] or "weight", header))
        else:
            owner, _, suffix = name.rpartition(".")
            modules[owner].tensors[suffix] = header
    if sum(stack[3].shape[0] for stack in stacks) > MAX_TENSORS:
        raise QuantizationError(f"more than the limit of {MAX_TENSORS:,} experts")
    shapes = {(parent, leaf): h.shape for parent, leaf, suffix, h in stacks if suffix == "weight"}
    for parent, leaf, suffix, header in stacks:
        fused, down = shapes.get((parent, "gate_up_proj")), shapes.get((parent, "down_proj"))
        transposed = bool(fused and down and fused[-1] == 2 * down[-2] and fused[-2] == down[-1])
        suffix = "weight_scale_inv" if suffix == "scale_inv" else suffix
        for e in range(header.shape[0]):
            pieces = {leaf: header.item(e)}
            if leaf == "gate_up_proj" and f"{parent}.{e}.gate_proj" in modules:
                # transformers saves fused scales beside separate weights.
                rows, *rest = pieces[leaf].shape
                halves = pieces[leaf]._replace(shape=(2, rows // 2, *rest))
                pieces = {"gate_proj": halves.item(0), "up_proj": halves.item(1)}
            for part, piece in pieces.items():
                module = modules[f"{parent}.{e}.{part}"]
                module.tensors[suffix], module.transposed = piece, transposed
    if family.transposed_layers:
        for name, module in modules.items():
            module.transposed = name.rpartition(".")[2] in family.transposed_layers
    return dict(modules)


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
