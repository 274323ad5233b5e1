"""Quantizing a model or a pipeline that is already in memory."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

from qregistry.backend import backend_of
from qregistry.base.arrays import Module
from qregistry.base.errors import QuantizationError, error_context, warn
from qregistry.checkpoint import Checkpoint
from qregistry.config.components import expand_policy
from qregistry.config.flags import Flag, Spec, read_flag
from qregistry.config.resolution import resolve
from qregistry.kernels import check_activations
from qregistry.loading.library import language_library, pipeline_library, without_adapters
from qregistry.loading.quantizing import check_weights, convert, select, warn_of_idle_options
from qregistry.loading.state import QuantizationState, quantized_layers
from qregistry.sizing.target import SizeTarget
from qregistry.writing.source import origin

from .finishing import finish

Model = TypeVar("Model", bound=Module)


def quantize(
    model: Model,
    quantization: Spec = None,
    calibration: object = None,
    activations: str = "auto",
    target_size: SizeTarget | int | str | None = None,
    target_bits: float | None = None,
    target_format: str | None = None,
) -> Model:
    """Quantize the float layers of a torch Module, a Paddle Layer or a pipeline, in place.

    Args:
        quantization: As for `resolve`.
        calibration: `quick`, `self`, text files, or batches of the model's inputs.
        activations: As for `load`.
        target_size: In place of a method, the most that the saved weights may take, such as `90MB`.
            Each layer gets the width that suits it. The calibration is `self` by default.
        target_bits: The same, in bits for each parameter.
        target_format: The format in which the model will be saved, which limits the widths.
    """
    check_activations(activations)
    flag = read_flag(quantization)
    target = size_target(flag, target_size, target_bits, target_format)
    if library := pipeline_library(model):
        if target:
            raise QuantizationError(
                "a size target is for one model; pass the pipeline's denoiser, and its inputs"
            )
        if calibration is not None:
            calibration = library.calibration(model, calibration)
        for name, denoiser in library.denoisers(model).items():
            with error_context(name):
                quantize(denoiser, flag, calibration, activations)
        library.follow_steps(model)
    else:
        with backend_of(model).full_precision(), without_adapters(model) as base:
            if target:
                _quantize_to(base, target, calibration, activations)
            else:
                _quantize(base, flag, calibration, activations)
    return model


def size_target(
    flag: Flag | None, size: SizeTarget | int | str | None, bits: float | None, format: str | None
) -> SizeTarget | None:
    target = SizeTarget.of(size, bits, format)
    if target and flag:
        raise QuantizationError("a size target chooses the methods; name one or the other")
    return target


def _quantize_to(model: Module, target: SizeTarget, calibration: object, activations: str) -> None:
    from .sizing import calibration_for, fit_model, record  # `explain` never needs it

    options = calibration_for(calibration)
    allocation = fit_model(model, target, options)
    _quantize(model, read_flag(allocation.rules()), options, activations)
    record(model, allocation)


def _quantize(model: Module, flag: Flag | None, calibration: object, activations: str) -> None:
    backend = backend_of(model)
    settings = settings_of(model)
    is_calibrated = calibration is not None
    is_static = sets_static_scales(calibration)
    flag = expand_policy(flag, settings, lambda: dict(backend.modules(model)), is_static)
    config = resolve(flag, settings)
    if config is None:
        return
    slots = list(backend.slots(model))
    chosen = select(slots, config)
    done = [name for name, _ in quantized_layers(model)]
    if not chosen and not config.kv_cache:
        reason = "is already quantized" if done else "has no layer that this method quantizes"
        warn(f"the model {reason}; {config.name()} changes nothing")
        return
    names = done + [layer.name for slot in slots for layer in slot.layers()]
    has_experts = any(slot.kind == "expert" for slot in slots)
    warn_of_idle_options(config, config.unused_rules(names), has_experts)
    check_weights(model, chosen, backend)
    state = getattr(model, "qregistry", None) or QuantizationState(config, origin(model))
    state = replace(state, config=state.config or config)
    if config.kv_cache and config.kv_cache != state.cache:
        state = replace(state, cache=config.kv_cache, cache_scales={})
        language_library(model).attach_cache(model, trial=state)
    if is_calibrated:
        from qregistry.calibration import calibrate  # `explain` never needs it

        calibrate(model, chosen, state, config, calibration, activations)
    else:
        for slot, _ in chosen:
            convert(slot, config, backend, activations)
    finish(model, state)


def require_float(checkpoint: Checkpoint) -> None:
    if checkpoint.quantization_block():
        raise QuantizationError(
            f"calibration starts from a float model, and {checkpoint.folder} is not one"
        )


def sets_static_scales(calibration: object) -> bool:
    if calibration is None:
        return False
    from qregistry.calibration import Calibration  # `explain` never needs it

    return not Calibration.of(calibration).is_quick


def settings_of(model: Module) -> dict[str, Any] | None:
    """A live model's config.json, as far as it bears on a flag."""
    config = getattr(model, "config", None)
    if isinstance(config, Mapping):
        settings = dict(config)
    elif to_dict := getattr(config, "to_dict", None):
        settings = dict(to_dict())
    else:
        return None
    settings |= settings.pop("text_config", None) or {}
    for key in ("quantization_config", "compression_config", "is_quantized"):
        settings.pop(key, None)
    return settings | {"architectures": settings.get("architectures") or [type(model).__name__]}
