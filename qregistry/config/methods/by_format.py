"""The block of a format that reads it by itself, and so needs no method."""

from functools import cached_property

from qregistry.base.errors import QuantizationError
from qregistry.config.base import METHODS, QuantConfig
from qregistry.config.blocks import Block, method_name, producer
from qregistry.formats import FORMATS, CheckpointFormat, WeightFormat, get_format
from qregistry.naming.names import Layer
from qregistry.numerics.scheme import Scheme


class FormatConfig(QuantConfig):
    def name(self) -> str:
        return self._format.name

    def scheme(self, layer: Layer) -> Scheme | None:
        try:
            return self._format.scheme(self._block, layer)
        except (KeyError, TypeError) as error:
            raise QuantizationError(f"{self.name()} cannot read its block: {error!r}") from error

    def default_scheme(self, stored: bool) -> Scheme | None:
        return self.scheme(Layer("", "linear", None, stored))

    def formats(self) -> tuple[WeightFormat, ...]:
        return self._format.weight_formats

    @cached_property
    def _format(self) -> CheckpointFormat:
        return get_format(str(producer(self._block)))


def stored_class(block: Block) -> type[QuantConfig]:
    """The config class for a checkpoint's flat block."""
    name = producer(block) or ""
    if name not in METHODS and name in FORMATS and get_format(name).defines("scheme"):
        return FormatConfig
    return METHODS.get(method_name(block, METHODS))
