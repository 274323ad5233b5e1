"""What calibration and evaluation need from Paddle."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import paddle
from paddle import Tensor, nn

from qregistry.base.errors import QuantizationError


@contextmanager
def evaluating(model: nn.Layer) -> Iterator[None]:
    """No gradients and no dropout, for a while."""
    modes = [(layer, layer.training) for layer in model.sublayers(include_self=True)]
    for layer, _ in modes:  # `eval` would also switch Paddle's global mode
        layer.training = False
    try:
        with paddle.no_grad():
            yield
    finally:
        for layer, training in modes:
            layer.training = training


def anchor(device: Any) -> Tensor:
    """A tensor on a device that the user named."""
    try:
        return paddle.zeros([1]).to(str(device).replace("cuda", "gpu"))
    except (ValueError, RuntimeError) as error:
        raise QuantizationError(f"the device {device} cannot be used: {error}") from error


def move(thing: Any, like: Tensor) -> Any:
    """A tensor, or a layer in place, to the device of `like`."""
    return thing.to(device=like.place)
