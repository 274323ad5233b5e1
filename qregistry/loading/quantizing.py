"""Quantizing a model that is already in memory."""

from dataclasses import replace

from qregistry.backend import Backend, Slot
from qregistry.base.arrays import FLOATS, Module, all_finite
from qregistry.base.errors import QuantizationError, abbreviate, error_context, warn
from qregistry.config.base import Decision, QuantConfig
from qregistry.layers.linear import PackedLinearMethod, packed_method, quantize_layer

from .state import AdapterNeeds
from .ties import find_ties


def select(slots: list[Slot], config: QuantConfig) -> list[tuple[Slot, Decision]]:
    """The float layers that a config quantizes. Warns of what it asks for in vain."""
    chosen = []
    blocked = []
    ties = find_ties(slots)
    for slot in slots:
        first, *others = (config.decide(layer) for layer in slot.layers())
        if tied := ties.get(slot.name):
            shared = _decide_tied(config, tied)
            if not shared.by_own_layers:
                slot, first = replace(slot, tied=tied), shared
        if any(other.scheme != first.scheme for other in others):
            raise QuantizationError(f"{slot.name}: rules must treat a layer's experts alike")
        if first.scheme or first.by_own_layers:
            if slot.obstacle:
                blocked.append(f"{slot.name} ({slot.obstacle})")
            else:
                chosen.append((slot, first))
    if blocked:
        warn(f"these layers stay float: {abbreviate(blocked)}")
    return sorted(chosen, key=lambda pair: _follows(pair[0]))


def _decide_tied(config: QuantConfig, tied: tuple[Slot, ...]) -> Decision:
    return config.decide_tied([slot.layers()[0] for slot in tied])


def _follows(slot: Slot) -> bool:
    """Whether it takes its weight from another slot, which must be quantized first."""
    return bool(slot.tied) and slot.tied[0].name != slot.name


def convert(slot: Slot, config: QuantConfig, backend: Backend, activations: str) -> None:
    """Quantize one layer from its own float weight, or give it that of the one it is tied to."""
    layer = slot.open()
    if _follows(slot) and (shared := packed_method(source := slot.tied[0].open())):
        shared.share(layer, source)
        return
    scheme = _decide_tied(config, slot.tied).scheme if slot.tied else None
    method = (
        PackedLinearMethod(scheme, backend) if scheme else config.get_quant_method(layer, slot.name)
    )
    if method is None:
        return
    if isinstance(method, PackedLinearMethod):
        method.activations = activations
    with error_context(slot.name or "the layer"):
        quantize_layer(layer, method, backend)


def check_weights(model: Module, chosen: list[tuple[Slot, Decision]], backend: Backend) -> None:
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
