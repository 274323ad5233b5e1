"""Models with PEFT adapters. PEFT is slow to import, so this waits until someone else has."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook


def without_adapters(model: nn.Module) -> AbstractContextManager[nn.Module]:
    """For a while, put each base layer in its adapter's place. Gives the base model."""
    return _detached(model) if _has_adapters(model) else nullcontext(model)


def watch(model: nn.Module) -> None:
    """Fit the adapters that a model already has. Later ones are fitted as they come."""
    if _has_adapters(model):
        from . import layers as peft_layers

        peft_layers.fit(model)


@contextmanager
def _detached(model: nn.Module) -> Iterator[nn.Module]:
    from . import layers as peft_layers

    with peft_layers.detached(model) as base:
        yield base


def _has_adapters(model: nn.Module) -> bool:
    is_possible = "peft" in sys.modules and isinstance(model, nn.Module)
    return is_possible and any(map(_is_pefts, model.modules()))


def _is_pefts(module: nn.Module) -> bool:
    return any(cls.__module__.startswith("peft.") for cls in type(module).__mro__)


def _notice_peft(parent: nn.Module, name: str, child: nn.Module) -> None:
    """Every PEFT model takes its base model under one of these names before it changes it."""
    if name in ("model", "base_model") and _is_pefts(parent):
        from . import layers as peft_layers

        peft_layers.install()


register_module_module_registration_hook(_notice_peft)
