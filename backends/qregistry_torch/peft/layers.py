"""PEFT's adapters on a model whose channels were scaled, or whose layers are divided among ranks.

An adapter's tensors always mean what they do on the whole float model, so they are loaded, trained
and saved as they are. Hooks scale and slice what goes into them and what comes out.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from peft import PeftConfig, PeftMixedModel, PeftModel
from peft.tuners import ia3, lora
from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper, ModulesToSaveWrapper
from torch import Tensor, nn

from qregistry.backend import backend_of
from qregistry.base.errors import QuantizationError, error_context
from qregistry.loading.state import AdapterNeeds, QuantizationState
from qregistry.numerics.folds import Fold, fold_of
from qregistry.parallel import Shard
from qregistry_torch_core.dequantizing import unfold
from qregistry_torch_core.layers import Quantized

from .trainer import prepare_trainer

# These act on inputs and outputs through modules that can be hooked, or leave the layers alone.
_KINDS = ("LORA", "IA3", "PROMPT_TUNING", "P_TUNING", "MULTITASK_PROMPT_TUNING", "TRAINABLE_TOKENS")
_INITS = (True, False, "gaussian", "eva", "orthogonal")  # the others rewrite the base weight
_VARIANTS = ("DoraLinearVariant", "ALoraLinearVariant")
_FOLDED = (
    "cannot follow the channel factors that calibration moved between this model's layers; use "
    'LoRA, DoRA or IA3, merge it into the float model first, or calibrate with "scaling": "none"'
)
_DIVIDED = "cannot be divided among ranks; use plain LoRA, or merge it into the float model first"


@contextmanager
def detached(model: nn.Module) -> Iterator[nn.Module]:
    """For a while, the base model as it was before it got adapters."""
    base = _inner(model)
    modules = list(model.modules())
    in_place = [(_inner(m), m.parameter_name) for m in modules if isinstance(m, lora.ParamWrapper)]
    no_folds = _obstacle(model, modules)
    with ExitStack() as undo:
        undo.callback(fit, base)
        waiting = [base]
        while waiting:
            children = waiting.pop()._modules
            for name, child in list(children.items()):
                if (inner := _inner(child)) is not child:
                    undo.callback(children.__setitem__, name, child)
                    children[name] = inner
            waiting += [child for child in children.values() if child is not None]
        names = {module: name for name, module in base.named_modules()}
        floats = [f"{names[module]}.{parameter}" for module, parameter in in_place]
        vars(base)[AdapterNeeds.NAME] = AdapterNeeds(no_folds, floats)
        undo.callback(vars(base).pop, AdapterNeeds.NAME)
        yield base


def fit(model: nn.Module) -> None:
    """Hook each adapter as its base layer needs now."""
    if reason := _obstacle(model, [m for m in model.modules() if fold_of(m)]):
        raise QuantizationError(f"{reason} {_FOLDED}")
    prepare_trainer(model)
    shards = shards_of(model)
    for name, module in list(model.named_modules()):
        with error_context(name):
            if isinstance(module, BaseTunerLayer):
                _fit_layer(module, shards.get(name))
            elif isinstance(module, ModulesToSaveWrapper):
                _fit_copies(module, shards.get(name))


def release(model: nn.Module) -> None:
    """Undo `fit`."""
    for module in model.modules():
        vars(module).pop("get_weight_norm", None)
        if vars(module).pop(Hooks.NAME, None):
            for hooks in (module._forward_pre_hooks, module._forward_hooks):
                for key in [key for key, f in hooks.items() if f in (Hooks._before, Hooks._after)]:
                    del hooks[key]


def _inner(module: nn.Module) -> nn.Module:
    """What lies under any of PEFT's wrappers."""
    if isinstance(module, PeftModel):
        return _inner(module.get_base_model())
    if isinstance(module, PeftMixedModel):
        return _inner(module.base_model)
    if isinstance(module, BaseTuner):
        return _inner(module.model)
    if isinstance(module, AuxiliaryTrainingWrapper):
        return _inner(module.original_module)
    return _inner(module.get_base_layer()) if isinstance(module, BaseTunerLayer) else module


def check(config: PeftConfig, model: nn.Module) -> None:
    """Refuse an adapter before it changes the model."""
    if reason := _misfit(config, [module for module in model.modules() if fold_of(module)]):
        raise QuantizationError(f"{reason} {_FOLDED}")
    if shards_of(model):
        reason = _misfit(config, model.modules())
        if reason or config.peft_type == "IA3" or getattr(config, "use_dora", False):
            raise QuantizationError(f"{reason or 'this adapter'} {_DIVIDED}")


def shards_of(model: nn.Module) -> Mapping[str, Shard]:
    return QuantizationState.of(model).shards


def _obstacle(model: nn.Module, scaled: list[nn.Module]) -> str | None:
    """The first of a model's adapters that would go wrong with factors on these modules."""
    for module in model.modules():
        configs = vars(module).get("peft_config") or vars(module).get("_peft_config")
        for config in configs.values() if isinstance(configs, Mapping) else ():
            if reason := _misfit(config, scaled):
                return reason
    return None


def _misfit(config: PeftConfig, scaled: Iterable[nn.Module]) -> str | None:
    if not (scaled := list(scaled)):
        return None
    if config.peft_type not in _KINDS:
        return f"an adapter of the type {config.peft_type.value}"
    if (init := getattr(config, "init_lora_weights", True)) not in _INITS:
        return f"an adapter with init_lora_weights={init!r}"
    if getattr(config, "bias", "none") != "none" and any(map(_has_scaled_bias, scaled)):
        return f"an adapter with bias={config.bias!r}"
    return None


def _has_scaled_bias(module: nn.Module) -> bool:
    fold = fold_of(module)
    return module._parameters.get("bias") is not None and (not fold or len(fold.rows) > 1)


def _fit_layer(layer: BaseTunerLayer, shard: Shard | None) -> None:
    base = _inner(layer)
    dora = getattr(layer, "lora_magnitude_vector", {}).values()
    if hasattr(base, "nf") and hasattr(layer, "fan_in_fan_out"):
        for module in (layer, *dora):  # a Conv1D's weight is [out, in] while it is quantized
            module.fan_in_fan_out = not isinstance(base, Quantized)
    fold = fold_of(base)
    shard = None if shard is None or shard.style.whole else shard
    is_lora = isinstance(layer, lora.Linear)
    variants = (
        {type(variant).__name__ for variant in layer.lora_variant.values()} if is_lora else ()
    )
    if shard and (variants or not is_lora):
        raise QuantizationError(f"this adapter {_DIVIDED}")
    needs_hooks = (fold or shard) and not isinstance(layer, ia3.Linear)  # its factors commute
    if needs_hooks and not (is_lora and set(variants) <= set(_VARIANTS)):
        raise QuantizationError(f"this adapter {_FOLDED}")
    release(layer)
    if not needs_hooks:
        return
    rows, columns = fold or Fold()
    by_columns, by_rows = (shard, None) if shard and shard.style.axis else (None, shard)
    for module in layer.lora_A.values():
        Hooks(Fold(columns=columns), by_columns).attach(module)
    for module in layer.lora_B.values():
        Hooks(Fold(rows=rows), by_rows).attach(module)
    for module in dora:
        module.get_weight_norm = partial(_dora_norm, Fold(rows, columns), module.fan_in_fan_out)


def _fit_copies(wrapper: ModulesToSaveWrapper, shard: Shard | None) -> None:
    """`modules_to_save` trains copies. One of a scaled module gets its float values back."""
    if shard:
        raise QuantizationError(f"a module in modules_to_save {_DIVIDED}")
    for copy in wrapper.modules_to_save.values():
        if any(isinstance(module, Quantized) for module in copy.modules()):
            raise QuantizationError(
                "it is quantized, so modules_to_save cannot train or load it; keep it float with "
                "a rule that skips it"
            )
        release(copy)
        for name, original in wrapper.original_module.named_modules():
            if fold := fold_of(original):
                module = copy.get_submodule(name)
                unfold(module)
                Hooks(fold).attach(module)


@torch.no_grad()
def begin(layer: nn.Module, adapter: str) -> None:
    """A new DoRA adapter starts from the lengths of the float weight's rows."""
    is_dora = isinstance(layer, lora.Linear) and adapter in layer.lora_magnitude_vector
    if not (is_dora and fold_of(layer.get_base_layer())):
        return
    dora, down, up = (
        each[adapter] for each in (layer.lora_magnitude_vector, layer.lora_A, layer.lora_B)
    )
    if not (dora.weight.is_meta or down.weight.is_meta):
        change = dora.get_lora_weight(lora_A=down, lora_B=up)
        weight = layer.get_base_layer().weight
        dora.weight.copy_(dora.get_weight_norm(weight, change, layer.scaling[adapter]))


def _dora_norm(
    fold: Fold, transposed: bool, weight: Tensor, lora_weight: Tensor, scaling: float, **_: Any
) -> Tensor:
    """The length of each row of the adapted weight, as it would be in the float model."""
    adapted = (weight.T if transposed else weight) + scaling * lora_weight
    rows, columns = (torch.from_numpy(factors).to(adapted.device) for factors in fold)
    return (torch.linalg.norm(adapted / columns, dim=1) / rows).to(adapted.dtype)


class Hooks:
    """Makes a module act as if its weight were scaled by `fold`, and then divided by `shard`."""

    NAME = "qregistry_hooks"

    def __init__(self, fold: Fold, shard: Shard | None = None) -> None:
        self.fold = fold
        self.shard = shard
        self._tensors: dict[tuple[str, torch.device], Tensor] = {}

    def attach(self, module: nn.Module) -> None:
        if self.shard is None and all(len(factors) == 1 for factors in self.fold):
            return
        module.register_forward_pre_hook(Hooks._before)
        module.register_forward_hook(Hooks._after)
        vars(module)[self.NAME] = self

    @staticmethod
    def _before(module: nn.Module, arguments: tuple) -> tuple:
        self = module.qregistry_hooks
        x, *others = arguments
        if self.shard and self.shard.style.axis:  # zeros stand for the other ranks' columns
            width = x.shape[-1]
            rank = self.shard.rank
            x = nn.functional.pad(x, (rank * width, (self.shard.size - 1 - rank) * width))
        return self._scaled(x, "columns"), *others

    @staticmethod
    def _after(module: nn.Module, arguments: tuple, y: Tensor) -> Tensor:
        self = module.qregistry_hooks
        y = self._scaled(y, "rows")
        if self.shard is None:
            return y
        if self.shard.style.axis:
            return backend_of(module).join(y, gather=False)
        own_rows = partial(self.shard.index, y.shape[-1])
        return y.index_select(-1, self._constant("own rows", own_rows, y.device))

    def _scaled(self, x: Tensor, axis: str) -> Tensor:
        factors: np.ndarray = getattr(self.fold, axis)
        if len(factors) == 1:
            return x
        return (x * self._constant(axis, lambda: factors, x.device)).to(x.dtype)

    def _constant(self, name: str, make: Callable[[], np.ndarray], device: torch.device) -> Tensor:
        """Copied to each device once, as a tensor that autograd can keep."""
        if (name, device) not in self._tensors:
            with torch.inference_mode(False):
                self._tensors[name, device] = torch.from_numpy(make()).to(device)
        return self._tensors[name, device]
