"""`qregistry.load` for transformers models."""

import os
from contextlib import suppress
from functools import partial
from typing import Any

import torch
import transformers

from qregistry.arrays import float_name
from qregistry.errors import QuantizationError, require, some
from qregistry.loading import Loader

from .naming import Naming
from .quantizer import QRegistryConfig


def parse_dtype(dtype: Any) -> torch.dtype | None:
    name = float_name(dtype)
    return getattr(torch, name) if name else None


def parse_device(device: Any) -> torch.device:
    if device in (None, "auto"):
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError) as error:
        reason = str(error).partition("\n")[0]
        raise QuantizationError(f"the device {device} cannot be used: {reason:.200}") from error


def load(loader: Loader, device: Any, dtype: Any, **options: Any) -> Any:
    folder, dtype = loader.plan.checkpoint.folder, parse_dtype(dtype)
    if loader.ranks > 1 and device in (None, "auto", "cuda") and torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")))
    device = parse_device(device)
    remote = options.setdefault("trust_remote_code", False)
    try:
        config, options = transformers.AutoConfig.from_pretrained(
            folder, return_unused_kwargs=True, **options
        )
    except (OSError, ValueError, KeyError) as error:
        raise QuantizationError(
            f"{folder}: transformers cannot use config.json: {error}"
        ) from error
    options.pop("name_or_path", None)
    for holder in (config, config.get_text_config()):
        vars(holder).pop("quantization_config", None)
    if loader.plan.paddle_layout or loader.ranks > 1 or loader.empty:
        if others := options.keys() - {"trust_remote_code"}:
            raise QuantizationError(f"{some(others)} cannot be used with this checkpoint or mode")
        return _build_and_fill(loader, _model_class(config, remote), config, device, dtype)
    if "device_map" not in options:
        options["device_map"] = {"": device}
    if loader.plan.config:
        options["quantization_config"] = QRegistryConfig()
        options["quantization_config"].loader = loader
    try:
        model, report = _model_class(config, remote).from_pretrained(
            folder,
            config=config,
            dtype=dtype,
            output_loading_info=True,
            **options | {"trust_remote_code": remote},
        )
    except OSError as error:
        raise QuantizationError(f"{folder}: {error}") from error
    if missing := sorted(key for key in report["missing_keys"] if "pooler" not in key):
        raise QuantizationError(f"{folder} has no tensor for {some(missing)}")
    return model


def _model_class(config: Any, remote: bool) -> Any:
    names = [name.replace("4_5_For", "4_5For") for name in config.architectures or ()]
    own_code = remote and getattr(config, "auto_map", None)
    if names and not own_code and hasattr(transformers, names[0]):
        return getattr(transformers, names[0])
    if config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM
    causal = any("CausalLM" in name or "LMHead" in name for name in names)
    return transformers.AutoModelForCausalLM if causal else transformers.AutoModel


def _build_and_fill(loader: Loader, cls: Any, config: Any, device: Any, dtype: Any) -> Any:
    """For what `from_pretrained` cannot do: Paddle's files, slices of weights, and no weights."""
    with require("accelerate", "torch").init_empty_weights(include_buffers=False):
        build = getattr(cls, "from_config", None) or cls._from_config
        model = build(config, dtype=dtype or config.dtype)
    model.tie_weights()
    naming = Naming(model, loader.plan)
    loader.load_into(model, naming.rename, naming.style, partial(materialize, model, device))
    with suppress(OSError):
        folder = loader.plan.checkpoint.folder
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    return model.eval()


def materialize(model: Any, device: torch.device) -> None:
    """Unlike `to_empty`, this keeps ties, and the buffers that the model has computed."""
    for tensor in (*model.parameters(), *model.buffers()):
        real = torch.zeros_like(tensor, device=device) if tensor.is_meta else tensor.to(device)
        if isinstance(tensor, torch.nn.Parameter):
            real = torch.nn.Parameter(real, tensor.requires_grad)
        if real is not tensor:
            torch.utils.swap_tensors(tensor, real)
