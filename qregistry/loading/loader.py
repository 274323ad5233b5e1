"""Putting a plan's weights into a model, one layer at a time."""

from collections.abc import Callable
from functools import partial

from qregistry import parallel
from qregistry.backend import Backend
from qregistry.base.arrays import Module, trim_heap
from qregistry.base.errors import QuantizationError, abbreviate, error_context
from qregistry.layers.linear import PackedLinearMethod
from qregistry.naming.names import Layer
from qregistry.numerics.weight import QuantizedWeight

from .floats import float_tensors
from .matching import Matcher, Placement
from .plan import Plan
from .sharding import divide
from .weights import read_sources


class Loader(Matcher):
    """`match` finds a model's layers, `prepare` makes them empty quantized ones, `fill` loads them.

    Between the last two, a model library may place the model on devices and load its float
    tensors. `load_into` does it all without one. `ranks` is the tensor-parallel size.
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
        super().__init__(plan, backend, empty)
        self.activations = activations
        self.ranks = ranks

    def prepare(self) -> None:
        for each in self.placements:
            if holder := each.tied_to:
                each.method, each.layer = holder.method, each.slot.open()
                each.method.share(each.layer, holder.layer)
                continue
            shard = self.shards.get(each.slot.layers()[0].name)
            each.method = PackedLinearMethod(each.scheme, self.backend, self.activations, shard)
            each.layer = each.method.install_empty(each.slot)

    def fill(self) -> None:
        with self.backend.full_precision():
            for each in self.placements:
                if each.tied_to:
                    self._fill_tied(each, each.tied_to)
                    continue
                for batch in each.method.batches(each.layer, each.slot.shape):
                    self._fill(each, batch)
                trim_heap()

    def load_into(
        self,
        model: Module,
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
        if stray := [e.name for e in self.unplaced() if e.format and not self._is_draft(e.layer)]:
            raise QuantizationError(f"the model has no layer that can take {abbreviate(stray)}")
        if self.ranks > 1:
            self.shards = divide(self, style_of, self.ranks)
        floats = float_tensors(self)
        self.prepare()
        state = self.backend.state(model)
        for name, values in floats.items():
            self.backend.resize(state[name], values.shape)
        materialize()
        state = self.backend.state(model)
        for name, values in floats.items():
            self.backend.write(state[name], values.read())
        self.fill()
        for slot in self.slots.values():
            if shard := self.shards.get(slot.layers()[0].name):
                parallel.connect(self.modules, slot, shard, self.backend)

    def _is_draft(self, layer: Layer) -> bool:
        """A checkpoint may hold blocks past the model's last, for drafting tokens."""
        count = self.plan.checkpoint.setting("num_hidden_layers")
        return (isinstance(count, int) and (layer.block or 0) >= count) or "mtp" in layer.name

    def _fill_tied(self, placement: Placement, holder: Placement) -> None:
        """A model library may have put the two on different devices, each with its own buffers."""
        own, shared = (self.backend.buffers(each.layer) for each in (placement, holder))
        if own["codes"] is not shared["codes"]:
            placement.method.allocate(placement.layer, holder.method.layout)
            for batch in placement.method.batches(placement.layer, placement.slot.shape):
                self._fill(placement, batch)

    def _fill(self, placement: Placement, batch: range) -> None:
        """Some experts of a stack, or a dense layer."""
        slot, layer, method = placement.slot, placement.layer, placement.method
        place = partial(method.place, layer)
        if self.empty:
            if method.shard:  # its layout must be that of a slice of a whole weight
                blank = QuantizedWeight.zero(placement.scheme, slot.shape).map(place)
                method.store(layer, *(blank for _ in batch), first=batch.start)
            return
        sources = placement.sources[batch.start : batch.stop]
        weights = read_sources(sources, self.plan.entries, place, slot.name)
        with error_context(slot.name):
            method.store(layer, *weights, first=batch.start)
