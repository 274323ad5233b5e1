"""What there is to choose from, and the bytes of each choice. Only headers are read."""

import math
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from typing import NamedTuple

import numpy as np

from qregistry.base.errors import QuantizationError, QuantizationWarning
from qregistry.checkpoint import Checkpoint
from qregistry.checkpoint.headers import ITEM_SIZES
from qregistry.config.base import build_config
from qregistry.config.blocks import Block
from qregistry.config.resolution import resolve_quietly
from qregistry.formats import get_format
from qregistry.loading import Plan
from qregistry.loading.weights import PlannedWeight
from qregistry.naming.names import Layer, canonical, fused_name, parts_of
from qregistry.naming.rules import Rules
from qregistry.numerics.scheme import Scheme
from qregistry.writing.choice import NATIVE, choose
from qregistry.writing.contents import Contents, natural_order
from qregistry.writing.draft import Draft, draft
from qregistry.writing.from_files import read_plan
from qregistry.writing.output import file_bytes

from .target import SizeTarget

_EXPERTS = re.compile(r".*?\bexperts(?=\.)")


class Candidate(NamedTuple):
    """One way to store a layer. A group of -1 is the whole row."""

    bits: int
    group_size: int
    symmetric: bool

    def block(self) -> Block:
        method = {"quantization": f"wint{self.bits}"}
        if self.bits == 2:  # wint2 is FastDeploy's code for experts
            method = {"quantization": "weight_only", "algo": "weight_only_int2"}
        return {**method, "group_size": self.group_size, "symmetric": self.symmetric}

    def scheme(self) -> Scheme:
        scheme = build_config(self.block()).scheme(Layer(""))
        assert scheme is not None
        return scheme


CANDIDATES = [
    Candidate(*each) for each in product((2, 3, 4, 5, 6, 8), (32, 64, 128, -1), (False, True))
]
AS_FLOAT = len(CANDIDATES)  # the choice that leaves a unit as it is

Choices = Sequence[int]  # for each unit, an index into `CANDIDATES`, or `AS_FLOAT`


@dataclass
class Unit:
    """Matrices that share a scheme: the parts of a fused layer, or all of a block's experts."""

    name: str
    entries: list[PlannedWeight] = field(default_factory=list)

    @property
    def patterns(self) -> list[str]:
        return parts_of(self.name) or [self.name]

    @property
    def weights(self) -> int:
        return sum(math.prod(entry.shape) for entry in self.entries)


class Menu:
    """A float checkpoint's units. A target that none of their choices can meet is refused.

    Args:
        names: If given, only the units of these layers are quantized.
        saved: The float model as it would be saved, if that is known to differ.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        target: SizeTarget,
        names: Sequence[str] | None = None,
        saved: Checkpoint | None = None,
    ) -> None:
        self.checkpoint = saved or checkpoint
        self.target = target
        plan = Plan(checkpoint, None)
        self._all = _units(plan)
        self._finder = Rules({each: unit for unit in self._all for each in unit.patterns})
        wanted = {id(self.unit_of(name)) for name in names or ()}
        self.units = [unit for unit in self._all if names is None or id(unit) in wanted]
        if not self.units:
            raise QuantizationError("the model has no float layer that can be quantized")
        copies = {f"{entry.name}.weight" for entry in plan.entries.values() if entry.tied_to}
        shapes = (header.shape for name, header in checkpoint.tensors.items() if name not in copies)
        self.parameters = sum(map(math.prod, shapes))
        self.limit = target.limit(self.parameters)
        self._check_possible()

    def unit_of(self, name: str) -> Unit | None:
        """The unit whose rule would decide a layer, under any of its spellings."""
        pattern = self._finder.match(name)
        return None if pattern is None else self._finder.values[pattern]

    def rules(self, choices: Choices) -> Block:
        chosen = {unit.name: choice for unit, choice in zip(self.units, choices, strict=True)}
        rules: dict[str, object] = {}
        for unit in self._all:
            choice = chosen.get(unit.name, AS_FLOAT)
            value = "skip" if choice == AS_FLOAT else CANDIDATES[choice].block()
            rules |= dict.fromkeys(unit.patterns, value)
        return {"quantization": "mix_quant", "rules": rules}

    def plan(self, choices: Choices) -> Plan:
        return Plan(self.checkpoint, resolve_quietly(self.rules(choices), self.checkpoint))

    def file_bytes(self, choices: Choices) -> int:
        """Exactly what would be written. It is an error if the format cannot hold the mix."""
        with warnings.catch_warnings(action="ignore", category=QuantizationWarning):
            found = choose(read_plan(self.plan(choices)), self.target.format)
        return file_bytes(found, self.target.shard_bytes)

    @cached_property
    def sizes(self) -> np.ndarray:
        """[units, choices]: the bytes of the tensors, or infinity where the format has no way."""
        contents = read_plan(self.plan([0] * len(self.units)))
        members: dict[int, list[str]] = {}
        for name in contents.matrices:
            members.setdefault(id(self.unit_of(name)), []).append(name)
        known: dict[tuple, list[float]] = {}
        rows = []
        for unit in self.units:
            key = tuple((each.layer.kind, each.layer.leaf, each.shape) for each in unit.entries)
            if key not in known:
                own = {name: contents.matrices[name] for name in members[id(unit)]}
                known[key] = list(self._sizes(replace(contents, matrices=own)))
            floats = sum(entry.module.tensors["weight"].nbytes for entry in unit.entries)
            rows.append([*known[key], floats])
        return np.array(rows, np.float64)

    def families(self) -> Iterator[np.ndarray]:
        """`sizes`, then ever narrower parts of it, for formats that cannot mix everything.

        A unit stays float only if that is its smallest choice.
        """
        groupings = dict.fromkeys(candidate[1:] for candidate in CANDIDATES)
        masks = [[True] * len(CANDIDATES)]
        masks += [[each[1:] == grouping for each in CANDIDATES] for grouping in groupings]
        masks += [[each == only for each in CANDIDATES] for only in CANDIDATES]
        for mask in masks:
            sizes = np.where([*mask, True], self.sizes, np.inf)
            shrinks = sizes.argmin(1) != AS_FLOAT
            sizes[shrinks, AS_FLOAT] = np.inf
            if shrinks.any():
                yield sizes

    def _sizes(self, contents: Contents) -> Iterator[float]:
        """Of contents whose only matrices are one unit's, under each candidate."""
        format = get_format(self.target.format or NATIVE)
        others = sum(math.prod(t.shape) * ITEM_SIZES[t.dtype] for t in contents.tensors.values())
        for candidate in CANDIDATES:
            scheme = candidate.scheme().for_dtype(self.checkpoint.dtype)
            matrices = {n: each._replace(scheme=scheme) for n, each in contents.matrices.items()}
            try:
                yield _tensor_bytes(draft(replace(contents, matrices=matrices), format)) - others
            except QuantizationError:
                yield math.inf

    def _check_possible(self) -> None:
        least = None
        for sizes in sorted(self.families(), key=lambda sizes: sizes.min(1).sum()):
            with suppress(QuantizationError):
                least = self.file_bytes(sizes.argmin(1).tolist())
                break
        if least is None:
            raise QuantizationError(
                f"the format {self.target.format} holds none of this model's layers as integers "
                "with float inputs; name another, or none"
            )
        if least > self.limit:
            where = f" as {self.target.format}" if self.target.format else ""
            bits = math.ceil(800 * least / self.parameters) / 100
            raise QuantizationError(
                f"this model does not fit in {self.limit:,} bytes{where}; the least that is "
                f"possible is {least:,} bytes, or {bits} bits for each parameter"
            )


def _units(plan: Plan) -> list[Unit]:
    """Those with longer names first, since a short name may also match a part of a longer one."""
    units: dict[str, Unit] = {}
    for entry in plan.entries.values():
        if entry.layer.kind != "router" and not entry.tied_to:
            name = canonical(entry.name)
            experts = _EXPERTS.match(name) if entry.layer.is_expert else None
            name = experts[0] if experts else fused_name(name)
            units.setdefault(name, Unit(name)).entries.append(entry)
    return sorted(units.values(), key=lambda u: (-u.name.count("."), natural_order(u.name)))


def _tensor_bytes(found: Draft) -> int:
    return sum(header.nbytes for item in found.items for header in item.headers)
