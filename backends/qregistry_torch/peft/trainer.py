"""Resuming transformers' Trainer on a model that got its adapter from `add_adapter`.

Trainer saves that adapter alone, but reads such a checkpoint back only into a `PeftModel`.
"""

import sys
from collections.abc import Callable
from functools import cache, wraps
from pathlib import Path
from typing import TYPE_CHECKING

from peft import load_peft_weights, set_peft_model_state_dict
from torch import nn
from transformers import PreTrainedModel

from qregistry.base.errors import QuantizationError, abbreviate
from qregistry.checkpoint.weights import ADAPTER_CONFIG
from qregistry.writing.pretrained import is_quantized

if TYPE_CHECKING:
    from transformers import Trainer


def prepare_trainer(model: nn.Module) -> None:
    """Trainer takes a second to import, so that is done only for an adapter that it may train."""
    configs = vars(model).get("peft_config", {}) if isinstance(model, PreTrainedModel) else {}
    if "transformers.trainer" in sys.modules or not all(c.inference_mode for c in configs.values()):
        _patch_trainer()


@cache
def _patch_trainer() -> None:
    try:
        from transformers import Trainer
    except (ImportError, RuntimeError):  # then the user cannot import it either
        return
    Trainer._load_from_checkpoint = _loading(Trainer._load_from_checkpoint)
    Trainer._load_best_model = _loading(Trainer._load_best_model)


def _loading(load: Callable) -> Callable:
    @wraps(load)
    def wrapped(trainer: "Trainer", *arguments: object, **keywords: object) -> None:
        model = getattr(trainer.model, "_orig_mod", trainer.model)
        folder = Path(str(arguments[0] if arguments else trainer.state.best_model_checkpoint))
        has_own_adapter = vars(model).get("_hf_peft_config_loaded")
        if has_own_adapter and is_quantized(model) and (folder / ADAPTER_CONFIG).exists():
            _refill_adapter(model, folder)
        else:
            load(trainer, *arguments, **keywords)

    return wrapped


def _refill_adapter(model: nn.Module, folder: Path) -> None:
    """In place, since an optimizer may hold the parameters."""
    stored = load_peft_weights(str(folder), device="cpu")
    tensors = {name.removeprefix("base_model.model."): each for name, each in stored.items()}
    (adapter, *_) = model.active_adapters()
    try:
        misfits = set_peft_model_state_dict(model, tensors, adapter).unexpected_keys
    except (RuntimeError, KeyError) as error:
        raise QuantizationError(
            f"{folder} holds another adapter than the model: {error}"
        ) from error
    if misfits:
        raise QuantizationError(
            f"{folder} holds another adapter than the model, which has no {abbreviate(misfits)}"
        )
