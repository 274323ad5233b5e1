"""A backward pass that only hooks see, for measuring how much each layer matters."""

from collections.abc import Callable

import paddle
from paddle import Tensor


def backpropagate(loss_of: Callable[[Tensor], Tensor]) -> None:
    with paddle.enable_grad():
        zero = paddle.to_tensor(0.0, stop_gradient=False)
        paddle.grad(loss_of(zero), zero)
