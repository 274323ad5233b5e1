"""Calibrated KV-cache scales, in every spelling."""

import re
from dataclasses import dataclass, field

import numpy as np

from ..checkpoint import Header
from ..checkpoint.modules import Module
from ..errors import QuantizationError
from ..scheme import CacheScheme

_SPELLINGS = re.compile(
    r"(?P<attention>.+?)(?:\.(?:[kv]_proj|qkv_proj))?\.(?P<side>k|v|kv)_(?P<what>scale|zero_point)"
    r"|(?P<paddle>.+)\.cache(?P<paddle_side>[kv])_matmul\.activation_(?P<paddle_what>scale|zero_point)"
)


@dataclass(frozen=True)
class CacheScales:
    """A value is `(code - zero) * scale`. Each is float32 [1], [heads] or [heads * head size]."""

    k_scale: np.ndarray
    v_scale: np.ndarray
    k_zero_point: np.ndarray | None = None
    v_zero_point: np.ndarray | None = None


@dataclass
class CacheHeaders:
    headers: dict[str, Header] = field(default_factory=dict)
    fastdeploy: bool = False

    def read(self, name: str, scheme: CacheScheme | None) -> CacheScales:
        assert scheme is not None
        arrays = {key: h.read().astype(np.float32).reshape(-1) for key, h in self.headers.items()}
        for key, array in arrays.items():
            if not np.isfinite(array).all() or (key.endswith("scale") and array.min() <= 0):
                raise QuantizationError(f"{name}: its {key} is not finite and positive")
            if key.endswith("zero_point") and not scheme.zero_point and array.any():
                raise QuantizationError(f"{name}: it has a {key}, but the cache is {scheme.type}")
            if key.endswith("scale") and self.fastdeploy and not scheme.zero_point:
                array /= scheme.number.max  # FastDeploy then stores the largest magnitude
        if not scheme.zero_point:
            arrays = {key: array for key, array in arrays.items() if key.endswith("scale")}
        return CacheScales(**arrays)


def take_cache_scales(
    modules: dict[str, Module], scheme: CacheScheme | None
) -> tuple[CacheScheme | None, dict[str, CacheHeaders]]:
    """Move the scales out of `modules`. Outside FastDeploy, their presence implies an FP8 cache."""
    found: dict[str, CacheHeaders] = {}
    for name, module in modules.items():
        for suffix in [s for s in module.tensors if s[0:1] in ("k", "v") or "cache" in name]:
            if match := _SPELLINGS.fullmatch(f"{name}.{suffix}"):
                attention, side, what = filter(None, match.groups())
                own = found.setdefault(attention, CacheHeaders(fastdeploy=bool(match["paddle"])))
                own.headers |= dict.fromkeys(
                    [f"{s}_{what}" for s in side], module.tensors.pop(suffix)
                )
    for name, own in found.items():
        if scheme is None and own.fastdeploy:
            raise QuantizationError(f"{name} has KV scales, but no kv_cache_quant_type is given")
        scheme = scheme or CacheScheme("float8_e4m3fn")
        needed = ["k_scale", "v_scale"] + ["k_zero_point", "v_zero_point"] * scheme.zero_point
        if missing := [key for key in needed if key not in own.headers]:
            raise QuantizationError(f"{name}: its {missing[0]} is missing")
    return scheme, found
