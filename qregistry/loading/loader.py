"""Putting a plan's weights into a model, one layer at a time."""

from collections.abc import Callable
from functools import partial
from itertools import zip_longest

import numpy as np

from qregistry import parallel
from qregistry.backend import Backend
from qregistry.base.arrays import Module, trim_heap
from qregistry.base.errors import QuantizationError, abbreviate, error_context
from qregistry.layers.linear import PackedLinearMethod
from qregistry.layout import Layout
from qregistry.naming.names import Layer
from qregistry.numerics.quantizers import expert_batches
from qregistry.numerics.weight import QuantizedWeight

from .floats import float_tensors
from .mapping import Source
from .matching import Matcher, Placement
from .plan import Plan
from .sharding import divide
from .weights import Place, read_weights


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
            for placement in self.targets:
                self._fill(placement)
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

    def _fill(self, target: Placement) -> None:
        slot, layer, method = target.slot, target.layer, target.layer.quant_method
        shard = self.shards.get(slot.layers()[0].name)
        place = partial(method.place, layer)
        if self.empty and shard:  # its layout must be that of a slice of a whole weight
            blank = QuantizedWeight.zero(target.scheme, slot.shape)
            for expert in range(slot.experts) or [None]:
                method.store_shard(layer, blank.map(place), shard, expert)
        on_cpu = self.backend.device(layer._buffers["codes"]).type == "cpu"
        for batch in expert_batches(len(target.sources), slot.shape, on_cpu):
            weights = self._read(slot.name, target.sources[batch.start : batch.stop], place)
            with error_context(slot.name):
                if slot.experts and not shard:
                    method.store_stack(layer, weights, batch.start)
                else:
                    for expert, weight in zip(batch, weights, strict=True):
                        method.store_shard(layer, weight, shard, expert if slot.experts else None)
        if target.sources:  # transformers gives buffers new memory, and nothing packs the tag
            self.backend.write(layer._buffers[method.layout.tag], np.zeros(1, np.float32))

    def _read(self, name: str, sources: list[Source], place: Place) -> list[QuantizedWeight]:
        """The weights of some experts of a stack, or that of a dense layer."""
        stored: dict[str, QuantizedWeight] = {}
        for alike in zip_longest(*(source.names for source in sources)):  # such as all the gates
            parts = [self.plan.entries[part] for part in alike if part is not None]
            stored |= zip((part.name for part in parts), read_weights(parts, place), strict=True)
        weights = []
        for source in sources:
            with error_context(f"{name}, made of {abbreviate(source.names)}"):
                weights.append(source.weight([stored[part] for part in source.names]))
        return weights
