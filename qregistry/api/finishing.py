"""The last step of loading and of quantizing, once a model's layers have been replaced."""

from collections.abc import Callable

from qregistry.backend import Slot, backend_of
from qregistry.base.arrays import Module
from qregistry.base.errors import abbreviate, warn
from qregistry.config.base import Decision, build_config
from qregistry.loading import Loader
from qregistry.loading.folds import restore_folds
from qregistry.loading.library import language_library, libraries_in, without_adapters
from qregistry.loading.quantizing import convert, select, warn_of_idle_options
from qregistry.loading.state import QuantizationState

Calibrate = Callable[[Module, list[tuple[Slot, Decision]], QuantizationState], None]


def finish_loading(
    model: Module, loader: Loader, kv_cache: str | None = "auto", calibrate: Calibrate | None = None
) -> None:
    """Quantize what could not be streamed, and report what the plan did not get.

    If there is a `calibrate`, it is given those layers, and the state for the cache's scales.
    """
    restore_folds(loader)
    plan = loader.plan
    backend = loader.backend
    config = plan.config
    state = _state_of(loader, kv_cache)
    if loader.dequantized:
        warn(
            "these weights are stored quantized, but their modules cannot hold them packed, so "
            f"they are dequantized: {abbreviate(loader.dequantized)}"
        )
    if config or calibrate:
        # transformers rearranges some weights as it loads; a plugin may make its own layers.
        with without_adapters(model) as base:
            left = [slot for slot in backend.slots(base) if not loader.keeps_float(slot)]
            chosen = select(left, config) if config else []
            if calibrate:
                calibrate(base, chosen, state)
            elif config:
                for slot, _ in chosen:
                    convert(slot, config, backend, loader.activations)
    if config:
        if held := loader.held_in_float():
            warn(f"these weights stay float, as no module holds them packed: {abbreviate(held)}")
        if unknown_layers := loader.unclassified():
            warn(
                f"these layers are of no known kind and stay float: {abbreviate(unknown_layers)}. "
                "A rule that names them quantizes them."
            )
        has_experts = any(each.layer.is_expert for each in plan.entries.values())
        warn_of_idle_options(config, plan.unused_rules(), has_experts or not plan.entries)
    with backend.full_precision():
        finish(model, state)


def _state_of(loader: Loader, kv_cache: str | None) -> QuantizationState:
    plan = loader.plan
    if kv_cache == "auto":
        cache = plan.cache
    elif kv_cache is None:
        cache = None
    else:
        cache = build_config({"kv_cache_quant_type": kv_cache}).kv_cache
    scales = plan.cache_scales if cache is None or cache == plan.cache else {}
    source = plan.checkpoint
    return QuantizationState(
        plan.config, source.folder, cache, scales, shards=loader.shards, variant=source.variant
    )


def finish(model: Module, state: QuantizationState) -> None:
    """Give a model its state, and the cache and the step policy that the state asks for."""
    state.attach(model)
    for library in list(libraries_in(model)):
        library.finish(model)
    backend_of(model).finish(model)
    if state.cache:
        language_library(model).attach_cache(model)
    if (policies := state.policies()) is not None:
        from qregistry.steps.schedule import attach_stored  # `explain` never needs it

        attach_stored(model, policies)
