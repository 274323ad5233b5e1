"""Switching the framework's global modes for a while, whatever a caller has left on."""

from collections.abc import Iterator
from contextlib import contextmanager

import paddle


@contextmanager
def full_precision() -> Iterator[None]:
    """No mixed precision and no gradients."""
    with paddle.amp.auto_cast(enable=False), paddle.no_grad():
        yield


@contextmanager
def inference(like: paddle.Tensor) -> Iterator[None]:
    before = paddle.get_device()
    paddle.set_device(f"gpu:{like.place.gpu_device_id()}" if like.place.is_gpu_place() else "cpu")
    try:
        with paddle.no_grad():
            yield
    finally:
        paddle.set_device(before)
