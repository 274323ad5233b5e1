"""What calibration and evaluation need from torch."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from qregistry.base.errors import QuantizationError

from .experts import project


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """No gradients and no dropout, for a while."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, training in modes:
            module.training = training


def anchor(device: Any) -> Tensor:
    """A tensor on a device that the user named."""
    try:
        return torch.zeros(1, device=device)
    except (RuntimeError, AssertionError, TypeError) as error:
        reason = str(error).partition("\n")[0]
        raise QuantizationError(f"the device {device} cannot be used: {reason:.200}") from error


def move(thing: Any, like: Tensor) -> Any:
    """A tensor, or a module in place, to the device of `like`."""
    return thing.to(like.device)


def expert_inputs(
    module: Any, leaf: str, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Iterator[tuple[int, Tensor]]:
    """What each expert of a stacked projection multiplies in this call of its module."""
    experts, x = top_k_index.reshape(-1), hidden_states.reshape(-1, hidden_states.shape[-1])
    if leaf != "down_proj":
        x = x.repeat_interleave(top_k_index.shape[-1], dim=0)
    elif module.has_gate:
        x = module._apply_gate(project(module, "gate_up_proj", x, experts))
    else:
        x = module.act_fn(project(module, "up_proj", x, experts))
    for expert in experts[experts < len(getattr(module, leaf))].unique().tolist():
        yield expert, x[experts == expert]
