"""What a quantized model carries: the record of what was done to it, and its packed layers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from qregistry.backend import backend_of
from qregistry.base.arrays import Module
from qregistry.config.base import QuantConfig
from qregistry.layers.linear import packed_method
from qregistry.layers.patches import NeedsPatches
from qregistry.numerics.scheme import CacheScheme
from qregistry.parallel import Shard

from .cache_scales import CacheScales


@dataclass
class QuantizationState(NeedsPatches):
    """What was done to a model; it is the model's `qregistry` attribute."""

    config: QuantConfig | None
    folder: Path | None = None
    cache: CacheScheme | None = None
    cache_scales: dict[str, CacheScales] = field(default_factory=dict)
    runtime: dict[str, Any] | None = None  # policies to save with it, if not its config's
    shards: dict[str, Shard] = field(default_factory=dict)  # under tensor parallelism
    variant: str | None = None  # of the weights in `folder`
    size_plan: dict[str, Any] | None = None  # what a size target chose, with its rules

    @classmethod
    def of(cls, model: object) -> "QuantizationState":
        """A model's state, or a new and empty one."""
        return getattr(model, "qregistry", None) or cls(None)

    def attach(self, model: object) -> None:
        model.qregistry = self  # type: ignore[attr-defined]

    def policies(self) -> Any:
        """The `runtime` block to save with the model, not yet validated."""
        return self.config.runtime if self.runtime is None and self.config else self.runtime


@dataclass(frozen=True)
class AdapterNeeds:
    """What a model's adapters need of it. The model carries this while they are taken out.

    Attributes:
        no_folds: Names an adapter that cannot follow calibration's channel factors.
        floats: The parameters that an adapter adds itself to, and which must stay float.
    """

    NAME: ClassVar = "qregistry_adapter_needs"

    no_folds: str | None = None
    floats: Sequence[str] = ()

    @classmethod
    def of(cls, model: object) -> "AdapterNeeds":
        return vars(model).get(cls.NAME) or cls()


def quantized_layers(model: Module) -> Iterator[tuple[str, Module]]:
    """The layers that hold a packed weight, by name."""
    for name, layer in backend_of(model).modules(model):
        if packed_method(layer):
            yield name, layer
