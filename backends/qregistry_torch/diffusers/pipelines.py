"""`load`, `quantize` and `save` for diffusers. A flag applies to a pipeline's denoisers."""

import copy
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import torch

import qregistry
from qregistry import steps
from qregistry.api.models import finish_loading
from qregistry.backend import get_backend
from qregistry.base.documents import read_document, utf8_folder
from qregistry.base.errors import QuantizationError, abbreviate, error_context, require
from qregistry.calibration import Calibration
from qregistry.checkpoint import Checkpoint
from qregistry.checkpoint.folder import FILE_OPTIONS
from qregistry.checkpoint.hub import HUB_OPTIONS
from qregistry.checkpoint.staging import Staging
from qregistry.config.flags import Flag
from qregistry.config.resolution import resolve
from qregistry.config.steps import STORED, no_eligible_layer, requested
from qregistry.loading import Loader, Plan
from qregistry.loading.models import quantized_layers
from qregistry.writing.choice import FLOAT, format_named
from qregistry.writing.destination import Destination
from qregistry.writing.from_model import protect_original, source_folder, write_model
from qregistry.writing.pretrained import is_quantized
from qregistry.writing.source import companions
from qregistry_torch.transformers import hub_kernels
from qregistry_torch.transformers.loading import materialize, parse_device, parse_dtype

from .denoising import follow

_DENOISER = re.compile(r"(\w+_)?(transformer|unet)(_\w+)?|prior")


def load(
    path: str | PathLike,
    quantization: Flag | None,
    device: Any,
    dtype: Any,
    activations: str,
    additional_config: Mapping[str, Any] | None = None,
    **options: Any,
) -> Any:
    """A model or a pipeline. `additional_config` may override the stored step policy."""
    diffusers = require("diffusers", "diffusers")
    hub_options = {key: options.pop(key) for key in HUB_OPTIONS if key in options}
    file_options = {key: options[key] for key in FILE_OPTIONS if key in options}
    load_model = partial(
        _load_model, quantization, parse_device(device), activations, additional_config
    )
    if not Checkpoint.of(path, **hub_options).is_pipeline:
        checkpoint = Checkpoint.of(path, True, **hub_options, **file_options)
        return load_model(checkpoint, parse_dtype(dtype), **options)
    folder = Path(path, hub_options.get("subfolder") or "").expanduser().resolve()
    if not folder.is_dir():
        which = {key: options[key] for key in ("variant", "trust_remote_code") if key in options}
        folder = Path(diffusers.DiffusionPipeline.download(path, **hub_options, **which))
    index = read_document(folder / "model_index.json")
    options = {name: None for name, entry in index.items() if entry == [None, None]} | options
    parts = {
        name: _part(folder / name, file_options)
        for name in index
        if name.isidentifier() and name not in options and (folder / name / "config.json").exists()
    }
    denoisers = list(filter(_DENOISER.fullmatch, parts))
    asked = quantization or additional_config
    if asked and not denoisers:
        raise _no_denoiser(folder, parts)
    dtype = parse_dtype(dtype) or _stored_dtype(parts[name] for name in denoisers)
    for name, part in parts.items():
        if name in denoisers and (asked or part.quantization_block()):
            options[name] = load_model(part, dtype)
        elif part.quantization_block():
            options[name] = qregistry.load(folder / name, None, "torch", device, dtype, activations)
    kernel_choice = hub_kernels.only_as_requested(dict(options))
    use_kernels = options.pop("use_kernels", False)
    try:
        with kernel_choice:
            mended = utf8_folder(folder)
            pipeline = diffusers.DiffusionPipeline.from_pretrained(mended, dtype=dtype, **options)
    except (OSError, ValueError) as error:
        raise QuantizationError(f"{folder}: {error}") from error
    follow(pipeline)
    if not options.get("device_map"):
        pipeline.to(parse_device(device))
    for part in pipeline.components.values():
        if use_kernels and hasattr(part, "set_use_kernels"):
            part.set_use_kernels(True)
    return pipeline


def quantize(pipeline: Any, quantization: Flag | None, calibration: Any, activations: str) -> Any:
    """`calibration` holds calls of the pipeline: each a prompt, its keywords, or a function."""
    options = None if calibration is None else _calibration(pipeline, calibration)
    for name, denoiser in _denoisers(pipeline).items():
        with error_context(name):
            qregistry.quantize(denoiser, quantization, options, activations)
    follow(pipeline)
    return pipeline


def attach(
    pipeline: Any, policy: steps.StepPolicy | None, reasoner_layers: Sequence[str] | None
) -> None:
    """`steps.attach` for a pipeline."""
    quantized = [model for model in _denoisers(pipeline).values() if any(quantized_layers(model))]
    if policy and not quantized:
        raise no_eligible_layer()
    for denoiser in quantized:
        steps.attach(denoiser, policy, reasoner_layers)
    follow(pipeline)


def save(pipeline: Any, to: Destination, format: str | None = None) -> None:
    """diffusers writes the index and the float parts; each quantized part is saved as usual."""

    def save_part(part: Any, folder: str) -> None:
        write_model(part, Destination.at(folder, shard_size=to.shard_bytes), format)

    twin, source = copy.copy(pipeline), source_folder(pipeline)
    parts = {name: _uncompiled(part) for name, part in pipeline.components.items()}
    quantized = {name: part for name, part in parts.items() if is_quantized(part)}
    if format and format_named(format) != FLOAT and not quantized:
        raise QuantizationError(f"nothing is quantized, so there is nothing to store as {format}")
    for name, part in quantized.items():
        folder = source_folder(part)
        protect_original(folder, to)
        if folder and (folder.parent / "model_index.json").exists():
            source = folder.parent  # the pipeline's own path may be relative to an earlier folder
        vars(twin)[name] = stand_in = copy.copy(part)
        stand_in.save_pretrained = partial(save_part, part)
    # A file of weights at the top is the whole pipeline again, for other programs.
    others = {
        name: path
        for name, path in companions(source, to.folder, with_adapter=False).items()
        if name.partition("/")[0] not in pipeline.config
        and path.suffix not in (".safetensors", ".ckpt")
    }
    with to.reporting(), Staging(to.folder) as staging:
        twin.save_pretrained(staging.new, max_shard_size=to.shard_bytes)
        to.publish(staging, others)


def _part(folder: Path, file_options: Mapping[str, Any]) -> Checkpoint:
    """As in diffusers, a part that lacks the variant is read from its plain files."""
    part = Checkpoint.of(folder, **file_options)
    return part if part.weights else Checkpoint.of(folder)


def _uncompiled(model: Any) -> Any:
    return getattr(model, "_orig_mod", model)


def _denoisers(pipeline: Any) -> dict[str, Any]:
    parts = {name: part for name, part in pipeline.components.items() if part is not None}
    if found := {n: _uncompiled(part) for n, part in parts.items() if _DENOISER.fullmatch(n)}:
        return found
    raise _no_denoiser(type(pipeline).__name__, parts)


def _no_denoiser(pipeline: object, parts: Iterable[str]) -> QuantizationError:
    return QuantizationError(
        f"{pipeline} has no transformer or unet; load or quantize one of its parts by itself "
        f"({abbreviate(parts, 10)})"
    )


def _calibration(pipeline: Any, given: Any) -> Calibration:
    options = Calibration.of(given)
    if isinstance(options.data, str | PathLike):
        raise QuantizationError(
            "a pipeline is calibrated on its own calls; pass a list of prompts, or of dicts of "
            "its arguments"
        )

    def run(seed: int, call: Any, _: Any) -> Any:
        if callable(call):
            return call(pipeline)
        keywords = call if isinstance(call, Mapping) else {"prompt": call}
        return pipeline(**{"generator": torch.Generator().manual_seed(seed), **keywords})

    is_one = isinstance(options.data, Mapping) or callable(options.data)
    calls = enumerate([options.data] if is_one else options.data, options.seed)
    # A loop cannot be run block by block, so GPTQ would hold every layer's statistics at once.
    rounding = "nearest" if options.rounding == "auto" else options.rounding
    data = [partial(run, seed, call) for seed, call in calls]
    return options.model_copy(update={"data": data, "rounding": rounding})


def _stored_dtype(parts: Iterable[Checkpoint]) -> torch.dtype:
    """diffusers' configs name none. Scales and sensitive layers are float32 in any model."""
    found = {
        header.dtype
        for part in parts
        for name, header in part.tensors.items()
        if name.endswith((".weight", ".bias"))
    }
    return getattr(torch, next((n for n in ("bfloat16", "float16") if n in found), "float32"))


def _load_model(
    quantization: Flag | None,
    device: torch.device,
    activations: str,
    additional_config: Mapping[str, Any] | None,
    checkpoint: Checkpoint,
    dtype: torch.dtype | None,
    **options: Any,
) -> Any:
    diffusers, folder = require("diffusers", "diffusers"), checkpoint.folder
    name, block = checkpoint.config.get("_class_name"), checkpoint.quantization_block()
    cls: Any = getattr(diffusers, str(name), None)
    if diffusers.ModelMixin not in getattr(cls, "__mro__", ()):
        raise QuantizationError(
            f"{folder}: diffusers has no model {name!r:.60}; build it, and call load_weights"
        )
    dtype = dtype or _stored_dtype([checkpoint])
    with error_context(folder):
        policy, source = requested(block.block if block else {}, additional_config)
        config = resolve(quantization, checkpoint)
        plan = Plan(checkpoint, config)
        if config is None:
            assert folder is not None
            if policy:
                raise no_eligible_layer()
            return cls.from_pretrained(utf8_folder(folder), dtype=dtype, **options).to(device)
        if others := options.keys() - FILE_OPTIONS:
            raise QuantizationError(
                f"a quantized diffusers model takes no {abbreviate(sorted(others))}"
            )
        if source.startswith("additional_config"):  # the stored policy is not even validated
            others = config.runtime if isinstance(config.runtime, Mapping) else {}
            config.runtime = {key: value for key, value in others.items() if key != STORED}
            config.runtime |= {STORED: policy.to_dict()} if policy else {}
        loader = Loader(plan, get_backend("torch"), activations)
        model = _empty(cls, checkpoint.config, dtype)
        loader.load_into(model, materialize=partial(materialize, model, device))
        finish_loading(model, loader)
    return model.eval()


def _empty(cls: Any, config: Mapping[str, Any], dtype: torch.dtype) -> Any:
    """The model with its parameters on the meta device, in the types that diffusers gives them."""
    # Without these keys, diffusers' own quantization code stays out of it.
    hidden = ("quantization_config", "_name_or_path")
    usual = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        with require("accelerate", "torch").init_empty_weights():
            model = cls.from_config({k: v for k, v in config.items() if k not in hidden})
    finally:
        torch.set_default_dtype(usual)
    wide = set(model._keep_in_fp32_modules or ())
    for name, parameter in model.named_parameters():
        if parameter.is_floating_point():
            is_wide = wide.intersection(name.split("."))
            parameter.data = parameter.data.to(torch.float32 if is_wide else dtype)
    return model
