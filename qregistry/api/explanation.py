"""What would happen to a model and why, from its config files and tensor headers."""

from collections import defaultdict
from functools import cache
from typing import Any

from qregistry import parallel
from qregistry.base.arrays import float_name
from qregistry.checkpoint import Checkpoint
from qregistry.config.base import QuantConfig
from qregistry.kernels import candidates, problem_for
from qregistry.kernels.runtime import Device
from qregistry.layout import Layout
from qregistry.loading import Plan
from qregistry.loading.weights import PlannedWeight
from qregistry.naming.names import without_numbers
from qregistry.numerics.scheme import Scheme, Shape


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
    groups = [_group(entries, device, dtype, activations) for entries in alike.values()]
    matrices = {header.name for e in plan.entries.values() for header in _own(e)}
    rest = [header for name, header in checkpoint.tensors.items() if name not in matrices]
    odd = [h for h in rest if sum(size > 1 for size in h.shape) > 1 and not h.name.endswith("bias")]
    total = sum(group["bytes"] for group in groups) + sum(header.nbytes for header in rest)
    for group in groups:
        group["share"] = group["bytes"] / total
    quantized = [group for group in groups if group["scheme"]]
    packed, weights = (sum(group[key] for group in quantized) for key in ("bytes", "weights"))
    return {
        "method": config and config.name(),
        "source": config and config.source,
        "is_quantized": bool(config and config.is_quantized),
        "device": str(device),
        "defaults": _defaults(config) if config else {},
        "rules": dict(config.all_rules()) if config else {},
        "layers": groups,
        "other_matrices": _bytes_by_name(odd),
        "unmatched_rules": plan.unused_rules(),
        "kv_cache": _cache(plan),
        "tensor_parallel": _per_rank(plan, ranks, total) if ranks > 1 and plan.entries else None,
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


def _group(
    entries: list[PlannedWeight], device: Device, dtype: str, activations: str
) -> dict[str, Any]:
    first, count = entries[0], len(entries)
    layout, kernel, inputs = first.layout, None, None
    if layout:
        problem = problem_for(layout.stacked(first.layer.is_expert), device, dtype, activations)
        kernel = candidates(problem)[0].name
        inputs = "quantized" if problem.quantize_inputs else "float"
    return {
        "name": without_numbers(first.name) if count > 1 else first.name,
        "count": count,
        "kind": first.layer.kind,
        "shape": list(first.shape),
        "scheme": first.scheme and str(first.scheme),
        "rule": first.decision.reason,
        "kernel": kernel,
        "inputs": inputs,
        "weights": count * first.shape[0] * first.shape[1],
        "bytes": count * (layout.nbytes if layout else first.module.tensors["weight"].nbytes),
    }


def _per_rank(plan: Plan, ranks: int, total: int) -> dict[str, int]:
    """By the usual plan: a model's own lies in its class, which needs a framework."""
    layers = [(entry.layer, entry.scheme) for entry in plan.entries.values()]
    shards = parallel.divide(layers, parallel.usual_style, plan.checkpoint, ranks)
    for name, shard in shards.items():
        entry = plan.entries[name]
        if entry.scheme:
            total -= _packed_bytes(entry.scheme, entry.shape)
            total += _packed_bytes(entry.scheme, shard.shape(entry.shape))
        else:
            total -= entry.module.tensors["weight"].nbytes * (ranks - 1) // ranks
    return {"size": ranks, "bytes_per_rank": total}


@cache
def _packed_bytes(scheme: Scheme, shape: Shape) -> int:
    return Layout.plan(scheme, shape).nbytes


def _bytes_by_name(headers: list) -> dict[str, int]:
    sizes: dict[str, int] = defaultdict(int)
    for header in headers:
        sizes[without_numbers(header.name)] += header.nbytes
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
