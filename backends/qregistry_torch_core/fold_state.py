"""Calibration's channel factors follow a model's tensors through `load_state_dict`.

They travel in a state dict's metadata, which `torch.save` keeps, so its keys stay as they are.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from qregistry.base.errors import warn
from qregistry.numerics.folds import FOLD, Fold, fold_of, set_fold


def track(model: nn.Module) -> None:
    if _record not in model._state_dict_hooks.values():
        model.register_state_dict_post_hook(_record)
        model.register_load_state_dict_pre_hook(_restore)


def _record(model: nn.Module, state: Mapping, prefix: str, metadata: dict[str, Any]) -> None:
    metadata[FOLD] = {
        name: [torch.from_numpy(factors) for factors in fold]
        for name, module in model.named_modules()
        if (fold := fold_of(module))
    }


def _restore(
    model: nn.Module, state: Mapping[str, Tensor], prefix: str, metadata: dict[str, Any], *_: Any
) -> None:
    loaded = {key.removeprefix(prefix).rpartition(".")[0] for key in state}
    modules = {name: module for name, module in model.named_modules() if name in loaded}
    if FOLD in metadata:
        for name, module in modules.items():
            saved = metadata[FOLD].get(name)
            set_fold(module, saved and Fold(*(factors.cpu().numpy() for factors in saved)))
    elif any(_gets_other_codes(m, state.get(f"{prefix}{n}.codes")) for n, m in modules.items()):
        warn(
            "these are not the weights that this model was calibrated with, so its channel factors "
            "are dropped; to keep a calibrated model's, use qregistry.save and qregistry.load"
        )
        for module in modules.values():
            set_fold(module, None)


def _gets_other_codes(module: nn.Module, codes: Tensor | None) -> bool:
    own = module._buffers.get("codes")
    if not fold_of(module) or own is None or codes is None or own.is_meta or codes.is_meta:
        return False
    return own.shape == codes.shape and not torch.equal(own, codes.to(own.device))
