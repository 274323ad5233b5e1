"""Calibrating a model as it is loaded, without ever holding all of it in float.

The model is loaded plainly quantized. When a block's turn comes, its layers become float again with
the checkpoint's weights, and calibration packs them as it does those of any float model.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace

from qregistry.backend import Slot
from qregistry.base.arrays import Array, Module
from qregistry.base.errors import QuantizationError
from qregistry.layers.linear import packed_method
from qregistry.loading import Loader
from qregistry.loading.mapping import Source
from qregistry.loading.matching import Placement
from qregistry.loading.state import QuantizationState
from qregistry.numerics.scheme import Scheme


class RevertingLoader(Loader):
    """A loader of float checkpoints, which can make the layers that it has packed float again."""

    def load(self, build: Callable[[Loader], Module]) -> Module:
        """The plainly quantized model. It is not finished, but knows its folder and tokenizer."""
        model = build(self)
        source = self.plan.checkpoint
        QuantizationState(self.plan.config, source.folder, variant=source.variant).attach(model)
        return model

    def layers(self) -> list[tuple[Slot, Scheme]]:
        """Each packed layer with the scheme that was asked for. Loading made it a dynamic one."""
        found = []
        for each in self.placements:
            assert self.plan.config is not None
            planned = self.plan.entries[each.sources[0].names[0]]
            asked = self.plan.config.decide(planned.layer).scheme or each.scheme
            scheme = replace(each.scheme, input=asked.input, column_scale=asked.column_scale)
            sharing = {other.slot.name for other in self._sharing(each)}
            tied = tuple(s for s in self.ties.get(each.slot.name, ()) if s.name in sharing)
            found.append((replace(each.slot, tied=tied if len(tied) > 1 else ()), scheme))
        return found

    def revert(self, names: Iterable[str]) -> None:
        """Make these layers float."""
        wanted = set(names)
        for each in self.placements:
            if each.slot.name in wanted:
                self._revert(each)

    def share(self, slot: Slot) -> None:
        """Give a calibrated layer's weight to those that are tied to it."""
        source = slot.open()
        method = packed_method(source)
        assert method is not None
        for other in slot.tied[1:]:
            self.revert([other.name])
            method.share(other.open(), source)

    def float_weight(self, slot: Slot) -> Array:
        """A dense layer's [N, K], be it packed or not. The model is left as it is."""
        for each in self.placements:
            if each.slot.name == slot.name:
                return self._read(each.sources[0])
        return self.backend.array(self.backend.float_weight(slot.open()))

    def _read(self, source: Source) -> Array:
        return source.floats([self.plan.entries[n].module.read_weight() for n in source.names])

    def _sharing(self, placement: Placement) -> list[Placement]:
        if placement.slot.name not in self.ties:
            return []
        holder = placement.tied_to or placement
        return [each for each in self.placements if (each.tied_to or each) is holder]

    def _revert(self, placement: Placement) -> None:
        backend, name, layer = self.backend, placement.slot.name, placement.layer
        if backend.device(backend.anchor(layer)) != backend.device(backend.buffers(layer)["codes"]):
            raise QuantizationError(
                f"{name} is offloaded, so it cannot be calibrated; leave out device_map, load on "
                "the CPU, and name a device among the calibration's options"
            )
        backend.revert(self.model, name, [self._read(source) for source in placement.sources])
