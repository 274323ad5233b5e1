"""Making a model pack whichever cache it is given or makes for itself."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from qregistry.base.arrays import Module
from qregistry.base.errors import QuantizationError, abbreviate, error_context, warn
from qregistry.kernels.cache.codec import CacheCodec, dynamic_table, static_table
from qregistry.loading.cache_scales import CacheScales
from qregistry.loading.library import NO_LIBRARY, ModelLibrary
from qregistry.loading.state import QuantizationState
from qregistry.naming.names import canonical

from .layer import CacheLayerSpec, PackedLayer
from .probe import Probe, Sample

_packs = ContextVar("packs", default=True)


@dataclass(eq=False)
class Packer:
    """A hook on the first attention module. It replaces a cache's float layers, in place."""

    layer_class: type[PackedLayer]
    specs: dict[int, CacheLayerSpec] = field(default_factory=dict)
    ignores_scales: bool = False

    def __call__(self, module: Module, args: tuple, kwargs: dict) -> None:
        if not (self.specs and _packs.get()):
            return
        if (cache := self.layer_class.cache_among(args, kwargs)) is None:
            return
        layers = getattr(cache, "layers", [])
        while getattr(cache, "layer_class_to_replicate", None) and len(layers) <= max(self.specs):
            layers.append(cache.layer_class_to_replicate())
        found = {index: layers[index] if index < len(layers) else None for index in self.specs}
        floats = {i: layer for i, layer in found.items() if not isinstance(layer, PackedLayer)}
        offloads = getattr(cache, "offloading", False)
        if offloads or any(
            type(each) not in self.layer_class.float_layers for each in floats.values()
        ):
            raise QuantizationError(
                f"this model's KV cache is quantized, which {'an offloaded' if offloads else 'a'} "
                f"{type(cache).__name__} cannot hold. Use the default cache, or load the model "
                "with kv_cache=None"
            )
        for index, layer in floats.items():
            layers[index] = self.layer_class(self.specs[index], layer)


def packer_of(modules: Iterable[Any]) -> Packer | None:
    hooks = (hook for module in modules for hook in module._forward_pre_hooks.values())
    return next((hook for hook in hooks if isinstance(hook, Packer)), None)


@contextmanager
def float_caches() -> Iterator[None]:
    """For a while, and in this thread, new caches stay float."""
    token = _packs.set(False)
    try:
        yield
    finally:
        _packs.reset(token)


def attach(
    model: Module,
    library: ModelLibrary,
    layer_class: type[PackedLayer],
    trial: QuantizationState | None = None,
) -> None:
    """Follow the model's state, in place of any earlier attachment, or only check a `trial`."""
    modules: dict[str, Any] = dict(layer_class.backend.modules(model))
    inner = next((each for each in modules.values() if isinstance(each, library.model_class)), None)
    if inner is None:
        NO_LIBRARY.attach_cache(model, trial)
        return
    attached = packer_of(modules.values())
    packer = attached or Packer(layer_class)
    try:
        with float_caches():
            probe = _probe(inner, modules, layer_class)
    except QuantizationError as error:
        raise QuantizationError(
            f"{type(inner).__name__} cannot have a quantized KV cache: {error}. Leave out "
            "kv_cache_quant_type, or load it with kv_cache=None"
        ) from error.__cause__
    state = trial or QuantizationState.of(model)
    ignores_scales = _has_unfit_scales(inner, probe, state)
    samples = _scaled(probe.samples, state)
    specs = _specs(samples, replace(state, cache_scales={}) if ignores_scales else state)
    if trial:
        return
    if ignores_scales and not packer.ignores_scales:
        warn(
            f"{type(inner).__name__} caches latents, which its stored KV scales do not describe, "
            "so the cache computes dynamic scales; a save still keeps the stored ones"
        )
    packer.specs = specs
    packer.ignores_scales = ignores_scales
    if not attached:
        probe.first.register_forward_pre_hook(packer, with_kwargs=True)


def _probe(model: Any, modules: dict[str, Any], layer_class: type[PackedLayer]) -> Probe:
    if getattr(model.config, "is_encoder_decoder", False):
        raise QuantizationError("it is an encoder-decoder model")
    probe = Probe(model, modules, layer_class)
    if not probe.samples:
        raise QuantizationError("it puts no keys and values into a standard cache")
    for index, sample in probe.samples.items():
        layer, keys, values = probe.cache.layers[index], sample.keys, sample.values
        if type(layer) not in layer_class.float_layers:
            raise QuantizationError(f"{sample.name} needs a {type(layer).__name__}")
        if keys.ndim != 3 or keys.shape[:2] != values.shape[:2]:
            raise QuantizationError(f"the keys and values of {sample.name} differ in their heads")
    return probe


def _has_unfit_scales(model: Any, probe: Probe, state: QuantizationState) -> bool:
    """Latent attention caches one compressed head, but producers measure the expanded ones."""
    if (
        not (state.cache and state.cache_scales)
        or state.cache.per_channel
        or state.cache.zero_point
    ):
        return False
    config = getattr(model.config, "text_config", None) or model.config
    rank = getattr(config, "kv_lora_rank", None)
    tensors = [each for sample in probe.samples.values() for each in (sample.keys, sample.values)]
    return any(len(each) == 1 and each.shape[2] == rank for each in tensors)


def _scaled(samples: dict[int, Sample], state: QuantizationState) -> dict[int, Sample]:
    """A layer that the producer gave no scales keeps a float cache.

    Scales may be left over: a vision tower, a drafting block or a layer that shares another's keys
    caches nothing here.
    """
    stored = set(map(canonical, state.cache_scales))
    scaled = {index: each for index, each in samples.items() if canonical(each.name) in stored}
    if stored and not scaled:
        raise QuantizationError(
            f"there are KV scales for {abbreviate(state.cache_scales)}, but the model caches "
            "nothing under that name; kv_cache=None keeps a float cache"
        )
    return scaled or samples


def _specs(samples: dict[int, Sample], state: QuantizationState) -> dict[int, CacheLayerSpec]:
    stored = {canonical(name): scales for name, scales in state.cache_scales.items()}
    specs = {}
    for index, sample in samples.items():
        with error_context(sample.name):
            specs[index] = _spec(sample, stored.get(canonical(sample.name)), state)
    return specs


def _spec(sample: Sample, scales: CacheScales | None, state: QuantizationState) -> CacheLayerSpec:
    scheme, keys, values, queries = state.cache, sample.keys, sample.values, sample.queries
    assert scheme is not None
    heads = len(keys)
    sizes = keys.shape[2], values.shape[2]
    if scheme.number.bits == 4 and any(size % 2 for size in sizes):
        raise QuantizationError(f"{scheme.type} needs heads of an even size; use an 8-bit type")
    group = 0 if queries is None else len(queries) // heads
    if scales is None:
        met = None if queries is None else queries.reshape(heads, -1, sizes[0])
        tables = [dynamic_table(keys, met), dynamic_table(values)]
    else:
        rank, ranks = _share(sample.name, state)
        pairs = (scales.k_scale, scales.k_zero_point), (scales.v_scale, scales.v_zero_point)
        tables = [
            np.split(static_table(*pair, heads * ranks, size), ranks)[rank]
            for pair, size in zip(pairs, sizes, strict=True)
        ]
    fields = 0 if scales else 1 + scheme.zero_point
    codecs = CacheCodec(scheme, sizes[0], fields), CacheCodec(scheme, sizes[1], fields)
    return CacheLayerSpec(sample.name, codecs, (tables[0], tables[1]), group)


def _share(attention: str, state: QuantizationState) -> tuple[int, int]:
    """Under tensor parallelism, which part of the heads this process has, and of how many."""
    for leaf in ("k_proj", "qkv_proj"):
        if (shard := state.shards.get(f"{attention}.{leaf}")) and not shard.style.whole:
            return shard.rank, shard.size
    return 0, 1
