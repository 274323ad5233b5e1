"""All that qregistry changes in PEFT, once something is quantized. PEFT has no hooks for this.

- `BaseTuner.inject_adapter` fits new adapters to layers that are scaled or divided among ranks.
- It, and `add_adapter` of `PeftModel` and `AdaptionPromptModel`, first refuse those that cannot be.
- `BaseTuner.merge_adapter` and `merge_and_unload` refuse fitted adapters, whose sum would be off.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

from peft import AdaptionPromptModel, PeftConfig, PeftModel
from peft.tuners.tuners_utils import BaseTuner
from torch import nn

from qregistry.base.errors import QuantizationError, error_context
from qregistry_torch_core.layers import Quantized

from .layers import Hooks, begin, check, fit, shards_of


def apply() -> None:
    BaseTuner.inject_adapter = _injecting(BaseTuner.inject_adapter)
    for cls in (PeftModel, AdaptionPromptModel):
        cls.add_adapter = _adding(cls.add_adapter)
    for method in ("merge_adapter", "merge_and_unload"):
        setattr(BaseTuner, method, _merging(getattr(BaseTuner, method)))


def _injecting(inject: Callable) -> Callable:
    @wraps(inject)
    def wrapped(
        tuner: BaseTuner, model: nn.Module, adapter_name: str, *args: Any, **kwargs: Any
    ) -> None:
        check(tuner.peft_config[adapter_name], model)
        inject(tuner, model, adapter_name, *args, **kwargs)
        if shards_of(model) or any(isinstance(module, Quantized) for module in model.modules()):
            fit(model)
            for name, module in model.named_modules():
                with error_context(name):
                    begin(module, adapter_name)

    return wrapped


def _adding(add: Callable) -> Callable:
    @wraps(add)
    def wrapped(model: nn.Module, *args: Any, **kwargs: Any) -> object:
        for argument in (*args, *kwargs.values()):
            if isinstance(argument, PeftConfig):
                check(argument, model)
        return add(model, *args, **kwargs)

    return wrapped


def _merging(merge: Callable) -> Callable:
    @wraps(merge)
    def wrapped(tuner: nn.Module, *args: Any, **kwargs: Any) -> object:
        if any(Hooks.NAME in vars(module) for module in tuner.modules()):
            raise QuantizationError(
                "this model's layers are calibrated or divided among ranks; merge adapters into "
                "the float model"
            )
        return merge(tuner, *args, **kwargs)

    return wrapped
