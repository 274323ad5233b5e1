"""The block of qregistry's own format: each scheme, spelled out, with the layers that have it."""

from functools import cached_property
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, model_validator

from qregistry.base.options import Options, Size
from qregistry.config.base import QuantConfig
from qregistry.formats.base import WeightFormat
from qregistry.formats.native import VERSION, Native
from qregistry.naming.names import Layer, without_numbers
from qregistry.numerics.scheme import Scheme


def _scheme(fields: Any) -> dict[str, Any]:
    """Unlike other producers' keys, an unknown one here would change what the tensors mean."""
    try:
        scheme = Scheme.from_dict(fields)
    except (TypeError, AttributeError) as error:
        raise ValueError(f"not a scheme ({error})") from None
    if not scheme.weight or scheme.weight.scale == "model":
        raise ValueError("it needs a weight grid with a stored scale type")
    return scheme.to_dict()  # pydantic checks the type of each field


class Group(Options):
    scheme: Annotated[Scheme, BeforeValidator(_scheme)]
    layers: list[str]


class NativeConfig(QuantConfig):
    """Stored by qregistry, for schemes that no other format holds."""

    version: Size | None = None
    groups: list[Group] = []

    @model_validator(mode="before")
    @classmethod
    def _is_not_newer(cls, block: Any) -> Any:
        """Comes first, because a newer block may fail in other ways too."""
        version = str(block.get("version")).strip() if isinstance(block, dict) else ""
        if version.isdecimal() and int(version[:9]) > VERSION:
            raise ValueError(
                f"the checkpoint is in version {version:.9} of the qregistry format, and this "
                f"release reads up to version {VERSION}; upgrade qregistry"
            )
        return block

    @model_validator(mode="after")
    def _is_stored(self) -> Self:
        if self.version is None:
            raise ValueError(
                "this stored format needs its version. To write it, pass --format qregistry"
            )
        return self

    def scheme(self, layer: Layer) -> Scheme | None:
        return self._schemes.get(layer.name)

    def covers(self, layer: Layer) -> bool:
        return layer.name in self._schemes

    def schemes(self, stored: bool) -> dict[str, Scheme | None]:
        listed = {without_numbers(name): scheme for name, scheme in self._schemes.items()}
        return super().schemes(stored) | listed

    def is_cache_only(self) -> bool:
        return not self.groups and self.kv_cache_quant_type is not None

    def formats(self) -> tuple[WeightFormat, ...]:
        return (Native(self.version or VERSION),)

    @cached_property
    def _schemes(self) -> dict[str, Scheme]:
        return {name: group.scheme for group in self.groups for name in group.layers}
