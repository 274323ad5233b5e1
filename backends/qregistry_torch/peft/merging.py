"""Merging adapters into quantized and calibrated layers, one layer at a time.

PEFT merges each adapter into a float copy of its layer, so any kind that it can merge is covered.
"""

import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from peft import PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper
from torch import nn

from qregistry.backend import backend_of
from qregistry.base.errors import QuantizationError
from qregistry.calibration.harness import intercepted
from qregistry.layers.linear import packed_method
from qregistry.layers.requantizing import quantize_changed
from qregistry.numerics.folds import Fold, fold_of, set_fold
from qregistry_torch.transformers.adapters import forget_adapter_names
from qregistry_torch_core.dequantizing import float_copy, scale_channels
from qregistry_torch_core.layers import Quantized

from .layers import Hooks, release, shards_of


def merge_and_unload(model: nn.Module) -> nn.Module:
    """Also for adapters that were added in place, where PEFT has no such method."""
    if isinstance(model, PeftModel) and not model.active_peft_config.is_prompt_learning:
        return model.merge_and_unload()
    if not any(isinstance(m, BaseTunerLayer | AuxiliaryTrainingWrapper) for m in model.modules()):
        raise QuantizationError("this adapter changes no weights, so there is nothing to merge")
    with requantizing(model):
        _merge_children(model)
    for module in model.modules():
        forget_adapter_names(module)
        vars(module).pop("peft_config", None)
        vars(module).pop("_hf_peft_config_loaded", None)
    return model


def _merge_children(parent: nn.Module) -> None:
    for name, child in list(parent.named_children()):
        if hasattr(child, "unload_and_optionally_merge_module"):
            child = child.unload_and_optionally_merge_module(True, False, None)
        elif isinstance(child, BaseTunerLayer):
            child.merge()
            child = child.get_base_layer()
        parent.add_module(name, child)
        _merge_children(child)


def needs_requantizing(layer: nn.Module) -> bool:
    """Whether this is an adapter that cannot just be added to its base layer's weight."""
    if not isinstance(layer, BaseTunerLayer):
        return False
    base = layer.get_base_layer()
    return isinstance(base, Quantized) or fold_of(base) is not None


@contextmanager
def requantizing(model: nn.Module) -> Iterator[None]:
    """While this lasts, the model's adapters can be merged. They must then be unloaded."""
    if shards_of(model):
        raise QuantizationError("this model is divided among ranks; merge adapters in one process")
    layers = {name: layer for name, layer in model.named_modules() if needs_requantizing(layer)}
    for name, layer in layers.items():
        if not all(torch.isfinite(parameter).all() for parameter in layer.parameters()):
            raise QuantizationError(f"the adapter of {name} holds NaN or infinity")
    with ExitStack() as undo, backend_of(model).full_precision():
        for name, layer in layers.items():
            seed = zlib.crc32(name.removeprefix("base_model.model.").encode())
            undo.enter_context(intercepted(layer, "merge", partial(_merge, layer, seed)))
        yield
    for module in model.modules():  # the hooks that are left are on trained copies of modules
        if hooks := vars(module).get(Hooks.NAME):
            scale_channels(module, hooks.fold)
            set_fold(module, hooks.fold)
    release(model)


@torch.no_grad()
def _merge(
    layer: BaseTunerLayer, seed: int, merge: Callable, *arguments: object, **keywords: object
) -> None:
    base = layer.get_base_layer()
    twin = float_copy(base)
    holder = next(m for m in layer.modules() if m._modules.get("base_layer") is base)
    release(layer)
    holder.base_layer = twin
    try:
        merge(*arguments, **keywords)
    finally:
        holder.base_layer = base
    scale_channels(twin, fold_of(base) or Fold())
    if method := packed_method(base):
        floats = method.backend.array(twin.weight)
        method.store(base, quantize_changed(method.weight(base), floats, seed))
    for name, parameter in base.named_parameters(recurse=False):
        parameter.copy_(twin.get_parameter(name))
