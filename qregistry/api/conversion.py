"""`quantize` and `convert`. Without calibration they need no model class and no framework."""

import re
import warnings
from dataclasses import replace
from typing import Any

import numpy as np

from qregistry.base.errors import QuantizationError, QuantizationWarning, abbreviate, warn
from qregistry.checkpoint import Checkpoint
from qregistry.config.base import UNCLASSIFIED, QuantConfig, build_config
from qregistry.config.components import expand_policy
from qregistry.config.flags import Spec, read_flag
from qregistry.config.resolution import resolve_quietly
from qregistry.formats import FORMATS, get_format
from qregistry.formats.checkpoint_format import Block, Schemes
from qregistry.kernels.devices import find_device
from qregistry.loading import Plan
from qregistry.loading.cache_scales import CacheScales
from qregistry.loading.completeness import check_complete
from qregistry.loading.quantizing import warn_of_idle_options
from qregistry.sizing.target import SizeTarget
from qregistry.writing.choice import FLOAT, candidates, choose, draft_or_raise, format_named
from qregistry.writing.contents import Contents, virtual_checkpoint
from qregistry.writing.destination import Destination
from qregistry.writing.draft import Draft, output_of
from qregistry.writing.from_files import placer, read_plan
from qregistry.writing.from_model import read_model
from qregistry.writing.readers import COMPRESSED, verdicts, wanted_options

from .loading import load
from .quantizing import require_float, sets_static_scales

_STACK = re.compile(r"\.experts\.(?!mlp\.)\D")  # DBRX's have no axis of experts
_LATER_EXPERT = re.compile(r"\.experts\.[1-9]")


def converted(
    path: str, to: Destination, format: str, flag: Spec, dtype: str, device: str | None
) -> Draft:
    """`flag` may only add what a checkpoint's files do not record."""
    format = format_named(format)
    checkpoint = _source(path, to)
    plan = Plan(checkpoint, _resolve(flag, checkpoint))
    _check_source(plan)
    if floats := [name for name, e in plan.entries.items() if e.scheme and not e.format]:
        raise QuantizationError(
            f"{abbreviate(floats, 2)} would have to be quantized first; use qregistry quantize"
        )
    return choose(read_plan(plan, placer(device if format == FLOAT else "cpu")), format, dtype)


def quantized(
    path: str,
    to: Destination,
    format: str | None,
    flag: Spec,
    device: str | None,
    trust_remote_code: bool = False,
) -> Draft:
    checkpoint = _source(path, to, trust_remote_code=trust_remote_code)
    plan = _plan(checkpoint, format, flag, calibrated=False)
    assert plan.config is not None
    _check_source(plan)
    if odd := [name for name, e in plan.entries.items() if e.decision.reason == UNCLASSIFIED]:
        warn(
            f"these matrices are of no known kind and stay float: {abbreviate(odd)}. "
            "A rule that names them quantizes them."
        )
    if stacks := [
        header.name
        for name, module in plan.modules.items()
        for header in module.tensors.values()
        if len(header.shape) == 3
        and name not in plan.entries
        and re.search("moe|expert|feed_forward", name)
    ]:
        warn(
            f"these experts are stacked in a way that only their model class knows, and stay "
            f"float: {abbreviate(stacks)}. To quantize them, use qregistry.load and qregistry.save."
        )
    has_experts = any(planned.layer.is_expert for planned in plan.entries.values())
    warn_of_idle_options(plan.config, plan.unused_rules(), has_experts)
    return choose(read_plan(plan, placer(device)), format)


def calibrated(
    path: str, to: Destination, format: str | None, flag: Spec, calibration: dict, **options: Any
) -> Draft:
    """`options` are those of `load`."""
    checkpoint = _source(path, to, trust_remote_code=options.get("trust_remote_code", False))
    require_float(checkpoint)
    is_static = sets_static_scales(calibration)
    flag = expand_policy(read_flag(flag), checkpoint.config, lambda: checkpoint.tensors, is_static)
    plan = _plan(checkpoint, format, flag, calibrated=True)
    if format and (format := format_named(format)) != FLOAT:  # a refusal comes before the work
        draft_or_raise(_as_calibrated(plan) if is_static else read_plan(plan), format)
    model = _load_on_host(path, calibration, quantization=plan.config, **options)
    return choose(read_model(model), format)


def fitted(
    path: str, to: Destination, target: SizeTarget, calibration: dict, **options: Any
) -> tuple[Draft, dict[str, Any]]:
    """The checkpoint that meets a size target, and its plan. `options` are those of `load`."""
    _source(path, to, trust_remote_code=options.get("trust_remote_code", False))
    target = replace(target, shard_bytes=to.shard_bytes)
    model = _load_on_host(path, calibration, target_size=target, **options)
    return choose(read_model(model), target.format), model.qregistry.size_plan


def _load_on_host(path: str, calibration: dict, device: str = "auto", **options: Any) -> Any:
    """The model stays there, and its blocks visit the device."""
    device = find_device(device).type if device == "auto" else device
    calibration = calibration | {"device": None if device == "cpu" else device}
    return load(path, device="cpu", calibration=calibration, **options)


def forecast(checkpoint: Checkpoint, config: QuantConfig | None) -> dict[str, object] | None:
    """The format that `quantize` would write, or the stored one, and who loads that."""
    checkpoint = _with_one_expert(checkpoint)
    plan = Plan(checkpoint, config)
    if any(planned.decision.by_own_layers for planned in plan.entries.values()):
        return None
    contents = read_plan(plan)
    if not contents.matrices:
        return None
    if _schemes(plan):
        with warnings.catch_warnings(action="ignore", category=QuantizationWarning):
            found = choose(read_plan(_settled(plan, None, calibrated=False)), None)
        format, readers = found.format, found.verdicts
    else:
        format = str(contents.preferred)
        if format not in FORMATS or not get_format(format).defines("block"):
            return None  # what readers make of it is known only for formats that we write
        readers = verdicts(output_of(contents, format, contents.schemes()))
    return {"format": format, "readers": {name: each.report() for name, each in readers.items()}}


def _with_one_expert(checkpoint: Checkpoint) -> Checkpoint:
    """One expert of each layer stands for the rest, which may be tens of thousands."""
    headers = [
        header._replace(shape=(1, *header.shape[1:])) if _STACK.search(name) else header
        for name, header in checkpoint.tensors.items()
        if not _LATER_EXPERT.search(name)
    ]
    return virtual_checkpoint(checkpoint.config, headers)


def _as_calibrated(plan: Plan) -> Contents:
    """Its contents with the static scales that calibration will add, without their values."""
    contents = read_plan(plan)
    assert plan.config is not None
    for name, matrix in contents.matrices.items():
        asked = plan.config.decide(matrix.layer).scheme or matrix.scheme
        contents.matrices[name] = matrix._replace(scheme=replace(matrix.scheme, input=asked.input))
    if (cache := plan.cache) and cache.type != "block_wise_fp8":
        ones = [np.ones(1, np.float32)] * (4 if cache.zero_point else 2)
        contents.cache_scales = {"self_attn": CacheScales(*ones)}
    return contents


def _source(path: str, to: Destination, **options: Any) -> Checkpoint:
    checkpoint = Checkpoint.of(path, weights=True, **options)
    checkpoint.require_weights()
    assert checkpoint.folder is not None
    to.protect(checkpoint.folder)
    return checkpoint


def _check_source(plan: Plan) -> None:
    check_complete(plan)
    if plan.dequantized:
        warn(f"no format holds these, so they are dequantized: {abbreviate(plan.dequantized)}")


def _resolve(flag: Spec, checkpoint: Checkpoint) -> QuantConfig | None:
    """A flag that the checkpoint overrules is an error here: the output would not be as asked."""
    config = resolve_quietly(flag, checkpoint)
    if config and config.resolution.overruled:
        raise QuantizationError(config.resolution.warnings[-1])
    for message in config.resolution.warnings if config else ():
        warn(message)
    return config


def _plan(checkpoint: Checkpoint, format: str | None, flag: Spec, calibrated: bool) -> Plan:
    """The plan, with the options that the user left open as the format needs them."""
    format = format and format_named(format)
    if (config := _resolve(flag, checkpoint)) is None:
        raise QuantizationError("say how to quantize, such as -q wint4; see qregistry methods")
    plan = Plan(checkpoint, config)
    if own := [name for name, planned in plan.entries.items() if planned.decision.by_own_layers]:
        raise QuantizationError(
            f"the method for {own[0]} makes its own layers, which no format holds"
        )
    schemes = _schemes(plan)
    adds_cache = QuantConfig.from_config(config.resolution.additions).kv_cache
    if not (schemes or adds_cache) and any(planned.format for planned in plan.entries.values()):
        raise QuantizationError(
            f"{checkpoint.folder} is already quantized; qregistry convert changes its format"
        )
    if not schemes and not plan.cache:
        raise QuantizationError(f"{config.name()} quantizes no layer of {checkpoint.folder}")
    return _settled(plan, format, calibrated)


def _settled(plan: Plan, format: str | None, calibrated: bool) -> Plan:
    """With the options that the user left open as the format, and then its readers, need them."""
    if format == FLOAT or not plan.config or plan.config.is_quantized:
        return plan
    if plan.config.source != "flag":
        return plan
    options = get_format(format).options(_schemes(plan)) if format else {}
    if calibrated:
        options.pop("algorithm", None)
    if options:
        plan = _with_block(plan, plan.config.with_defaults(options))
    contents = read_plan(plan)
    if contents.has_interleaved_experts():  # no reader takes their integers
        return plan
    output = output_of(contents, format or candidates(contents)[0], _schemes(plan))
    if not (options := wanted_options(output)):
        return plan
    assert plan.config is not None
    settled = plan.config.with_defaults(options)
    if output.format == COMPRESSED:  # its limits are on experts; the rest stay more accurate
        block: Block = plan.config.with_defaults({})
        settled = block | {"rules": {"experts": settled} | block["rules"]}
    return _with_block(plan, settled)


def _schemes(plan: Plan) -> Schemes:
    return {e.layer: e.scheme for e in plan.entries.values() if e.scheme and not e.format}


def _with_block(plan: Plan, block: Block) -> Plan:
    return Plan(plan.checkpoint, resolve_quietly(build_config(block), plan.checkpoint))
