"""All that qregistry changes in PEFT, once something is quantized. PEFT has no hooks for this.

- `BaseTuner.inject_adapter` fits new adapters to layers that are scaled or divided among ranks.
- It, and `add_adapter` of `PeftModel` and `AdaptionPromptModel`, first refuse those that cannot be.
- `BaseTuner.merge_and_unload` requantizes each layer. `merge_adapter`, which `unmerge_adapter` is
  to undo, refuses quantized layers.
- `PeftModel.get_nb_trainable_parameters` counts packed weights in its total.
- transformers' Trainer reads back the checkpoints of a model with `add_adapter` (see `trainer`).
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

from peft import AdaptionPromptModel, PeftConfig, PeftModel
from peft.tuners.tuners_utils import BaseTuner
from torch import nn

from qregistry.base.errors import QuantizationError, error_context
from qregistry.writing.pretrained import intercept
from qregistry_torch_core.dequantizing import count_packed_weights
from qregistry_torch_core.layers import Quantized

from .layers import begin, check, fit, shards_of
from .merging import needs_requantizing, requantizing


def apply() -> None:
    BaseTuner.inject_adapter = _injecting(BaseTuner.inject_adapter)
    for cls in (PeftModel, AdaptionPromptModel):
        cls.add_adapter = _adding(cls.add_adapter)
    BaseTuner.merge_and_unload = _merging_for_good(BaseTuner.merge_and_unload)
    BaseTuner.merge_adapter = _merging_for_now(BaseTuner.merge_adapter)
    intercept(PeftModel, "get_nb_trainable_parameters", _count)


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


def _merging_for_good(merge: Callable) -> Callable:
    @wraps(merge)
    def wrapped(tuner: nn.Module, *args: Any, **kwargs: Any) -> object:
        with requantizing(tuner):
            return merge(tuner, *args, **kwargs)

    return wrapped


def _merging_for_now(merge: Callable) -> Callable:
    @wraps(merge)
    def wrapped(tuner: nn.Module, *args: Any, **kwargs: Any) -> object:
        if shards_of(tuner) or any(map(needs_requantizing, tuner.modules())):
            raise QuantizationError(
                "merge_adapter could not be undone on quantized layers; use merge_and_unload, or "
                "leave the adapter unmerged"
            )
        return merge(tuner, *args, **kwargs)

    return wrapped


def _count(original: Callable, model: PeftModel) -> tuple[int, int]:
    trainable, total = original(model)
    return trainable, total + count_packed_weights(model)
