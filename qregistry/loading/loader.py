"""Putting a plan's weights into a model, one layer at a time."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import zip_longest
from typing import Any

import numpy as np

from qregistry import parallel
from qregistry.backend import Backend, Slot
from qregistry.base.arrays import trim_heap
from qregistry.base.errors import QuantizationError, abbreviate, error_context
from qregistry.config.base import UNCLASSIFIED
from qregistry.layers.linear import PackedLinearMethod
from qregistry.layout import Layout
from qregistry.naming.names import Layer, classify
from qregistry.numerics.quantizers import expert_batches
from qregistry.numerics.scheme import Scheme
from qregistry.numerics.weight import QuantizedWeight, concatenate

from .floats import float_sources
from .plan import Plan, PlannedWeight, read_weights
from .sources import Piece, Sources

_ADDED = re.compile(r"scale|smooth|shift|^bias$")


@dataclass
class Placement:
    """A slot to quantize, and the pieces of its weight: one list, or one per expert."""

    slot: Slot
    scheme: Scheme
    pieces: list[list[Piece]]
    layer: Any = field(default=None, repr=False)


class Loader:
    """`match` finds a model's layers, `prepare` makes them empty quantized ones, `fill` loads them.

    Between the last two, a model library may place the model on devices and load its float
    tensors. `load_into` does it all without one.

    Attributes:
        ranks: The tensor-parallel size.
        empty: The weights arrive later, so none are read.
    """

    def __init__(
        self,
        plan: Plan,
        backend: Backend,
        activations: str = "auto",
        ranks: int = 1,
        empty: bool = False,
    ) -> None:
        if plan.config and plan.config.is_quantized and not empty:
            plan.checkpoint.require_weights()
        self.plan, self.backend, self.activations = plan, backend, activations
        self.ranks, self.empty = ranks, empty
        self.targets: list[Placement] = []
        self.slots: dict[str, Slot] = {}
        self.shards: dict[str, parallel.Shard] = {}
        self.sources = Sources(plan.entries)

    def match(self, model: Any, rename: Callable[[str], str] = str) -> None:
        """Find the layers to quantize and check them. The model is not changed."""
        self.model, self.modules = model, dict(self.backend.modules(model))
        self.slots = {slot.name: slot for slot in self.backend.slots(model)}
        heights = {layer.name: s.shape[0] for s in self.slots.values() for layer in s.layers()}
        self.sources = Sources(self.plan.modules.keys() | self.plan.entries, rename, heights)
        for slot in self.slots.values():
            with error_context(slot.name):
                target = self._empty_target(slot) if self.empty else self._target(slot)
            self.targets += [target] if target else []
        if any(entry.format for entry in self.plan.entries.values()):
            self._refuse_unused(rename)

    def prepare(self) -> None:
        for target in self.targets:
            slot, shard = target.slot, self.shards.get(target.slot.layers()[0].name)
            target.layer = slot.open()
            method = PackedLinearMethod(target.scheme, self.backend, self.activations)
            shape = shard.shape(slot.shape) if shard else slot.shape
            method.allocate(target.layer, Layout.plan(target.scheme, shape).stacked(slot.experts))
            self.backend.drop_weight(target.layer)
            self.backend.adopt(target.layer, method)

    def fill(self) -> None:
        with self.backend.full_precision():
            self._fill()

    def _fill(self) -> None:
        for target in self.targets:
            slot, layer, method = target.slot, target.layer, target.layer.quant_method
            shard = self.shards.get(slot.layers()[0].name)
            if self.empty and shard:  # its layout must be that of a slice of a whole weight
                blank = QuantizedWeight.zero(target.scheme, slot.shape)
                for expert in range(slot.experts) or [None]:
                    method.store_shard(
                        layer, blank.map(partial(method.place, layer)), shard, expert
                    )
            on_cpu = self.backend.device(layer._buffers["codes"]).type == "cpu"
            for batch in expert_batches(len(target.pieces), slot.shape, on_cpu):
                self._fill_batch(target, batch, shard)
            if target.pieces:  # transformers gives buffers new memory, and nothing packs the tag
                self.backend.write(layer._buffers[method.layout.tag], np.zeros(1, np.float32))
            trim_heap()

    def _fill_batch(self, target: Placement, batch: range, shard: parallel.Shard | None) -> None:
        """Some experts of a stack, or a dense layer."""
        slot, layer, method = target.slot, target.layer, target.layer.quant_method
        pieces = target.pieces[batch.start : batch.stop]
        weights = self._weights(slot, pieces, partial(method.place, layer))
        with error_context(slot.name):
            if slot.experts and not shard:
                method.store_stack(layer, weights, batch.start)
                return
            for expert, weight in zip(batch, weights, strict=True):
                method.store_shard(layer, weight, shard, expert if slot.experts else None)

    def load_into(
        self,
        model: Any,
        rename: Callable[[str], str] = str,
        style_of: Callable[[Layer], str | None] = parallel.usual_style,
        materialize: Callable[[], None] = lambda: None,
    ) -> None:
        """Load everything. A fault that the headers show changes nothing.

        Args:
            rename: Gives a checkpoint module's name in the model.
            style_of: The model's plan for tensor parallelism.
            materialize: Gives memory to a model that was built without, once its shapes are final.
        """
        if self.plan.checkpoint.adapter_files and not self.empty:
            raise QuantizationError(
                f"{self.plan.checkpoint.folder} holds an adapter, which only qregistry.load on one "
                "torch process applies; merge it into the weights, or move its files away"
            )
        self.match(model, rename)
        if stray := [e.name for e in self.unplaced() if e.format and self._has_place_for(e.name)]:
            raise QuantizationError(f"the model has no layer that can take {abbreviate(stray)}")
        if self.ranks > 1:
            self._divide(style_of)
        floats = float_sources(self)
        self.prepare()
        state = self.backend.state(model)
        for name, source in floats.items():
            self.backend.resize(state[name], source.shape)
        materialize()
        state = self.backend.state(model)
        for name, source in floats.items():
            self.backend.write(state[name], source.read())
        self.fill()
        for slot in self.slots.values():
            if shard := self.shards.get(slot.layers()[0].name):
                parallel.connect(self.modules, slot, shard, self.backend)

    def row_order(self, name: str, pieces: list[Piece]) -> np.ndarray | None:
        """A fused module that the model's own library saved is already in its order."""
        foreign = len(pieces) > 1 or pieces[0].name.startswith("ernie.")
        return self.backend.row_order(self.model, name) if foreign else None

    # What was and was not matched

    def taken(self) -> set[str]:
        return {piece.name for t in self.targets for pieces in t.pieces for piece in pieces}

    def unplaced(self) -> list[PlannedWeight]:
        """What the plan quantizes, but no layer of the model has taken."""
        taken = self.taken()
        return [e for name, e in self.plan.entries.items() if e.scheme and name not in taken]

    def keeps_float(self, slot: Slot) -> bool:
        """Whether the plan has looked at a layer and leaves it in float."""
        entries = self._entries(slot)
        return bool(entries) and not any(e.scheme or e.decision.by_own_layers for e in entries)

    def unclassified(self) -> list[str]:
        """Linear layers that stay float only because their names give no hint of their kind."""
        slots = [slot for slot in self.slots.values() if slot.kind == "linear"]
        entries = [entry for slot in slots for entry in self._entries(slot)]
        return [entry.name for entry in entries if entry.decision.reason == UNCLASSIFIED]

    def _entries(self, slot: Slot) -> list[PlannedWeight]:
        pieces = self.sources.find(slot.layers()[0].name)
        return [self.plan.entries[name] for name, _ in pieces if name in self.plan.entries]

    def _refuse_unused(self, rename: Callable[[str], str]) -> None:
        """Quantizers add scales and shifts to norms and activations, which change their output."""
        state, taken = self.backend.state(self.model), self.taken()
        parents = {name.rpartition(".")[0] for name in self.modules}
        for name, module in self.plan.modules.items():
            added = [suffix for suffix in module.tensors if _ADDED.search(suffix)]
            if not added or name in taken or classify(name) in ("router", "head"):
                continue
            owner = rename(name)
            if owner not in self.modules or owner in parents:
                continue
            for header in (module.tensors[s] for s in added if f"{owner}.{s}" not in state):
                if len(header.shape) < 2 and header.read().any():
                    raise QuantizationError(
                        f"the checkpoint holds {header.name}, which the model's "
                        f"{type(self.modules[owner]).__name__} cannot use"
                    )

    def _has_place_for(self, name: str) -> bool:
        """A checkpoint may hold blocks past the model's last, such as for drafting tokens."""
        block, count = Layer(name).block, self.plan.checkpoint.setting("num_hidden_layers")
        return not (isinstance(count, int) and (block or 0) >= count) and "mtp" not in name

    def _target(self, slot: Slot) -> Placement | None:
        pieces = [self.sources.find(layer.name) for layer in slot.layers()]
        found = {name: self.plan.entries.get(name) for each in pieces for name, _ in each}
        entries = [entry for entry in found.values() if entry and entry.scheme]
        stored = any(entry.format for entry in entries)
        if stored and slot.obstacle:
            raise QuantizationError(f"it is stored quantized, but {slot.obstacle}")
        if not stored and (slot.obstacle or all(e.decision.by_own_layers for e in entries)):
            return None
        floats = found.keys() - {entry.name for entry in entries}
        if floats or not all(pieces):
            raise QuantizationError(
                f"it is one layer here, but {abbreviate(sorted(floats)) or 'an expert'} is float "
                "or missing while its other parts are quantized"
            )
        for layer, each in zip(slot.layers(), pieces, strict=True):
            shapes = [self.plan.entries[name].shape for name, _ in each]
            self.sources.check_shape(layer.name, each, shapes, slot.shape)
        if stored and not slot.experts and getattr(slot.open(), "bias", None) is None:
            biases = [entry.module.tensors.get("bias") for entry in entries]
            if any(bias and bias.read().any() for bias in biases):  # old GPTQ files hold zeros
                raise QuantizationError("the checkpoint has a bias for it, but the model has none")
        assert entries[0].scheme is not None
        return Placement(slot, entries[0].scheme, pieces)

    def _empty_target(self, slot: Slot) -> Placement | None:
        config = self.plan.config
        scheme = config.decide(slot.layers()[0]).scheme if config and not slot.obstacle else None
        if scheme is None:
            return None
        return Placement(slot, scheme.for_dtype(self.plan.checkpoint.dtype).dynamic(), [])

    def _divide(self, style_of: Callable[[Layer], str | None]) -> None:
        state, schemes = (
            self.backend.state(self.model),
            {t.slot.name: t.scheme for t in self.targets},
        )
        owners = Counter(id(tensor) for tensor in state.values())
        layers = [
            (layer, schemes.get(slot.name))
            for slot in self.slots.values()
            if not slot.obstacle
            and (slot.name in schemes or owners[id(state.get(f"{slot.name}.weight"))] < 2)  # untied
            for layer in slot.layers()
        ]
        shards = parallel.divide(layers, style_of, self.plan.checkpoint, self.ranks)
        rank = self.backend.rank(self.ranks)
        self.shards = {
            name: replace(shard, rank=rank, sections=self._qkv_sections(name, shard))
            for name, shard in shards.items()
        }

    def _qkv_sections(self, name: str, shard: parallel.Shard) -> tuple[int, ...]:
        """The rows of q, k and v in a layer that holds one after the other, to divide each."""
        if Layer(name).leaf != "qkv_proj" or shard.style != parallel.STYLES["colwise"]:
            return ()
        if self.backend.row_order(self.model, name) is not None:  # it is arranged by head
            return ()
        rows, setting = self.slots[name].shape[0], self.plan.checkpoint.setting
        parts = [self.plan.entries.get(piece.name) for piece in self.sources.find(name)]
        sections = [part.shape[0] for part in parts if part]
        if len(sections) != 3 and (queries := setting("num_attention_heads")):
            keys = setting("num_key_value_heads") or queries
            sections = [rows * heads // (queries + 2 * keys) for heads in (queries, keys, keys)]
        if len(sections) != 3 or sum(sections) != rows or any(n % self.ranks for n in sections):
            raise QuantizationError(
                f"{name} cannot be divided by head over {self.ranks} ranks; check "
                "num_attention_heads and num_key_value_heads in config.json"
            )
        return tuple(sections)

    def _weights(
        self, slot: Slot, batch: list[list[Piece]], place: Callable
    ) -> list[QuantizedWeight]:
        wholes: dict[str, QuantizedWeight] = {}
        for alike in zip_longest(*batch):  # such as each expert's gate projection
            names = [piece.name for piece in alike if piece]
            weights = read_weights([self.plan.entries[name] for name in names], place)
            wholes.update(zip(names, weights, strict=True))
        return [self._join(slot, pieces, wholes) for pieces in batch]

    def _join(
        self, slot: Slot, pieces: list[Piece], wholes: dict[str, QuantizedWeight]
    ) -> QuantizedWeight:
        parts = [
            wholes[name] if rows == slice(None) else wholes[name].rows(rows)
            for name, rows in pieces
        ]
        with error_context(f"{slot.name}, made of {abbreviate(piece.name for piece in pieces)}"):
            weight = concatenate(parts)
        order = self.row_order(slot.name, pieces)
        return weight if order is None else weight.rows(order)
