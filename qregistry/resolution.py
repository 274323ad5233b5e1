"""The priority rules: from a flag and a checkpoint to one config."""

import math
from collections.abc import Mapping
from os import PathLike
from typing import Any, TypeAlias

from .checkpoint import Checkpoint
from .components.policy import flag_for
from .config import QuantConfig
from .dialects import flatten, method_of, producer
from .errors import QuantizationError, about, warn
from .flags import CACHE_KEYS, EXTRA_KEYS, READING_KEYS, Spec, build, describe, is_plain, read_flag
from .names import Layer
from .registry import METHODS, fold
from .scheme import Scheme

Model: TypeAlias = str | PathLike | Mapping[str, Any] | Checkpoint | None

MAX_HADAMARD = 512
_EXPERT_KEYS = ("moe_intermediate_size", "num_experts", "num_local_experts", "moe_num_experts")


def resolve(
    quantization: Spec = None,
    model: Model = None,
    tensor_parallel_size: int = 1,
    dynamic_load_weight: bool = False,
) -> QuantConfig | None:
    """The config that applies, or None if nothing is asked for or stored.

    Args:
        quantization: A name, JSON text, a dict, a preset's name or the path of a YAML file.
        model: A folder, a hub id, or config.json as a dict.
        tensor_parallel_size: The number of ranks that will share each layer.
        dynamic_load_weight: Weights arrive later, through `update_weights`.
    """
    if not isinstance(tensor_parallel_size, int) or tensor_parallel_size < 1:
        raise QuantizationError(f"tensor_parallel_size is 1 or more, not {tensor_parallel_size!r}")
    checkpoint = Checkpoint.of(model)
    flag = read_flag(quantization)
    if flag and flag.keys() & {"quantization", "components"}:
        flag = read_flag(flag_for(quantization, checkpoint.config, lambda: checkpoint.tensors))
    config = _stored(checkpoint, flag or {})
    if flag is not None and config is not None and _has_weights(config):
        config._flag = _beside_checkpoint(flag, config)
    elif flag is not None:
        cache_only = config
        if isinstance(quantization, QuantConfig):
            config = quantization.model_copy()
        else:
            config = build(_rewrite(flag, checkpoint, tensor_parallel_size))
        # With no block, FastDeploy takes the flag as the description of stored weights.
        config.is_quantized = cache_only is None and checkpoint.is_quantized(None)
        config._source = "flag"
        if cache_only is not None:
            _keep_stored_cache(config, cache_only)
    if config is not None and dynamic_load_weight:
        config.is_quantized = config._dynamic = True
    return config


def _stored(checkpoint: Checkpoint, flag: Mapping[str, Any]) -> QuantConfig | None:
    found = checkpoint.quantization_block()
    if found is None:
        return None
    with about(found.origin):
        block = flatten(found.block) | {key: flag[key] for key in flag.keys() & READING_KEYS}
        config: QuantConfig = METHODS.get(method_of(block)).from_config(block)
    config._source, config._nested = "checkpoint", found.nested
    config.is_quantized = config.promises_scales or checkpoint.is_quantized(block)
    return config


def _samples(config: QuantConfig, stored: bool = False) -> list[Scheme | None]:
    """The schemes of a typical dense layer and a typical expert."""
    names = {"linear": "layers.99.mlp.up_proj", "expert": "layers.99.mlp.experts.0.up_proj"}
    return [config.scheme(Layer(n, kind, None, stored)) for kind, n in names.items()]  # type: ignore[arg-type]


def _has_weights(config: QuantConfig) -> bool:
    tables = (getattr(config, key, None) for key in ("config_groups", "quantized_layers", "rules"))
    return any(_samples(config)) or any(tables) or config.makes_own_layers or not config.kv_cache


def _beside_checkpoint(flag: dict[str, Any], stored: QuantConfig) -> QuantConfig:
    """The part of a flag that still applies over stored weights. Warns about the rest."""
    method = {key: value for key, value in flag.items() if key not in EXTRA_KEYS}
    rest = QuantConfig.from_config({key: flag[key] for key in flag.keys() & EXTRA_KEYS})
    try:
        agrees = flag and (not method or _names_stored(method, stored))
        agrees = agrees or _same_numbers(build(flag), stored)
    except QuantizationError:
        if not is_plain(flag) or str(flag["quantization"]) not in METHODS:
            raise
        agrees = False  # another tool's name, which says too little to compare
    caches = {rest.kv_cache, stored.kv_cache} - {None}
    if not agrees or len(caches) > 1:
        _warn_overruled(describe(flag), stored)
    return rest


def _names_stored(method: Mapping[str, Any], stored: QuantConfig) -> bool:
    """Whether the flag just says, in some spelling, which tool made the checkpoint."""
    if not is_plain(method):
        return False
    block, name = stored.to_dict(), str(method["quantization"])
    makers = {producer(block), fold(stored.name())}
    if makers & {"gptq", "awq"}:
        makers.add("auto_round")
    if fold(name) == "fp8":
        return all(s and s.weight.element == "e4m3" for s in _samples(stored, True))
    return fold(name) == fold(stored.name()) or (
        fold(name) not in ("modelopt_fp4",) and producer({"quant_method": name}) in makers
    )


def _same_numbers(flag: QuantConfig, stored: QuantConfig) -> bool:
    """Whether each layer that the flag speaks of is stored in the number format it means."""
    exact = flag.model_fields_set & {"group_size", "symmetric", "sym", "zero_point"}

    def meaning(scheme: Scheme) -> tuple:
        grid = scheme.weight
        free = grid.element.startswith("int") and not exact
        spans = () if free else (grid.group, grid.zero_point)
        return grid.element, spans, scheme.input and scheme.input.element

    pairs = zip(_samples(flag), _samples(stored, stored.is_quantized), strict=True)
    return all(a is None or (b is not None and meaning(a) == meaning(b)) for a, b in pairs)


def _keep_stored_cache(config: QuantConfig, stored: QuantConfig) -> None:
    cache = stored.cache_scheme()
    assert cache is not None
    if config.kv_cache not in (None, cache):
        _warn_overruled(f"kv_cache_quant_type {config.kv_cache_quant_type}", stored)
    config.kv_cache_quant_type, config.is_channel_wise = cache.type, cache.per_channel
    config.has_zero_point = cache.zero_point
    config._block = config._block | {key: getattr(config, key) for key in CACHE_KEYS}


def _warn_overruled(asked: str, stored: QuantConfig) -> None:
    warn(
        f"--quantization {asked} is not applied: the checkpoint says {stored.name()}, and the "
        "checkpoint wins. Drop the flag, or start from the float model."
    )


def _rewrite(flag: dict[str, Any], checkpoint: Checkpoint, ranks: int) -> dict[str, Any]:
    """What a bare name means on some models, as in FastDeploy."""
    name = fold(str(flag["quantization"])) if is_plain(flag) else None
    if name == "mxfp4" and checkpoint.setting("model_type") == "gpt_oss":
        return flag | {"skip": ["self_attn"]}  # its format, and its training, cover only experts
    if name == "wint4" and checkpoint.is_ernie():
        dense, extra = "wint8", {}
    elif name == "w4afp8":
        dense, extra = "block_wise_fp8", {"hadamard_block_size": _hadamard(checkpoint, ranks)}
    else:
        return flag
    dense_only = checkpoint.config and not any(map(checkpoint.setting, _EXPERT_KEYS))
    if dense_only and name == "wint4":
        warn(no_experts_message(name, dense))
    return {"quantization": "mix_quant", "dense_quant_type": dense, "moe_quant_type": name, **extra}


def no_experts_message(name: str, dense: str) -> str:
    return (
        f"this model has no experts, so no layer will be 4-bit: {name} here means {dense} for "
        "dense layers. For 4 bits, pass "
        f'{{"quantization": "mix_quant", "dense_quant_type": "{name}"}}.'
    )


def _hadamard(checkpoint: Checkpoint, ranks: int) -> int:
    """The largest block that divides every rank's share of every expert."""
    sizes = checkpoint.setting("moe_intermediate_size") or []
    sizes = sizes if isinstance(sizes, list) else [sizes]
    for size in sizes:
        if not isinstance(size, int) or size % ranks:
            raise QuantizationError(
                f"moe_intermediate_size {size!r} is not a multiple of tensor_parallel_size {ranks}"
            )
    return math.gcd(MAX_HADAMARD, *(size // ranks for size in sizes))
