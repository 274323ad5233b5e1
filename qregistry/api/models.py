"""Loading and quantizing whole models."""

import pkgutil
from collections.abc import Mapping
from dataclasses import replace
from os import PathLike
from typing import Any

import numpy as np

from qregistry.backend import Backend, backend_of, get_backend
from qregistry.base.errors import QuantizationError, abbreviate, unknown_choice, warn
from qregistry.checkpoint import Checkpoint
from qregistry.checkpoint.folder import FILE_OPTIONS
from qregistry.checkpoint.hub import HUB_OPTIONS
from qregistry.config.base import build_config
from qregistry.config.components import expand_policy
from qregistry.config.flags import Spec, read_flag
from qregistry.config.resolution import resolve, resolve_quietly
from qregistry.kernels import check_activations
from qregistry.loading import Loader, Plan, models
from qregistry.loading.folds import restore_folds
from qregistry.loading.mapping import Sources
from qregistry.naming.names import without_numbers
from qregistry.writing.pretrained import intercept_saves
from qregistry.writing.source import origin


def load(
    path: str | PathLike,
    quantization: Spec = None,
    backend: str | None = None,
    device: Any = None,
    dtype: Any = None,
    activations: str = "auto",
    kv_cache: str | None = "auto",
    tensor_parallel_size: int = 1,
    dynamic_load_weight: bool = False,
    **options: Any,
) -> Any:
    """Load a folder or hub id, quantizing float weights layer by layer if that is asked for.

    Args:
        quantization: As for `resolve`. A quantized checkpoint needs none.
        backend: `torch` or `paddle`; by default the one that is installed.
        device: By default a GPU if there is one.
        dtype: Of the inputs and of all that stays float; by default the checkpoint's.
        activations: `auto` quantizes inputs where the device has that product, `native` always
            follows the scheme, and `a16` never quantizes them.
        kv_cache: `auto` follows the config, None keeps a float cache, or a cache type.
        tensor_parallel_size: The number of processes that share each layer.
        dynamic_load_weight: Build the model with zeros for weights; see `update_weights`.
        options: Passed to the model library, such as `revision` and `device_map`.
    """
    check_activations(activations)
    flag = read_flag(quantization)
    hub_options = {key: options.pop(key) for key in HUB_OPTIONS if key in options}
    file_options = {key: options[key] for key in FILE_OPTIONS if key in options}
    checkpoint = Checkpoint.of(path, **hub_options, **file_options)
    if checkpoint.is_diffusers:
        if backend not in (None, "torch") or tensor_parallel_size != 1 or dynamic_load_weight:
            raise QuantizationError("a diffusers model loads on torch, whole and with its weights")
        if kv_cache not in ("auto", None):
            raise QuantizationError("a diffusers model has no KV cache; leave out kv_cache")
        diffusion = pkgutil.resolve_name("qregistry_torch.diffusers.pipelines:load")
        return diffusion(path, flag, device, dtype, activations, **hub_options, **options)
    if checkpoint.remote and not dynamic_load_weight:
        resolve_quietly(flag, checkpoint)  # a broken flag should not wait for a download
        checkpoint = Checkpoint.of(path, weights=True, **hub_options, **file_options)
    config = resolve(flag, checkpoint, tensor_parallel_size, dynamic_load_weight)
    if dynamic_load_weight:
        checkpoint.tensors = {}
    plan, empty = Plan(checkpoint, config), dynamic_load_weight
    loader = Loader(plan, get_backend(backend), activations, tensor_parallel_size, empty)
    model = loader.backend.load(loader, device, dtype, **options)
    finish_loading(model, loader, kv_cache)
    return model


def load_weights(
    model: Any,
    path: str | PathLike,
    quantization: Spec = None,
    activations: str = "auto",
    kv_cache: str | None = "auto",
    tensor_parallel_size: int = 1,
) -> Any:
    """Load a checkpoint into a float model that you built, in place. See `load`."""
    check_activations(activations)
    plan = _plan(path, quantization, tensor_parallel_size)
    loader = Loader(plan, backend_of(model), activations, tensor_parallel_size)
    loader.load_into(model)
    finish_loading(model, loader, kv_cache)
    return model


def quantize(
    model: Any, quantization: Spec, calibration: Any = None, activations: str = "auto"
) -> Any:
    """Quantize the float layers of a torch Module or a Paddle Layer, in place.

    Args:
        quantization: As for `resolve`.
        calibration: `self`, text files, or batches of the model's inputs.
        activations: As for `load`.
    """
    check_activations(activations)
    if any(cls.__name__ == "DiffusionPipeline" for cls in type(model).__mro__):
        diffusion = pkgutil.resolve_name("qregistry_torch.diffusers.pipelines:quantize")
        return diffusion(model, read_flag(quantization), calibration, activations)
    backend = backend_of(model)
    with backend.full_precision(), backend.without_adapters(model) as base:
        _quantize(base, backend, quantization, calibration, activations)
    return model


def _quantize(
    model: Any, backend: Backend, quantization: Spec, calibration: Any, activations: str
) -> None:
    settings, calibrated = settings_of(model), calibration is not None
    flag = expand_policy(
        read_flag(quantization), settings, lambda: dict(backend.modules(model)), calibrated
    )
    config = resolve(flag, settings)
    if config is None:
        return
    slots = list(backend.slots(model))
    chosen = models.select(slots, config)
    done = [name for name, _ in models.quantized_layers(model)]
    if not chosen and not config.kv_cache:
        state = "is already quantized" if done else "has no layer that this method quantizes"
        warn(f"the model {state}; {config.name()} changes nothing")
        return
    names = done + [layer.name for slot in slots for layer in slot.layers()]
    has_experts = any(slot.kind == "expert" for slot in slots)
    models.warn_of_idle_options(config, config.unused_rules(names), has_experts)
    models.check_weights(model, chosen, backend)
    applied = getattr(model, "qregistry", None) or models.QuantizationState(config, origin(model))
    applied = replace(applied, config=applied.config or config)
    if config.kv_cache and config.kv_cache != applied.cache:
        applied = replace(applied, cache=config.kv_cache, cache_scales={})
        backend.attach_cache(model, trial=applied)
    if calibration is None:
        for slot, _ in chosen:
            models.convert(slot, config, backend, activations)
    else:
        calibrate = pkgutil.resolve_name("qregistry.calibration:calibrate")
        calibrate(model, chosen, applied, calibration, activations)
    _finish(model, applied, backend)


def read_weight(path: str | PathLike, module_name: str, quantization: Spec = None) -> np.ndarray:
    """A layer's weight as float32 [out, in]. An expert's is `<experts>.<e>.<projection>`."""
    entries = _plan(path, quantization).entries
    source = Sources(entries).find(module_name)
    if not source:
        raise unknown_choice(
            "layer", module_name, list(dict.fromkeys(map(without_numbers, entries)))[:30]
        )
    parts = [entries[name] for name in source.names]
    arrays = [e.weight().dequantize() if e.scheme else e.module.read_weight() for e in parts]
    return source.floats(arrays).astype(np.float32, copy=False)


def finish_loading(model: Any, loader: Loader, kv_cache: str | None = "auto") -> None:
    """Quantize what could not be streamed, and report what the plan did not get."""
    restore_folds(loader)
    plan, backend, config = loader.plan, loader.backend, loader.plan.config
    if config:
        # transformers rearranges some weights as it loads; a plugin may make its own layers.
        left = [slot for slot in backend.slots(model) if not loader.keeps_float(slot)]
        for slot, _ in models.select(left, config):
            models.convert(slot, config, backend, loader.activations)
        if unknown_layers := loader.unclassified():
            warn(
                f"these layers are of no known kind and stay float: {abbreviate(unknown_layers)}. "
                "A rule that names them quantizes them."
            )
        has_experts = any(entry.layer.is_expert for entry in plan.entries.values())
        models.warn_of_idle_options(config, plan.unused_rules(), has_experts or not plan.entries)
    cache = plan.cache
    if kv_cache != "auto":
        cache = (
            None if kv_cache is None else build_config({"kv_cache_quant_type": kv_cache}).kv_cache
        )
    scales = plan.cache_scales if cache is None or cache == plan.cache else {}
    applied = models.QuantizationState(
        config, plan.checkpoint.folder, cache, scales, shards=loader.shards
    )
    with backend.full_precision():
        _finish(model, applied, backend)


def _finish(model: Any, applied: models.QuantizationState, backend: Backend) -> None:
    model.qregistry = applied
    backend.finish(model)
    intercept_saves()
    if applied.cache:
        backend.attach_cache(model)
    if applied.runtime or (applied.config and applied.config.runtime is not None):
        pkgutil.resolve_name("qregistry.steps:attach_stored")(model)


def _plan(path: str | PathLike, quantization: Spec, ranks: int = 1) -> Plan:
    checkpoint = Checkpoint.of(path, weights=True)
    checkpoint.require_weights()
    return Plan(checkpoint, resolve(quantization, checkpoint, ranks))


def settings_of(model: Any) -> dict[str, Any] | None:
    """A live model's config.json, as far as it bears on a flag."""
    config: Any = getattr(model, "config", None)
    if not hasattr(config, "to_dict") and not isinstance(config, Mapping):
        return None
    settings = dict(config if isinstance(config, Mapping) else config.to_dict())
    settings |= settings.pop("text_config", None) or {}
    for key in ("quantization_config", "compression_config", "is_quantized"):
        settings.pop(key, None)
    return settings | {"architectures": settings.get("architectures") or [type(model).__name__]}
