"""`qregistry.load` for diffusers. A flag applies to a pipeline's denoisers."""

from collections.abc import Iterable, Mapping
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import diffusers
import torch
from diffusers import DiffusionPipeline, ModelMixin

import qregistry
from qregistry.api.finishing import finish_loading
from qregistry.backend import get_backend
from qregistry.base.documents import read_document, utf8_folder
from qregistry.base.errors import QuantizationError, abbreviate, error_context, require
from qregistry.checkpoint import Checkpoint
from qregistry.checkpoint.folder import FILE_OPTIONS
from qregistry.checkpoint.hub import HUB_OPTIONS
from qregistry.config.flags import Flag
from qregistry.config.resolution import resolve
from qregistry.config.steps import STORED, no_eligible_layer, requested
from qregistry.formats.base import FP8
from qregistry.loading import Loader, Plan
from qregistry_torch.placement import materialize, parse_device, parse_dtype
from qregistry_torch.transformers import hub_kernels

from .denoising import follow
from .pipelines import DENOISER, no_denoiser


def load(
    path: str | PathLike,
    flag: Flag | None,
    device: object,
    dtype: object,
    activations: str,
    additional_config: Mapping[str, Any] | None = None,
    **options: Any,
) -> DiffusionPipeline | ModelMixin:
    """A model or a pipeline. `additional_config` may override the stored step policy."""
    hub_options = {key: options.pop(key) for key in HUB_OPTIONS if key in options}
    file_options = {key: options[key] for key in FILE_OPTIONS if key in options}
    load_model = partial(_load_model, flag, parse_device(device), activations, additional_config)
    if not Checkpoint.of(path, **hub_options).is_pipeline:
        checkpoint = Checkpoint.of(path, True, **hub_options, **file_options)
        return load_model(checkpoint, parse_dtype(dtype), **options)
    folder = Path(path, hub_options.get("subfolder") or "").expanduser().resolve()
    if not folder.is_dir():
        which = {key: options[key] for key in ("variant", "trust_remote_code") if key in options}
        folder = Path(DiffusionPipeline.download(path, **hub_options, **which))
    index = read_document(folder / "model_index.json")
    options = {name: None for name, cls in index.items() if cls == [None, None]} | options
    parts = {
        name: _part(folder / name, file_options)
        for name in index
        if name.isidentifier() and name not in options and (folder / name / "config.json").exists()
    }
    denoisers = list(filter(DENOISER.fullmatch, parts))
    asked = flag or additional_config
    if asked and not denoisers:
        raise no_denoiser(folder, parts)
    dtype = parse_dtype(dtype) or _stored_dtype(parts[name] for name in denoisers)
    for name, part in parts.items():
        if name in denoisers and (asked or part.quantization_block() or _has_fp8(part)):
            options[name] = load_model(part, dtype)
        elif part.quantization_block():
            options[name] = qregistry.load(folder / name, None, "torch", device, dtype, activations)
    kernel_choice = hub_kernels.only_as_requested(dict(options))
    use_kernels = options.pop("use_kernels", False)
    try:
        with kernel_choice:
            mended = utf8_folder(folder)
            pipeline = DiffusionPipeline.from_pretrained(mended, dtype=dtype, **options)
    except (OSError, ValueError) as error:
        raise QuantizationError(f"{folder}: {error}") from error
    follow(pipeline)
    if not options.get("device_map"):
        pipeline.to(parse_device(device))
    for part in pipeline.components.values():
        if use_kernels and hasattr(part, "set_use_kernels"):
            part.set_use_kernels(True)
    return pipeline


def _part(folder: Path, file_options: Mapping[str, Any]) -> Checkpoint:
    """As in diffusers, a part that lacks the variant is read from its plain files."""
    part = Checkpoint.of(folder, **file_options)
    return part if part.weights else Checkpoint.of(folder)


def _has_fp8(part: Checkpoint) -> bool:
    return any(header.dtype == FP8 for header in part.tensors.values())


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
    flag: Flag | None,
    device: torch.device,
    activations: str,
    additional_config: Mapping[str, Any] | None,
    checkpoint: Checkpoint,
    dtype: torch.dtype | None,
    **options: Any,
) -> ModelMixin:
    folder = checkpoint.folder
    name = checkpoint.config.get("_class_name")
    block = checkpoint.quantization_block()
    cls: type[ModelMixin] = getattr(diffusers, str(name), object)
    if ModelMixin not in getattr(cls, "__mro__", ()):
        raise QuantizationError(
            f"{folder}: diffusers has no model {name!r:.60}; build it, and call load_weights"
        )
    dtype = dtype or _stored_dtype([checkpoint])
    with error_context(folder):
        policy, source = requested(block.block if block else {}, additional_config)
        config = resolve(flag, checkpoint)
        if config and source.startswith("additional_config"):  # the stored one is not even read
            runtime = dict(config.runtime) if isinstance(config.runtime, Mapping) else {}
            runtime.pop(STORED, None)
            if policy:
                runtime[STORED] = policy.to_dict()
            config = config.resolved(config.resolution, runtime=runtime)
        plan = Plan(checkpoint, config)
        if plan.is_float:
            assert folder is not None
            if policy:
                raise no_eligible_layer()
            return cls.from_pretrained(utf8_folder(folder), dtype=dtype, **options).to(device)
        if others := options.keys() - FILE_OPTIONS:
            raise QuantizationError(
                f"a quantized diffusers model takes no {abbreviate(sorted(others))}"
            )
        loader = Loader(plan, get_backend("torch"), activations)
        model = _empty(cls, checkpoint.config, dtype)
        loader.load_into(model, materialize=partial(materialize, model, device))
        finish_loading(model, loader)
    return model.eval()


def _empty(cls: type[ModelMixin], config: Mapping[str, Any], dtype: torch.dtype) -> ModelMixin:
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
