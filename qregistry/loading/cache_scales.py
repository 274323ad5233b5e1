"""Calibrated KV-cache scales, in every spelling."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from qregistry.base.errors import QuantizationError, abbreviate, warn
from qregistry.checkpoint import Header
from qregistry.checkpoint.modules import StoredModule
from qregistry.naming.names import canonical
from qregistry.numerics.scheme import CacheScheme

FP8 = CacheScheme("float8_e4m3fn")

# Each gives the attention module, `k`, `v` or `kv`, and what the tensor is. FastDeploy's is first.
_SPELLINGS = [
    re.compile(r"(.+)\.cache([kv])_matmul\.activation_(scale|zero_point)"),
    re.compile(r"(.+?)(?:\.(?:k|v|qkv)_proj|(?<=attn)\.attn)?\.(k|v|kv)_(scale|zero_point)"),
    re.compile(r"(.+)\.([kv])_proj\.output_(scale)"),
]
_SUFFIXES = ("k", "v", "activation_", "output_")
_KEY_NORMS = ("k_norm", "k_layernorm", "key_layernorm")
# The rotary embedding turns pairs of channels, which makes a key up to √2 times as large, and YaRN
# adds up to 1.4. A power of two costs FP8 no precision, and rounds unturned keys as their producer.
_ROTARY_GROWTH = 2
_UNSUPPORTED = ("q_scale", "prob_scale", "k_bias", "v_bias")


@dataclass(frozen=True)
class CacheScales:
    """A value is `(code - zero) * scale`. Each is float32 [1], [heads] or [heads * head size]."""

    k_scale: np.ndarray
    v_scale: np.ndarray
    k_zero_point: np.ndarray | None = None
    v_zero_point: np.ndarray | None = None


@dataclass
class CacheHeaders:
    """With `of_projection`, the keys were measured as `k_proj` gives them, and not as cached."""

    headers: dict[str, Header] = field(default_factory=dict)
    fastdeploy: bool = False
    of_projection: bool = False

    def read(self, name: str, scheme: CacheScheme | None) -> CacheScales:
        assert scheme is not None
        arrays = {key: h.read().astype(np.float32).reshape(-1) for key, h in self.headers.items()}
        for key, array in arrays.items():
            if not np.isfinite(array).all() or (key.endswith("scale") and (array <= 0).any()):
                raise QuantizationError(f"{name}: its {key} is not finite and positive")
            if key.endswith("zero_point") and not scheme.zero_point and array.any():
                raise QuantizationError(f"{name}: it has a {key}, but the cache is {scheme.type}")
            if key.endswith("scale") and self.fastdeploy and not scheme.zero_point:
                array /= scheme.number.max  # FastDeploy then stores the largest magnitude
        if self.of_projection:
            arrays["k_scale"] *= _ROTARY_GROWTH
        if not scheme.zero_point:
            arrays = {key: array for key, array in arrays.items() if key.endswith("scale")}
        return CacheScales(**arrays)


def take_cache_scales(
    modules: dict[str, StoredModule], scheme: CacheScheme | None, block: Mapping[str, object]
) -> tuple[CacheScheme | None, dict[str, CacheHeaders]]:
    """Move the scales out of `modules`. `block` is the checkpoint's own, flattened.

    Outside FastDeploy, the scales of a checkpoint that names no type are those of an FP8 cache.
    """
    found = _take(modules)
    stated = any("kv_cache" in key for key in block)
    parents = {canonical(name.rpartition(".")[0]) for name, each in modules.items() if each.tensors}
    for name, own in found.items():
        if canonical(name) not in parents:
            raise QuantizationError(f"there are KV scales for {name}, but it has no weights")
        if scheme is None and own.fastdeploy:
            raise QuantizationError(f"{name} has KV scales, but no kv_cache_quant_type is given")
        implied = not (stated or own.fastdeploy or "k_zero_point" in own.headers)
        if scheme and implied and scheme.type != FP8.type:
            warn(
                f"the checkpoint's KV scales are for {FP8.type}, which overrules {scheme.type}; "
                f"kv_cache={scheme.type!r} uses dynamic scales instead"
            )
            scheme = None
        scheme = scheme or FP8
        if scheme.type == "block_wise_fp8":
            raise QuantizationError(f"{name} has KV scales, but {scheme.type} computes its own")
        needed = ["k_scale", "v_scale"]
        if scheme.zero_point:
            needed += ["k_zero_point", "v_zero_point"]
        if missing := [key for key in needed if key not in own.headers]:
            raise QuantizationError(f"{name}: its {missing[0]} is missing")
        is_output_scale = own.headers["k_scale"].name.endswith(".output_scale")
        own.of_projection = is_output_scale and not block.get("kv_cache_post_rope")  # Quark's key
        for owner in (name, *(f"{name}.{letter}_proj" for letter in "qkv")):
            tensors = modules[owner].tensors if owner in modules else {}
            if unused := [suffix for suffix in _UNSUPPORTED if suffix in tensors]:
                raise QuantizationError(
                    f"{owner}: nothing uses its {unused[0]}; of attention, only scaled keys and "
                    "values are supported"
                )
    if stale := [name for name, own in found.items() if _precedes_norm(name, own, modules)]:
        warn(
            f"the KV scales of {abbreviate(stale, 1)} were measured before the norm of its keys, "
            "so they are dropped, and the cache computes dynamic scales"
        )
        return scheme, {}
    return scheme, found


def _precedes_norm(name: str, scales: CacheHeaders, modules: dict[str, StoredModule]) -> bool:
    """Nothing bounds what a norm makes of the projection's output."""
    return scales.of_projection and any(f"{name}.{leaf}" in modules for leaf in _KEY_NORMS)


def _take(modules: dict[str, StoredModule]) -> dict[str, CacheHeaders]:
    found: dict[str, CacheHeaders] = {}
    for name, module in modules.items():
        for suffix in [s for s in module.tensors if s.startswith(_SUFFIXES)]:
            matches = (spelling.fullmatch(f"{name}.{suffix}") for spelling in _SPELLINGS)
            if match := next(filter(None, matches), None):
                attention, letters, what = match.groups()
                fastdeploy = match.re is _SPELLINGS[0]
                own = found.setdefault(attention, CacheHeaders(fastdeploy=fastdeploy))
                new = dict.fromkeys([f"{s}_{what}" for s in letters], module.tensors.pop(suffix))
                if own.fastdeploy != fastdeploy or new.keys() & own.headers.keys():
                    raise QuantizationError(f"{attention} has KV scales in two spellings; keep one")
                own.headers |= new
    return found
