"""`qregistry.load` for transformers models."""

from contextlib import suppress
from functools import partial
from typing import Any

import torch
import transformers

import qregistry
from qregistry.errors import QuantizationError, require, some, unknown
from qregistry.loading import Loader

from .quantizer import QRegistryConfig, untie

DTYPES = {
    **dict.fromkeys(("float32", "fp32"), torch.float32),
    **dict.fromkeys(("bfloat16", "bf16"), torch.bfloat16),
    **dict.fromkeys(("float16", "fp16"), torch.float16),
}


def parse_dtype(dtype: Any) -> torch.dtype | None:
    name = str(dtype).lower().removeprefix("torch.")
    if name not in (*DTYPES, "none", "auto"):
        raise unknown("dtype", name, DTYPES)
    return DTYPES.get(name)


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
    if loader.plan.paddle_layout:  # transformers cannot read these files at all
        return _build_and_fill(loader, config, parse_device(device), dtype)
    if "device_map" not in options:
        options["device_map"] = {"": parse_device(device)}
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


def finish(model: Any) -> None:
    """Make transformers' own methods safe on a model with quantized layers."""
    untie(model)
    if model.qregistry.config:
        model.save_pretrained = partial(_save_pretrained, model)


def _save_pretrained(model: Any, save_directory: Any, **_: Any) -> None:
    """transformers would write the packed buffers with nothing to say what they are."""
    qregistry.save(model, save_directory)


def _model_class(config: Any, remote: bool) -> Any:
    names = [name.replace("4_5_For", "4_5For") for name in config.architectures or ()]
    own_code = remote and getattr(config, "auto_map", None)
    if names and not own_code and hasattr(transformers, names[0]):
        return getattr(transformers, names[0])
    if config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM
    causal = any("CausalLM" in name or "LMHead" in name for name in names)
    return transformers.AutoModelForCausalLM if causal else transformers.AutoModel


def _build_and_fill(loader: Loader, config: Any, device: torch.device, dtype: Any) -> Any:
    """Memory that is never written costs nothing, so replaced float layers are free."""
    cls, dtype = _model_class(config, False), dtype or config.dtype
    with require("transformers.initialization", "torch").no_init_weights():
        model = getattr(cls, "from_config", None) or cls._from_config
        model = model(config, dtype=dtype)
    model.tie_weights()
    loader.load_into(model)
    with suppress(OSError):
        folder = loader.plan.checkpoint.folder
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    return model.to(device).eval()
