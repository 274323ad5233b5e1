"""Quantizing a model that is already in memory, and the record that a quantized model carries."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from qregistry.backend import Backend, Slot, backend_of
from qregistry.base.arrays import FLOATS, all_finite
from qregistry.base.errors import QuantizationError, abbreviate, error_context, warn
from qregistry.config.base import Decision, QuantConfig
from qregistry.layers.linear import LinearMethod, PackedLinearMethod
from qregistry.numerics.scheme import CacheScheme
from qregistry.parallel import Shard

from .cache_scales import CacheScales


@dataclass
class QuantizationState:
    """What was done to a model; it is the model's `qregistry` attribute."""

    config: QuantConfig | None
    folder: Path | None = None
    cache: CacheScheme | None = None
    cache_scales: dict[str, CacheScales] = field(default_factory=dict)
    runtime: dict[str, Any] | None = None  # policies to save with it, if not its config's
    shards: dict[str, Shard] = field(default_factory=dict)  # under tensor parallelism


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


def quantized_layers(model: Any) -> Iterator[tuple[str, Any]]:
    """The layers that hold a packed weight, by name."""
    for name, layer in backend_of(model).modules(model):
        if isinstance(getattr(layer, "quant_method", None), PackedLinearMethod):
            yield name, layer


def select(slots: list[Slot], config: QuantConfig) -> list[tuple[Slot, Decision]]:
    """The float layers that a config quantizes. Warns of what it asks for in vain."""
    chosen, blocked = [], []
    for slot in slots:
        first, *others = (config.decide(layer) for layer in slot.layers())
        if any(other.scheme != first.scheme for other in others):
            raise QuantizationError(f"{slot.name}: rules must treat a layer's experts alike")
        if first.scheme or first.by_own_layers:
            if slot.obstacle:
                blocked.append(f"{slot.name} ({slot.obstacle})")
            else:
                chosen.append((slot, first))
    if blocked:
        warn(f"these layers stay float: {abbreviate(blocked)}")
    return chosen


def convert(slot: Slot, config: QuantConfig, backend: Backend, activations: str) -> None:
    """Quantize one layer from its own float weight."""
    layer = slot.open()
    method: LinearMethod | None = config.get_quant_method(layer, slot.name)
    if method is None:
        return
    if isinstance(method, PackedLinearMethod):
        method.activations = activations
    with error_context(slot.name or "the layer"), backend.full_precision():
        method.create_weights(layer)
        method.process_weights_after_loading(layer)
    backend.adopt(layer, method)


def check_weights(model: Any, chosen: list[tuple[Slot, Decision]], backend: Backend) -> None:
    """Find bad weights before the first layer changes, so that a failure loses nothing."""
    state = backend.state(model)
    for slot, decision in chosen:
        names = [slot.name, *(f"{layer.name}.weight".lstrip(".") for layer in slot.layers())]
        with error_context(slot.name or "the layer"):
            if any(name in AdapterNeeds.of(model).floats for name in names):
                raise QuantizationError(
                    "an adapter's target_parameters need it in float; skip it, or merge the adapter"
                )
            block = decision.scheme and decision.scheme.hadamard
            if block and slot.shape[1] % block:
                raise QuantizationError(
                    f"the Hadamard block {block} does not divide {slot.shape[1]}"
                )
            for weight in (state[name] for name in names if name in state):
                dtype = backend.dtype(weight)
                if dtype not in FLOATS or backend.device(weight).type == "meta":
                    raise QuantizationError(
                        f"its weight must hold {', '.join(FLOATS)} values; it is {dtype} on "
                        f"{backend.device(weight)}"
                    )
                if not all_finite(backend.array(weight)):
                    raise QuantizationError(
                        "its weight holds NaN or infinity; the model is damaged"
                    )


def warn_of_idle_options(config: QuantConfig, unused_rules: list[str], has_experts: bool) -> None:
    if unused_rules:
        warn(f"these rules match no layer: {abbreviate(unused_rules, 10)}")
    if not has_experts and (message := config.warning_without_experts()):
        warn(message)
