"""What would happen to a model and why, from its config files and tensor headers."""

import math
import re
from collections import defaultdict
from functools import cache
from typing import Any

from qregistry import parallel
from qregistry.base.arrays import FLOATS, float_name
from qregistry.checkpoint import Checkpoint, Header
from qregistry.checkpoint.headers import ITEM_SIZES
from qregistry.config.base import QuantConfig
from qregistry.kernels import candidates, problem_for
from qregistry.kernels.runtime import Device
from qregistry.layout import Layout
from qregistry.loading import Plan
from qregistry.loading.weights import PlannedWeight
from qregistry.naming.names import without_numbers
from qregistry.numerics.scheme import Scheme, Shape

# Older checkpoints hold these, and models now compute them instead.
_COMPUTED = re.compile(r"\.(attn|attention)\.(masked_)?bias$|\.(inv_freq|position_ids)$")


def explain(
    checkpoint: Checkpoint,
    config: QuantConfig | None,
    device: Device,
    dtype: str | None = None,
    activations: str = "auto",
    ranks: int = 1,
) -> dict[str, Any]:
    """The report that `qregistry explain --json` prints."""
    plan = Plan(checkpoint, config)
    dtype = float_name(dtype) or checkpoint.dtype
    alike: dict[tuple, list[PlannedWeight]] = defaultdict(list)
    for entry in plan.entries.values():
        alike[without_numbers(entry.name), entry.shape, *entry.decision[:2]].append(entry)
    groups = [_group(plan, entries, device, dtype, activations) for entries in alike.values()]
    matrices = {header.name for e in plan.entries.values() for header in _own(e)}
    matrices |= {f"{entry.name}.weight" for entry in plan.entries.values() if entry.tied_to}
    rest = [h for n, h in checkpoint.tensors.items() if not (n in matrices or _COMPUTED.search(n))]
    odd = [h for h in rest if sum(size > 1 for size in h.shape) > 1 and not h.name.endswith("bias")]
    total = sum(group["bytes"] for group in groups) + sum(_loaded(h, dtype) for h in rest)
    for group in groups:
        group["share"] = group["bytes"] / total
    quantized = [group for group in groups if group["scheme"]]
    packed, weights = (sum(group[key] for group in quantized) for key in ("bytes", "weights"))
    is_divided = ranks > 1 and plan.entries
    return {
        "method": config and config.name(),
        "source": config and config.source,
        "is_quantized": bool(config and config.is_quantized),
        "device": str(device),
        "defaults": _defaults(config) if config else {},
        "rules": dict(config.all_rules()) if config else {},
        "layers": groups,
        "other_matrices": _bytes_by_name(odd, dtype),
        "unmatched_rules": plan.unused_rules(),
        "kv_cache": _cache(plan),
        "tensor_parallel": _per_rank(plan, ranks, total, dtype) if is_divided else None,
        "totals": {
            "bytes": total,
            "checkpoint_bytes": sum(header.nbytes for header in checkpoint.tensors.values()),
            "quantized_bytes": packed,
            "float_bytes": total - packed,
            "expert_bytes": sum(g["bytes"] for g in groups if g["kind"].endswith("expert")),
            "bits_per_quantized_weight": 8 * packed / weights if weights else None,
        },
    }


def _own(entry: PlannedWeight) -> list:
    """The tensors that a layer's packed buffers, or its float weight, stand for."""
    tensors = entry.module.tensors
    return [h for s, h in tensors.items() if s == "weight" or (entry.format and s != "bias")]


def _loaded(header: Header, dtype: str) -> int:
    """The bytes of a tensor that is not quantized, in a model of this type."""
    is_float = header.wide_dtype in FLOATS
    return math.prod(header.shape) * ITEM_SIZES[dtype] if is_float else header.nbytes


def _float_bytes(entry: PlannedWeight, dtype: str) -> int:
    return math.prod(entry.shape) * ITEM_SIZES[dtype]


def _group(
    plan: Plan, entries: list[PlannedWeight], device: Device, dtype: str, activations: str
) -> dict[str, Any]:
    first, count = entries[0], len(entries)
    layout, kernel, inputs = first.layout, None, None
    if layout:
        problem = problem_for(layout.stacked(first.layer.is_expert), device, dtype, activations)
        kernel = candidates(problem)[0].name
        inputs = "quantized" if problem.quantize_inputs else "float"
    is_shared = first.tied_to and plan.entries[first.tied_to].layout == layout
    copies = 0 if is_shared else count
    return {
        "name": without_numbers(first.name) if count > 1 else first.name,
        "count": count,
        "kind": first.layer.kind,
        "shape": list(first.shape),
        "scheme": str(first.scheme) if layout else None,
        "rule": f"tied to {first.tied_to}" if first.tied_to else first.decision.reason,
        "kernel": kernel,
        "inputs": inputs,
        "weights": copies * first.shape[0] * first.shape[1],
        "bytes": copies * (layout.nbytes if layout else _float_bytes(first, dtype)),
    }


def _per_rank(plan: Plan, ranks: int, total: int, dtype: str) -> dict[str, int]:
    """By the usual plan: a model's own lies in its class, which needs a framework."""
    layers = [(each.layer, each.scheme) for each in plan.entries.values() if not each.tied_to]
    shards = parallel.divide(layers, parallel.usual_style, plan.checkpoint, ranks)
    for name, shard in shards.items():
        entry = plan.entries[name]
        if entry.scheme and not entry.held_in_float:
            total -= _packed_bytes(entry.scheme, entry.shape)
            total += _packed_bytes(entry.scheme, shard.shape(entry.shape))
        else:
            total -= _float_bytes(entry, dtype) * (ranks - 1) // ranks
    return {"size": ranks, "bytes_per_rank": total}


@cache
def _packed_bytes(scheme: Scheme, shape: Shape) -> int:
    return Layout.plan(scheme, shape).nbytes


def _bytes_by_name(headers: list[Header], dtype: str) -> dict[str, int]:
    sizes: dict[str, int] = defaultdict(int)
    for header in headers:
        sizes[without_numbers(header.name)] += _loaded(header, dtype)
    return dict(sizes)


def _defaults(config: QuantConfig) -> dict[str, str]:
    """The schemes that the method gives when no rule applies."""
    stored = config.expects_stored_weights
    schemes = config.schemes(stored)
    return {
        label: str(scheme if stored else scheme.dynamic())
        for label, scheme in schemes.items()
        if scheme
    }


def _cache(plan: Plan) -> dict[str, Any] | None:
    if plan.cache is None:
        return None
    setting = plan.checkpoint.setting
    report: dict[str, Any] = {"scheme": str(plan.cache), "static_scales": plan.has_cache_scales}
    blocks, heads = setting("num_hidden_layers"), setting("num_attention_heads")
    hidden = setting("hidden_size")
    if all(isinstance(size, int) and size > 0 for size in (blocks, heads, hidden)):
        head_size = setting("head_dim") or hidden // heads
        vectors = 2 * blocks * (setting("num_key_value_heads") or heads)  # keys and values
        code_bytes = head_size * plan.cache.number.bits // 8
        scale_bytes = 0 if plan.has_cache_scales else 4 if plan.cache.zero_point else 2
        report["bytes_per_token"] = vectors * (code_bytes + scale_bytes)
        report["float_bytes_per_token"] = vectors * head_size * 2
    return report
