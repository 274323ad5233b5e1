"""A backward pass that only hooks see, for measuring how much each layer matters."""

from collections.abc import Callable

import torch
from torch import Tensor


def backpropagate(loss_of: Callable[[Tensor], Tensor]) -> None:
    with torch.enable_grad():
        zero = torch.zeros((), requires_grad=True)
        torch.autograd.grad(loss_of(zero), zero)
