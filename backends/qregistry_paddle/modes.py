"""Switching the framework's global modes for a while, whatever a caller has left on."""

from collections.abc import Iterator
from contextlib import contextmanager

import paddle
from paddle import nn


@contextmanager
def full_precision() -> Iterator[None]:
    """No mixed precision and no gradients."""
    with paddle.amp.auto_cast(enable=False), paddle.no_grad():
        yield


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


@contextmanager
def inference(like: paddle.Tensor) -> Iterator[None]:
    before = paddle.get_device()
    paddle.set_device(f"gpu:{like.place.gpu_device_id()}" if like.place.is_gpu_place() else "cpu")
    try:
        with paddle.no_grad():
            yield
    finally:
        paddle.set_device(before)
