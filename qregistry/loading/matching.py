"""Finding a plan's weights among a model's layers, and checking that they fit."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import chain

from qregistry.backend import Backend, Slot
from qregistry.base.arrays import Array, Module
from qregistry.base.errors import QuantizationError, abbreviate, error_context
from qregistry.checkpoint.modules import StoredModule
from qregistry.config.base import UNCLASSIFIED
from qregistry.layers.linear import PackedLinearMethod
from qregistry.layers.shard import Shard
from qregistry.naming.families import PADDLE_ROOTS
from qregistry.naming.names import classify
from qregistry.numerics.scheme import Scheme

from .library import language_library
from .mapping import Source, Sources
from .plan import Plan
from .ties import find_ties, find_twins
from .weights import Dequantized, PlannedWeight

_ADDED_BY_QUANTIZERS = re.compile(r"scale|smooth|shift|^bias$")


@dataclass
class Placement:
    """A slot to quantize, the source of its weight or of each expert's, and later its layer.

    `tied_to` is an earlier placement whose weight it shares.
    """

    slot: Slot
    scheme: Scheme
    sources: list[Source]
    tied_to: "Placement | None" = None
    layer: Module = field(init=False, repr=False)
    method: PackedLinearMethod = field(init=False, repr=False)


class Matcher:
    """What of a plan goes where in a model. With `empty`, the weights arrive later.

    Attributes:
        dequantized: The model's float tensors that are stored quantized, and in which modules.
        rearranged: The sources of layers that the model's library splits or reorders as it loads.
        converted: What gives the float tensors that the library makes in other ways of its own.
    """

    def __init__(self, plan: Plan, backend: Backend, empty: bool = False) -> None:
        self.plan = plan
        self.backend = backend
        self.empty = empty
        self.modules: dict[str, Module] = {}
        self.slots: dict[str, Slot] = {}
        self.ties: dict[str, tuple[Slot, ...]] = {}
        self.placements: list[Placement] = []
        self.dequantized: dict[str, list[str]] = {}
        self.rearranged: Mapping[str, Source] = {}
        self.converted: Mapping[str, Callable[[], Array]] = {}
        self.shards: dict[str, Shard] = {}
        self.sources = Sources(plan.entries)

    def match(
        self,
        model: Module,
        rename: Callable[[str], str] = str,
        ties: Mapping[str, str] | None = None,
    ) -> None:
        """Find the layers to quantize and check them. The model is not changed.

        `ties` are those that the model has declared, but not yet made.
        """
        self.model = model
        self.modules = dict(self.backend.modules(model))
        self.slots = {slot.name: slot for slot in self.backend.slots(model)}
        self.ties = find_ties(self.slots.values(), ties)
        self.row_order = partial(language_library(model).row_order, model)
        self.sources = Sources(
            self.plan.modules.keys() | self.plan.entries,
            rename,
            {layer.name: slot.shape[0] for slot in self.slots.values() for layer in slot.layers()},
            self.row_order,
            foreign=tuple(f"{root}." for root in PADDLE_ROOTS),
            rearranged=self.rearranged,
        )
        self._twins = find_twins(self.slots, ties or {})
        for name, original in self._twins.items():
            for own, other in zip(self.slots[name].layers(), original.layers(), strict=True):
                self.sources.share(own.name, other.name)
        for slot in self.slots.values():
            with error_context(slot.name):
                if placement := self._place_empty(slot) if self.empty else self._place(slot):
                    placement.tied_to = self._holder(placement)
                    self.placements.append(placement)
        if self.plan.has_codes or self.plan.dequantized:
            self._find_dequantized()
            self._refuse_unused(rename)

    def replaced(self) -> set[str]:
        """The model's layers that are to be packed: stacks, and their experts too."""
        slots = [placement.slot for placement in self.placements]
        experts = {layer.name for slot in slots for layer in slot.layers()}
        return experts | {slot.name for slot in slots}

    def taken(self) -> set[str]:
        """The stored modules that go into quantized layers, or are dequantized."""
        sources = (source for placement in self.placements for source in placement.sources)
        return {name for source in sources for name in source.names}.union(
            *self.dequantized.values()
        )

    def float_module(self, name: str) -> StoredModule | Dequantized | None:
        """A stored module, to fill float tensors from."""
        planned = self.plan.entries.get(name)
        return Dequantized(planned) if planned and planned.format else self.plan.modules.get(name)

    def unplaced(self) -> list[PlannedWeight]:
        """What the plan quantizes, but no layer of the model has taken."""
        taken, entries = self.taken(), self.plan.entries.values()
        return [e for e in entries if e.scheme and not e.tied_to and e.name not in taken]

    def planned(self, name: str) -> list[PlannedWeight]:
        """The stored matrices that a model's layer is made of."""
        source, entries = self.sources.find(name), self.plan.entries
        return [entries[each] for each in source.names if each in entries] if source else []

    def keeps_float(self, slot: Slot) -> bool:
        """Whether the plan has looked at a layer and leaves it in float."""
        if not self.dequantized.keys().isdisjoint((slot.name, f"{slot.name}.weight")):
            return True
        planned = [self.planned(each.layers()[0].name) for each in self.ties.get(slot.name, [slot])]
        parts = chain.from_iterable(planned)
        return all(planned) and not any(p.scheme or p.decision.by_own_layers for p in parts)

    def held_in_float(self) -> list[str]:
        """The float weights that were to be quantized, and belong to no layer, as a router's."""
        in_layers = {part.name for name in self.slots for part in self.planned(name)}
        floats = [each for each in self.unplaced() if each.held_in_float and not each.format]
        return [each.name for each in floats if each.name not in in_layers]

    def unclassified(self) -> list[str]:
        """Linear layers that stay float only because their names give no hint of their kind."""
        slots = [slot for slot in self.slots.values() if slot.kind == "linear"]
        parts = [part for slot in slots for part in self.planned(slot.layers()[0].name)]
        return [part.name for part in parts if part.decision.reason == UNCLASSIFIED]

    def _source(self, name: str) -> Source | None:
        """A tied weight may be stored under any of its layers' names; a table's comes first."""
        for each in (name, *(slot.name for slot in reversed(self.ties.get(name, ())))):
            source = self.sources.find(each)
            if source and (name not in self.ties or self.planned(each)):  # not just a bias
                return source
        return None

    def _holder(self, placement: Placement) -> Placement | None:
        """The earlier placement that is tied to it in the model, and not stored apart from it."""

        def stored_as(each: Placement) -> list[str]:
            names = (name for source in each.sources for name in source.names)
            return [self.plan.entries[name].tied_to or name for name in names]

        def original(slot: Slot) -> str:
            return self.ties.get(slot.name, [self._twins.get(slot.name, slot)])[0].name

        if not (self._twins or placement.slot.name in self.ties):
            return None
        own = original(placement.slot)
        earlier = (each for each in self.placements if original(each.slot) == own)
        return next((each for each in earlier if stored_as(each) == stored_as(placement)), None)

    def _place(self, slot: Slot) -> Placement | None:
        entries, layers = self.plan.entries, slot.layers()
        sources = [source for layer in layers if (source := self._source(layer.name))]
        names = [name for source in sources for name in source.names]
        parts = [entries[name] for name in names if name in entries and entries[name].scheme]
        is_stored = any(part.format for part in parts)
        if slot.obstacle or (not is_stored and all(part.decision.by_own_layers for part in parts)):
            return None
        floats = set(names) - {part.name for part in parts}
        elements = {part.scheme.weight.element for part in parts if part.scheme}
        if is_stored and len(sources) == len(layers) and (floats or len(elements) > 1):
            return None  # one packed layer cannot hold its parts
        if floats or len(sources) < len(layers):
            raise QuantizationError(
                f"it is one layer here, but {abbreviate(sorted(floats)) or 'an expert'} is float "
                "or missing while its other parts are quantized"
            )
        for source in sources:
            source.check([entries[name].shape for name in source.names], slot.shape)
        if is_stored and not slot.experts and self.backend.bias(slot.open()) is None:
            biases = [part.module.tensors.get("bias") for part in parts]
            if any(bias and bias.read().any() for bias in biases):  # old GPTQ files hold zeros
                raise QuantizationError("the checkpoint has a bias for it, but the model has none")
        assert parts[0].scheme is not None
        return Placement(slot, parts[0].scheme, sources)

    def _place_empty(self, slot: Slot) -> Placement | None:
        config = self.plan.config
        layers = [each.layers()[0] for each in self.ties.get(slot.name, [slot])]
        scheme = config.decide_tied(layers).scheme if config and not slot.obstacle else None
        if scheme is None:
            return None
        return Placement(slot, scheme.for_dtype(self.plan.checkpoint.dtype).dynamic(), [])

    def _find_dequantized(self) -> None:
        """Routers, layers with their own forward pass, and any other holder of a float weight."""
        placed = self.replaced()
        for tensor in self.backend.state(self.model):
            if self.plan.dequantized and self._stored_name(tensor) in self.plan.dequantized:
                self.dequantized[tensor] = []
            owner = tensor.removesuffix(".weight")
            slot = self.slots.get(owner)
            if owner in placed or (owner == tensor and not slot):
                continue
            layers = [layer.name for layer in slot.layers()] if slot else [owner]
            parts = [part for name in layers for part in self.planned(name)]
            if stored := [part.name for part in parts if part.format]:
                self.dequantized[tensor] = stored

    def _stored_name(self, tensor: str) -> str | None:
        owner, _, suffix = tensor.rpartition(".")
        source = self.sources.find(owner)
        return f"{source.names[0]}.{suffix}".lstrip(".") if source else None

    def _refuse_unused(self, rename: Callable[[str], str]) -> None:
        """Quantizers add scales and shifts to norms and activations, which change their output."""
        state, taken = self.backend.state(self.model), self.taken()
        parents = {name.rpartition(".")[0] for name in self.modules}
        for name, module in self.plan.modules.items():
            added = [suffix for suffix in module.tensors if _ADDED_BY_QUANTIZERS.search(suffix)]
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
