"""`qregistry.load` for transformers models."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from huggingface_hub.errors import StrictDataclassError
from transformers import PreTrainedConfig, PreTrainedModel

from qregistry.base.documents import utf8_folder
from qregistry.base.errors import QuantizationError, abbreviate, error_context, require
from qregistry.checkpoint.folder import FILE_OPTIONS
from qregistry.checkpoint.origin import name_or_path
from qregistry.loading import Loader
from qregistry.loading.completeness import check_complete
from qregistry_torch.placement import materialize, parse_device, parse_dtype
from qregistry_torch.skeleton import OPTIONAL

from . import ernie_vl, floats, hub_kernels
from .adapters import misshapen_adapters
from .classes import model_class
from .naming import Naming
from .quantizer import QRegistryConfig, misshapen


class _Request(NamedTuple):
    """The model to make. `folder` is the checkpoint's, as transformers can read it."""

    folder: Path
    cls: type[PreTrainedModel]
    config: PreTrainedConfig
    device: torch.device
    dtype: torch.dtype | None


def load(loader: Loader, device: object, dtype: object, **options: Any) -> PreTrainedModel:
    dtype = parse_dtype(dtype)
    device = _device_of_rank(device, loader) if loader.ranks > 1 else parse_device(device)
    options.setdefault("trust_remote_code", False)
    checkpoint = loader.plan.checkpoint
    assert checkpoint.folder
    folder = utf8_folder(checkpoint.folder)
    with error_context(checkpoint.folder):
        config, others = _read_config(folder, checkpoint.config, options)
    if dtype is None and config.dtype and config.dtype.itemsize == 1:  # nothing computes in FP8
        dtype = torch.bfloat16
    cls = model_class(config, loader.plan, options["trust_remote_code"])
    by_hand = loader.plan.paddle_layout or loader.ranks > 1 or loader.empty
    build = _build_and_fill if by_hand else _from_pretrained
    with hub_kernels.only_as_requested(options):
        model = build(loader, _Request(folder, cls, config, device, dtype), others)
    model.name_or_path = model.config.name_or_path = name_or_path(checkpoint.folder)
    return model


def _device_of_rank(device: object, loader: Loader) -> torch.device:
    """`cuda` with no number is a GPU of each process's own. NCCL needs it to be the current one."""
    found = parse_device(device)
    if found.type != "cuda":
        return found
    if device in (None, "auto") or torch.device(device).index is None:
        # With no launcher, the program may have chosen for itself.
        local = os.environ.get("LOCAL_RANK") or found.index or loader.backend.rank(loader.ranks)
        found = torch.device("cuda", int(local) % torch.cuda.device_count())
    torch.cuda.set_device(found)
    return found


def _read_config(
    folder: Path, settings: Mapping[str, Any], options: dict[str, Any]
) -> tuple[PreTrainedConfig, dict[str, Any]]:
    """The float model's config, and the options that are not settings of it."""
    try:
        if settings.get("model_type") == ernie_vl.BAIDUS_TYPE and not options["trust_remote_code"]:
            config, others = ernie_vl.read_config(settings, options)
        else:
            config, others = transformers.AutoConfig.from_pretrained(
                folder, return_unused_kwargs=True, **options
            )
    except (OSError, ValueError, KeyError, StrictDataclassError) as error:
        raise QuantizationError(f"transformers cannot use config.json: {error}") from error
    others.pop("name_or_path", None)
    for holder in (config, config.get_text_config()):
        vars(holder).pop("quantization_config", None)
    hub_kernels.drop_stored_choices(config, options)
    return config, others | {"trust_remote_code": options["trust_remote_code"]}


def _from_pretrained(loader: Loader, request: _Request, options: dict[str, Any]) -> PreTrainedModel:
    folder, cls, config, device, dtype = request
    checkpoint = loader.plan.checkpoint
    options.setdefault("device_map", {"": device})
    if not loader.plan.is_float:
        options["quantization_config"] = QRegistryConfig()
        options["quantization_config"].loader = loader
    if checkpoint.adapter_files:
        require("peft", "torch")  # without it, transformers would leave the adapter out
        check_complete(loader.plan)  # its report will be of the adapter alone
    weights = checkpoint.weights.name if checkpoint.weights else ""
    if weights.endswith((".safetensors", ".safetensors.index.json")):
        config.transformers_weights = weights
    elif variant := re.search(r"\.index\.(.+)\.json$", weights):  # refused by that setting
        options["variant"] = variant[1]
    may_differ = options.get("ignore_mismatched_sizes", False)
    options["ignore_mismatched_sizes"] = True  # transformers' own error names no tensor
    try:
        model, report = cls.from_pretrained(
            folder, config=config, dtype=dtype, output_loading_info=True, **options
        )
    except OSError as error:
        raise QuantizationError(f"{checkpoint.folder}: {error}") from error
    except ValueError as error:
        if isinstance(error, QuantizationError) or not checkpoint.adapter_files:
            raise
        raise QuantizationError(f"the adapter does not fit its base model: {error}") from error
    if checkpoint.adapter_files and (stray := sorted(report["unexpected_keys"])):
        raise QuantizationError(f"the model has no place for its adapter's {abbreviate(stray)}")
    vars(model.config).pop("transformers_weights", None)
    if (mismatched := [*report["mismatched_keys"], *misshapen_adapters(model)]) and not may_differ:
        raise misshapen(checkpoint, *min(mismatched))
    if missing := sorted(key for key in report["missing_keys"] if not OPTIONAL.search(key)):
        raise QuantizationError(f"{checkpoint.folder} has no tensor for {abbreviate(missing)}")
    return model


def _build_and_fill(loader: Loader, request: _Request, options: dict[str, Any]) -> PreTrainedModel:
    """For what `from_pretrained` cannot do: Paddle's files, slices of weights, and no weights."""
    folder, cls, config, device, dtype = request
    if others := options.keys() - {*FILE_OPTIONS, "use_kernels"}:
        raise QuantizationError(f"{abbreviate(others)} cannot be used with this checkpoint or mode")
    if hasattr(cls, "from_config"):
        build = partial(cls.from_config, trust_remote_code=options["trust_remote_code"])
    else:
        build = cls._from_config
    with require("accelerate", "torch").init_empty_weights(include_buffers=False):
        model = build(config, dtype=dtype or config.dtype)
    model.tie_weights()
    naming = Naming(model)
    rename = partial(naming.rename, loader.plan)
    loader.rearranged = naming.rearranged(loader.plan)
    loader.converted = floats.converted(loader, naming)
    loader.load_into(model, rename, naming.style, partial(materialize, model, device))
    with suppress(OSError):
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    model.eval()
    if options.get("use_kernels"):
        model.set_use_kernels(True)
    return model
