"""Loading a checkpoint into a model."""

from functools import partial
from os import PathLike
from typing import Any

import numpy as np

from qregistry.backend import backend_of, get_backend
from qregistry.base.errors import QuantizationError, unknown_choice
from qregistry.checkpoint import Checkpoint
from qregistry.checkpoint.folder import FILE_OPTIONS
from qregistry.checkpoint.hub import HUB_OPTIONS
from qregistry.config.flags import Spec, read_flag
from qregistry.config.resolution import resolve, resolve_quietly
from qregistry.kernels import check_activations
from qregistry.loading import Loader, Plan
from qregistry.loading.library import PipelineLibrary, signer_of, usual_library
from qregistry.loading.mapping import Sources
from qregistry.naming.names import without_numbers
from qregistry.sizing.target import SizeTarget

from .finishing import finish_loading
from .quantizing import Model, quantize, size_target


def load(
    path: str | PathLike,
    quantization: Spec = None,
    backend: str | None = None,
    device: object = None,
    dtype: object = None,
    activations: str = "auto",
    kv_cache: str | None = "auto",
    tensor_parallel_size: int = 1,
    dynamic_load_weight: bool = False,
    calibration: object = None,
    target_size: SizeTarget | int | str | None = None,
    target_bits: float | None = None,
    target_format: str | None = None,
    **options: Any,
) -> Any:
    """Load a folder or hub id, quantizing float weights layer by layer if that is asked for.

    Args:
        quantization: As for `resolve`. A quantized checkpoint needs none.
        backend: `torch` or `paddle`; by default the one that is installed.
        device: By default a GPU if there is one.
        dtype: Of the inputs and of all that stays float; by default the checkpoint's.
        activations: `auto` quantizes inputs where the device has that product, `native` always
            follows the scheme, and `a16` never quantizes them.
        kv_cache: `auto` follows the config, None keeps a float cache, or a cache type.
        tensor_parallel_size: The number of processes that share each layer.
        dynamic_load_weight: Build the model with zeros for weights; see `update_weights`.
        calibration: As for `quantize`. Only one block at a time is in float.
        target_size, target_bits, target_format: As for `quantize`.
        options: Passed to the model library, such as `revision` and `device_map`.
    """
    check_activations(activations)
    flag = read_flag(quantization)
    target = size_target(flag, target_size, target_bits, target_format)
    is_calibrated = calibration is not None or target is not None
    is_whole = tensor_parallel_size == 1 and not dynamic_load_weight
    if is_calibrated and not is_whole:
        raise QuantizationError(
            "calibration needs the whole model and its weights; write a checkpoint with qregistry "
            "quantize, and load that"
        )
    hub_options = {key: options.pop(key) for key in HUB_OPTIONS if key in options}
    file_options = {key: options[key] for key in FILE_OPTIONS if key in options}
    checkpoint = Checkpoint.of(path, **hub_options, **file_options)
    library = signer_of(checkpoint)
    if isinstance(library, PipelineLibrary):
        if backend not in (None, library.backend) or not is_whole:
            raise QuantizationError(
                f"a {library.name} model loads on {library.backend}, whole and with its weights"
            )
        if kv_cache not in ("auto", None):
            raise QuantizationError(f"a {library.name} model has no KV cache; leave out kv_cache")
        first = None if is_calibrated else flag
        model = library.load_folder(
            path, first, device, dtype, activations, **hub_options, **options
        )
        return quantize(model, flag, calibration, activations, target) if is_calibrated else model
    if checkpoint.remote and not dynamic_load_weight:
        resolve_quietly(flag, checkpoint)  # a broken flag should not wait for a download
        checkpoint = Checkpoint.of(path, weights=True, **hub_options, **file_options)
    if is_calibrated:
        from .calibrating import load_calibrated  # `explain` never needs it

        framework = get_backend(backend)
        builder = library or usual_library(framework)
        build = partial(builder.load, device=device, dtype=dtype, **options)
        wanted = target or flag
        return load_calibrated(
            checkpoint, framework, build, wanted, calibration, activations, kv_cache
        )
    config = resolve(flag, checkpoint, tensor_parallel_size, dynamic_load_weight)
    if dynamic_load_weight:
        checkpoint.tensors = {}
    plan = Plan(checkpoint, config)
    loader = Loader(
        plan, get_backend(backend), activations, tensor_parallel_size, dynamic_load_weight
    )
    model = (library or usual_library(loader.backend)).load(loader, device, dtype, **options)
    finish_loading(model, loader, kv_cache)
    return model


def load_weights(
    model: Model,
    path: str | PathLike,
    quantization: Spec = None,
    activations: str = "auto",
    kv_cache: str | None = "auto",
    tensor_parallel_size: int = 1,
) -> Model:
    """Load a checkpoint into a float model that you built, in place. See `load`."""
    check_activations(activations)
    plan = _plan(path, quantization, tensor_parallel_size)
    loader = Loader(plan, backend_of(model), activations, tensor_parallel_size)
    loader.load_into(model)
    finish_loading(model, loader, kv_cache)
    return model


def read_weight(path: str | PathLike, module_name: str, quantization: Spec = None) -> np.ndarray:
    """A layer's weight as float32 [out, in]. An expert's is `<experts>.<e>.<projection>`."""
    entries = _plan(path, quantization).entries
    source = Sources(entries).find(module_name)
    if not source:
        patterns = list(dict.fromkeys(map(without_numbers, entries)))
        raise unknown_choice("layer", module_name, patterns[:30])
    parts = [entries[name] for name in source.names]
    arrays = [p.weight().dequantize() if p.scheme else p.module.read_weight() for p in parts]
    return source.floats(arrays).astype(np.float32, copy=False)


def _plan(path: str | PathLike, quantization: Spec, ranks: int = 1) -> Plan:
    checkpoint = Checkpoint.of(path, weights=True)
    checkpoint.require_weights()
    return Plan(checkpoint, resolve(quantization, checkpoint, ranks))
