"""The priority rules: from a flag and a checkpoint to one config."""

import json
import math
from dataclasses import replace
from os import PathLike
from typing import TypeAlias

from qregistry.base.errors import QuantizationError, error_context, warn
from qregistry.base.registry import fold
from qregistry.checkpoint import Checkpoint
from qregistry.naming.families import family_of
from qregistry.numerics.scheme import Scheme

from .base import DENSE, EXPERTS, METHODS, QuantConfig, Resolution, build_config
from .blocks import (
    CACHE_KEYS,
    EXTRA_KEYS,
    READING_KEYS,
    Block,
    bare_name,
    flatten,
    producer,
)
from .components import expand_policy
from .flags import Flag, Spec, read_flag
from .methods.by_format import stored_class
from .methods.mixed import no_experts_message

Model: TypeAlias = str | PathLike | Block | Checkpoint | None

MAX_HADAMARD = 512
USUAL_RANKS = 8  # the GPUs of one server
_EXPERT_KEYS = ("moe_intermediate_size", "num_experts", "num_local_experts", "moe_num_experts")


def resolve(
    quantization: Spec = None,
    model: Model = None,
    tensor_parallel_size: int = 1,
    dynamic_load_weight: bool = False,
) -> QuantConfig | None:
    """The config that applies, or None if nothing is asked for or stored.

    It is read-only, and its `resolution` says what was stored, asked for and overruled.

    Args:
        quantization: A name, JSON text, a dict, a preset's name or the path of a YAML file.
        model: A folder, a hub id, or config.json as a dict.
        tensor_parallel_size: The number of ranks that will share each layer.
        dynamic_load_weight: Weights arrive later, through `update_weights`.
    """
    config = resolve_quietly(quantization, model, tensor_parallel_size, dynamic_load_weight)
    for message in config.resolution.warnings if config else ():
        warn(message)
    return config


def resolve_quietly(
    quantization: Spec, model: Model, ranks: int = 1, dynamic_load_weight: bool = False
) -> QuantConfig | None:
    """`resolve`, for callers that act on the resolution themselves."""
    if not isinstance(ranks, int) or ranks < 1:
        raise QuantizationError(f"tensor_parallel_size is 1 or more, not {ranks!r}")
    checkpoint = Checkpoint.of(model)
    flag = expand_policy(read_flag(quantization), checkpoint.config, lambda: checkpoint.tensors)
    asked = flag.block if flag else None
    resolution = Resolution(asked=asked, dynamic_load_weight=dynamic_load_weight)
    stored = _stored_config(checkpoint, resolution)
    if flag is None:
        return stored
    if stored is None or (stored.is_cache_only() and not stored.rules):
        return _flag_wins(flag, stored, checkpoint, ranks, resolution)
    return _checkpoint_wins(stored, flag.block)


def _stored_config(checkpoint: Checkpoint, resolution: Resolution) -> QuantConfig | None:
    found = checkpoint.quantization_block()
    if found is None:
        return None
    asked = resolution.asked or {}
    with error_context(found.origin):
        block = flatten(found.block) | {key: asked[key] for key in asked.keys() & READING_KEYS}
        config = stored_class(block).from_config(block)
    resolution = replace(
        resolution, source="checkpoint", stored=found.block, language_model_only=found.nested
    )
    in_hub_dialect = config.quantization is None
    quantized = in_hub_dialect or resolution.dynamic_load_weight or checkpoint.is_quantized(block)
    return config.resolved(resolution, is_quantized=quantized)


def _checkpoint_wins(stored: QuantConfig, asked: Block) -> QuantConfig:
    """Only the flag's rules and cache type still apply, and only where the checkpoint is silent."""
    additions = {key: value for key, value in asked.items() if key in EXTRA_KEYS}
    overruled = {} if _means_stored_weights(asked, stored) else _method_part(asked)
    cache = QuantConfig.from_config(additions).kv_cache
    if cache and stored.kv_cache not in (None, cache):
        overruled |= _cache_part(asked)
    resolution = replace(stored.resolution, additions=additions)
    return stored.resolved(_overruling(resolution, overruled, stored) if overruled else resolution)


def _flag_wins(
    flag: Flag,
    stored: QuantConfig | None,
    checkpoint: Checkpoint,
    ranks: int,
    resolution: Resolution,
) -> QuantConfig:
    """`stored`, if there is one, speaks only of the KV cache, and keeps that."""
    config = flag.config or build_config(_for_model(flag.block, checkpoint, ranks))
    dense_only = checkpoint.config and not any(map(checkpoint.setting, _EXPERT_KEYS))
    if dense_only and bare_name(flag.block) == "wint4" and config.name() != "wint4":
        resolution = replace(resolution, warnings=(no_experts_message("wint4", "wint8"),))
    if stored is None:
        # With no block, FastDeploy takes the flag as the description of stored weights.
        quantized = resolution.dynamic_load_weight or checkpoint.is_quantized(None)
        return config.resolved(resolution, is_quantized=quantized)
    cache = stored.kv_cache
    assert cache is not None
    resolution = replace(resolution, stored=stored.resolution.stored)
    if config.kv_cache not in (None, cache):
        resolution = _overruling(resolution, _cache_part(flag.block), stored)
    return config.resolved(
        resolution,
        is_quantized=resolution.dynamic_load_weight,
        kv_cache_quant_type=cache.type,
        is_channel_wise=cache.per_channel,
        has_zero_point=cache.zero_point,
    )


def _overruling(resolution: Resolution, overruled: Block, stored: QuantConfig) -> Resolution:
    typed = (
        overruled["quantization"] if bare_name(overruled) else json.dumps(overruled, default=str)
    )
    message = (
        f"--quantization {typed} is not applied: the checkpoint says {stored.name()}, and the "
        "checkpoint wins. Drop the flag, or start from the float model."
    )
    return replace(resolution, overruled=overruled, warnings=(*resolution.warnings, message))


def _method_part(block: Block) -> dict[str, object]:
    return {key: value for key, value in block.items() if key not in EXTRA_KEYS}


def _cache_part(block: Block) -> dict[str, object]:
    """All of the block, where a rule or a delegate names the cache type."""
    return {key: value for key, value in block.items() if key in CACHE_KEYS} or dict(block)


def _means_stored_weights(asked: Block, stored: QuantConfig) -> bool:
    if asked == stored.to_dict():  # a format's own block need not be any method's
        return True
    method = _method_part(asked)
    if asked and (not method or _names_producer(bare_name(method), stored)):
        return True
    try:
        return _same_numbers(build_config(asked), stored)
    except QuantizationError:
        if bare_name(asked) not in METHODS:
            raise
        return False  # another tool's name, which says too little to compare


def _names_producer(name: str | None, stored: QuantConfig) -> bool:
    """Whether a bare name just says, in some spelling, which tool made the checkpoint."""
    if name is None:
        return False
    if name == "fp8":
        elements = {scheme.weight.element for scheme in stored.schemes(True).values() if scheme}
        return elements == {"e4m3"}
    makers = {producer(stored.to_dict()), fold(stored.name())}
    if makers & {"gptq", "awq"}:
        makers.add("auto_round")
    if name == "modelopt_fp4":  # this one also says which of ModelOpt's formats
        return name in makers
    return name in makers or producer({"quant_method": name}) in makers


def _same_numbers(asked: QuantConfig, stored: QuantConfig) -> bool:
    """Whether each kind of layer that the flag speaks of is stored in the format that it means."""
    grouping_given = asked.model_fields_set & {"group_size", "symmetric", "sym", "zero_point"}

    def meaning(scheme: Scheme | None) -> tuple | None:
        if scheme is None:
            return None
        grid = scheme.weight
        any_grouping = grid.number.is_integer and not grouping_given
        grouping = None if any_grouping else (grid.group, grid.zero_point)
        return grid.element, grouping, scheme.input and scheme.input.element

    wanted, found = asked.schemes(False), stored.schemes(stored.is_quantized)
    kinds = [kind for kind in (DENSE, EXPERTS) if wanted[kind]]
    if not kinds:  # a plugin may define `scheme` alone, which cannot be compared
        return asked.is_cache_only()
    return all(meaning(wanted[kind]) == meaning(found[kind]) for kind in kinds)


def _for_model(block: Block, checkpoint: Checkpoint, ranks: int) -> Block:
    """What a bare name means on some models, as in FastDeploy."""
    name = bare_name(block)
    if name == "w4afp8":
        return {
            "quantization": "mix_quant",
            "dense_quant_type": "block_wise_fp8",
            "moe_quant_type": name,
            "hadamard_block_size": _largest_hadamard(checkpoint, ranks),
        }
    return family_of(checkpoint.config).bare_names.get(name or "", block)


def _largest_hadamard(checkpoint: Checkpoint, ranks: int) -> int:
    """The largest block that `USUAL_RANKS` ranks would not cut in any expert.

    FastDeploy fits it to the ranks in use, which gives each number of them other weights.
    """
    sizes = checkpoint.setting("moe_intermediate_size") or []
    sizes = sizes if isinstance(sizes, list) else [sizes]
    for size in sizes:
        if not isinstance(size, int) or size % ranks:
            raise QuantizationError(
                f"moe_intermediate_size {size!r} is not a multiple of tensor_parallel_size {ranks}"
            )
    return math.gcd(MAX_HADAMARD, *(size // math.gcd(size, USUAL_RANKS) for size in sizes))
