"""Making a model pack whichever cache it is given or makes for itself."""

from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np

from qregistry.base.errors import QuantizationError, abbreviate, error_context, warn
from qregistry.kernels.cache.codec import CacheCodec, dynamic_table, static_table
from qregistry.loading.cache_scales import CacheScales
from qregistry.loading.models import QuantizationState
from qregistry.naming.names import canonical

from .layer import CacheLayerSpec, PackedLayer
from .probe import Library, Probe, Sample


class Packer:
    """A hook on the first attention module. It replaces a cache's float layers, in place."""

    def __init__(self, library: Library, recipes: dict[int, CacheLayerSpec]) -> None:
        self.library, self.recipes = library, recipes

    def __call__(self, module: Any, args: tuple, kwargs: dict) -> None:
        library = self.library
        if not self.recipes or (cache := library.cache_among(args, kwargs)) is None:
            return
        layers = getattr(cache, "layers", [])
        while getattr(cache, "layer_class_to_replicate", None) and len(layers) <= max(self.recipes):
            layers.append(cache.layer_class_to_replicate())
        found = {index: layers[index] if index < len(layers) else None for index in self.recipes}
        floats = {i: layer for i, layer in found.items() if not isinstance(layer, PackedLayer)}
        offloads = getattr(cache, "offloading", False)
        if offloads or not all(map(library.can_replace, floats.values())):
            raise QuantizationError(
                f"this model's KV cache is quantized, which {'an offloaded' if offloads else 'a'} "
                f"{type(cache).__name__} cannot hold. Use the default cache, or load the model "
                "with kv_cache=None"
            )
        for index, layer in floats.items():
            layers[index] = library.layer(self.recipes[index], layer)


def attach(model: Any, library: Library, trial: QuantizationState | None = None) -> None:
    """Follow `model.qregistry`, in place of any earlier attachment, or only check a `trial`."""
    modules = dict(library.backend.modules(model))
    inner = next((each for each in modules.values() if isinstance(each, library.model)), None)
    if inner is None:
        pass_over(model, trial)
        return
    earlier = [
        hook
        for module in modules.values()
        for hook in module._forward_pre_hooks.values()
        if isinstance(hook, Packer)
    ]
    try:
        with ExitStack() as stack:
            for hook in earlier:  # the probe looks at a float cache
                stack.callback(setattr, hook, "recipes", hook.recipes)
                hook.recipes = {}
            probe = _probe(library, inner, modules)
    except QuantizationError as error:
        raise QuantizationError(
            f"{type(inner).__name__} cannot have a quantized KV cache: {error}. Leave out "
            "kv_cache_quant_type, or load it with kv_cache=None"
        ) from error.__cause__
    applied = trial or model.qregistry
    by_channel = applied.cache and (applied.cache.per_channel or applied.cache.zero_point)
    if _caches_latents(inner, probe) and not by_channel:
        # Producers measure the expanded keys and values, so their scales do not fit the latents.
        applied = replace(applied, cache_scales={})
    recipes = _recipes(probe.samples, applied)
    if trial:
        return
    if earlier:
        earlier[0].recipes = recipes
    else:
        probe.first.register_forward_pre_hook(Packer(library, recipes), with_kwargs=True)


def pass_over(model: Any, trial: QuantizationState | None) -> None:
    if not trial:
        warn(
            f"{type(model).__name__} holds no transformers or paddleformers model, so any KV cache "
            "that it has stays float; kv_cache=None leaves the cache out"
        )


def _probe(library: Library, model: Any, modules: dict[str, Any]) -> Probe:
    if getattr(model.config, "is_encoder_decoder", False):
        raise QuantizationError("it is an encoder-decoder model")
    probe = Probe(library, model, modules)
    if not probe.samples:
        raise QuantizationError("it puts no keys and values into a standard cache")
    for index, sample in probe.samples.items():
        layer, keys, values = probe.cache.layers[index], sample.keys, sample.values
        if not library.can_replace(layer):
            raise QuantizationError(f"{sample.name} needs a {type(layer).__name__}")
        if keys.ndim != 3 or keys.shape[:2] != values.shape[:2]:
            raise QuantizationError(f"the keys and values of {sample.name} differ in their heads")
    return probe


def _caches_latents(model: Any, probe: Probe) -> bool:
    """Whether it caches DeepSeek's compressed keys and values, which all heads share."""
    config = getattr(model.config, "text_config", None) or model.config
    rank = getattr(config, "kv_lora_rank", None)
    tensors = [each for sample in probe.samples.values() for each in (sample.keys, sample.values)]
    return any(len(each) == 1 and each.shape[2] == rank for each in tensors)


def _recipes(samples: dict[int, Sample], applied: QuantizationState) -> dict[int, CacheLayerSpec]:
    stored = {canonical(name): scales for name, scales in applied.cache_scales.items()}
    names = [canonical(sample.name) for sample in samples.values()]
    if stray := [name for name in applied.cache_scales if canonical(name) not in names]:
        raise QuantizationError(
            f"there are KV scales for {abbreviate(stray)}, but the model caches nothing under that "
            "name; kv_cache=None keeps a float cache"
        )
    recipes = {}
    for (index, sample), name in zip(samples.items(), names, strict=True):
        with error_context(sample.name):
            if stored and name not in stored:
                raise QuantizationError(
                    "its KV scales are missing, while other layers have theirs; kv_cache=None "
                    "keeps a float cache"
                )
            recipes[index] = _recipe(sample, stored.get(name), applied)
    return recipes


def _recipe(
    sample: Sample, scales: CacheScales | None, applied: QuantizationState
) -> CacheLayerSpec:
    scheme, keys, values, queries = applied.cache, sample.keys, sample.values, sample.queries
    assert scheme is not None
    heads, sizes = len(keys), (keys.shape[2], values.shape[2])
    if scheme.number.bits == 4 and any(size % 2 for size in sizes):
        raise QuantizationError(f"{scheme.type} needs heads of an even size; use an 8-bit type")
    group = 0 if queries is None else len(queries) // heads
    if scales is None:
        met = None if queries is None else queries.reshape(heads, -1, sizes[0])
        tables = [dynamic_table(keys, met), dynamic_table(values)]
    else:
        rank, ranks = _share(sample.name, applied)
        pairs = (scales.k_scale, scales.k_zero_point), (scales.v_scale, scales.v_zero_point)
        tables = [
            np.split(static_table(*pair, heads * ranks, size), ranks)[rank]
            for pair, size in zip(pairs, sizes, strict=True)
        ]
    fields = 0 if scales else 1 + scheme.zero_point
    codecs = CacheCodec(scheme, sizes[0], fields), CacheCodec(scheme, sizes[1], fields)
    return CacheLayerSpec(sample.name, codecs, (tables[0], tables[1]), group)


def _share(attention: str, applied: QuantizationState) -> tuple[int, int]:
    """Under tensor parallelism, which part of the heads this process has, and of how many."""
    for leaf in ("k_proj", "qkv_proj"):
        if (shard := applied.shards.get(f"{attention}.{leaf}")) and not shard.style.whole:
            return shard.rank, shard.size
    return 0, 1
