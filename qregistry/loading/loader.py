"""Putting a plan's weights into a model, one layer at a time."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from ..backend import Backend, Slot
from ..config import UNCLASSIFIED
from ..errors import QuantizationError, about, some
from ..layout import Layout
from ..linear import PackedLinearMethod
from ..names import FUSED_INTO, canonical, parts_of
from ..weight import QuantizedWeight, concatenate
from .plan import Entry, Plan
from .sources import Piece, Sources


@dataclass
class Target:
    """A slot, and the pieces of its weight: one list, or one per expert."""

    slot: Slot
    pieces: list[list[Piece]]
    layer: Any = field(default=None, repr=False)


class Loader:
    """`prepare` replaces a model's layers with empty quantized ones; `fill` loads them.

    In between, a model library may place the model on devices and load its float tensors.
    Where none does, `fill_floats` loads those.
    """

    def __init__(self, plan: Plan, backend: Backend, activations: str = "auto") -> None:
        self.plan, self.backend, self.activations = plan, backend, activations
        self.targets: list[Target] = []

    def match(self, model: Any, rename: Callable[[str], str] = str) -> None:
        """Find the layers to quantize and check them. The model is not changed."""
        self.model, self._slots = model, {slot.name: slot for slot in self.backend.slots(model)}
        heights = {layer.name: s.shape[0] for s in self._slots.values() for layer in s.layers()}
        self._sources = Sources(self.plan.modules.keys() | self.plan.entries, rename, heights.get)
        self._heights = heights
        for slot in self._slots.values():
            target = Target(slot, [self._sources.find(layer.name) for layer in slot.layers()])
            entries = [self.plan.entries.get(p.name) for pieces in target.pieces for p in pieces]
            if any(entry and entry.scheme for entry in entries):
                with about(slot.name):
                    if self._accepts(target, entries):
                        self.targets.append(target)

    def unplaced(self) -> list[Entry]:
        """What the plan quantizes, but no layer of the model has taken."""
        taken = self.taken()
        return [e for name, e in self.plan.entries.items() if e.scheme and name not in taken]

    def keeps_float(self, slot: Slot) -> bool:
        """Whether the plan has looked at a layer and leaves it in float."""
        entries = self._entries(slot)
        return bool(entries) and not any(
            entry.scheme or (entry.decision.owner and entry.decision.owner.makes_own_layers)
            for entry in entries
        )

    def unclassified(self) -> list[str]:
        """Linear layers that stay float only because their names give no hint of their kind."""
        slots = [slot for slot in self._slots.values() if slot.kind == "linear"]
        entries = [entry for slot in slots for entry in self._entries(slot)]
        return [entry.name for entry in entries if entry.decision.reason == UNCLASSIFIED]

    def _entries(self, slot: Slot) -> list[Entry]:
        pieces = self._sources.find(slot.layers()[0].name)
        return [self.plan.entries[name] for name, _ in pieces if name in self.plan.entries]

    def taken(self) -> set[str]:
        return {piece.name for t in self.targets for pieces in t.pieces for piece in pieces}

    def prepare(self) -> None:
        for target in self.targets:
            slot, scheme = target.slot, self.plan.entries[target.pieces[0][0].name].scheme
            assert scheme is not None
            target.layer = slot.open()
            method = PackedLinearMethod(scheme, self.backend, self.activations)
            method.allocate(target.layer, Layout.plan(scheme, slot.shape).stacked(slot.experts))
            self.backend.drop_weight(target.layer)
            self.backend.adopt(target.layer, method)

    def fill(self) -> None:
        for target in self.targets:
            layer, method = target.layer, target.layer.quant_method
            for expert, pieces in enumerate(target.pieces):
                weight = self._weight(target.slot, pieces, partial(method.place, layer))
                with about(target.slot.name):
                    method.store(layer, weight, expert if target.slot.experts else None)
                del weight  # before the next one is read

    def float_sources(self) -> list[tuple[str, Callable[[], np.ndarray]]]:
        """Each float tensor of the matched model, with the function that reads it."""
        state, missing = self.backend.state(self.model), {}
        found: dict[int, tuple[str, Callable[[], np.ndarray]]] = {}
        replaced = {layer.name for t in self.targets for layer in t.slot.layers()}
        replaced |= {t.slot.name for t in self.targets}
        modules = dict(self.backend.modules(self.model))
        for name, tensor in state.items():
            owner, _, suffix = name.rpartition(".")
            if name in replaced or (owner in replaced and suffix == "weight"):
                continue
            reader = self._float_reader(owner, suffix, modules.get(owner), tuple(tensor.shape))
            if reader:
                found.setdefault(id(tensor), (name, reader))
            else:
                missing[id(tensor)] = name
        if lacking := [name for key, name in missing.items() if key not in found]:
            raise QuantizationError(f"the checkpoint has no tensor for {some(lacking)}")
        return list(found.values())

    def load_into(self, model: Any) -> None:
        """Everything, for a model that no library loads. Faults in headers change nothing."""
        self.match(model)
        if stray := [entry.name for entry in self.unplaced() if entry.format]:
            raise QuantizationError(f"the model has no layer that can take {some(stray)}")
        floats = self.float_sources()
        self.prepare()
        state = self.backend.state(model)
        for name, read in floats:
            self.backend.write(state[name], read())
        self.fill()

    def _accepts(self, target: Target, entries: list[Entry | None]) -> bool:
        slot = target.slot
        owners = [entry.decision.owner for entry in entries if entry]
        later = slot.obstacle or any(owner and owner.makes_own_layers for owner in owners)
        if later and not any(entry and entry.format for entry in entries):
            return False
        if slot.obstacle:
            raise QuantizationError(f"it is stored quantized, but {slot.obstacle}")
        names = [piece.name for pieces in target.pieces for piece in pieces]
        floats = [
            n for n, entry in zip(names, entries, strict=True) if not (entry and entry.scheme)
        ]
        if floats or not all(target.pieces):
            raise QuantizationError(
                f"it is one layer here, but {some(floats) or 'an expert'} is float or missing "
                "while its other parts are quantized"
            )
        for pieces in target.pieces:
            shapes = [self.plan.entries[piece.name].shape for piece in pieces]
            self._check_shape(slot.name, pieces, shapes, slot.shape)
        return True

    def _check_shape(self, name: str, pieces: list[Piece], shapes: list, wanted: tuple) -> None:
        if pieces[0].rows != slice(None):  # a part of a fused module: all parts must add up
            parent, dot, leaf = name.rpartition(".")
            siblings = parts_of(parent + dot + FUSED_INTO[leaf])
            wanted = (sum(self._heights.get(part, 0) for part in siblings), *wanted[1:])
        found = shapes[0] and (sum(shape[0] for shape in shapes), *shapes[0][1:])
        if found != wanted or len({shape[1:] for shape in shapes}) > 1:
            raise QuantizationError(
                f"the model needs the shape {list(wanted)}, but "
                f"{some(piece.name for piece in pieces)} has {some(str(list(s)) for s in shapes)}"
            )

    def _weight(self, slot: Slot, pieces: list[Piece], place: Callable) -> QuantizedWeight:
        parts = []
        for name, rows in pieces:
            whole = self.plan.entries[name].weight(place)
            parts.append(whole if rows == slice(None) else whole.rows(rows))
        with about(f"{slot.name}, made of {some(piece.name for piece in pieces)}"):
            weight = concatenate(parts)
        order = self._row_order(slot.name, pieces)
        return weight if order is None else weight.rows(order)

    def _row_order(self, name: str, pieces: list[Piece]) -> np.ndarray | None:
        """A fused module that the model's own library saved is already in its order."""
        foreign = len(pieces) > 1 or pieces[0].name.startswith("ernie.")
        return self.backend.row_order(self.model, name) if foreign else None

    def _float_reader(
        self, owner: str, suffix: str, module: Any, shape: tuple
    ) -> Callable[[], np.ndarray] | None:
        name = f"{owner}.{suffix}" if owner else suffix
        if stack := self._slots.get(name.removesuffix("_bias")):
            layers = [layer.name for layer in stack.layers()]
            kind = "bias" if name.endswith("_bias") else "weight"
            each = [self._float_reader(layer, kind, module, shape[1:]) for layer in layers]
            return (lambda: np.stack([read() for read in each if read])) if all(each) else None
        pieces = self._sources.find(owner)
        if not pieces and canonical(owner).endswith("gate.moe_statics"):  # ERNIE's router bias
            pieces = self._sources.find(owner.replace("gate.moe_statics", "moe_statics"))
        stored = [self.plan.modules.get(piece.name) for piece in pieces]
        sources = [m for m in stored if m and suffix in m.tensors]
        if not sources or len(sources) < len(pieces):
            return None
        is_matrix = suffix == "weight" and len(shape) == 2
        flip = is_matrix and self.backend.is_transposed(module)
        shapes = [m.weight_shape if is_matrix else m.tensors[suffix].shape for m in sources]
        with about(name):
            self._check_shape(owner, pieces, shapes, shape[::-1] if flip else shape)
        order = self._row_order(owner, pieces)

        def read() -> np.ndarray:
            parts = [m.read_weight() if is_matrix else m.tensors[suffix].read() for m in sources]
            array = np.concatenate(parts) if len(parts) > 1 else parts[0]
            array = array[pieces[0].rows if order is None else order] if array.ndim else array
            return array.T if flip else array

        return read
