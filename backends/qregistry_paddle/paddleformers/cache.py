"""The packed KV cache in paddleformers models."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import paddle
from paddle import Tensor
from paddleformers.nn.attention.interface import ALL_ATTENTION_FUNCTIONS
from paddleformers.transformers.cache_utils import Cache, DynamicLayer, DynamicSlidingWindowLayer

from qregistry.cache.layer import PackedLayer, PackedStates, attending_directly
from qregistry_paddle.backend import BACKEND


class StandIn:
    """No tensor, so it serves only where the probe saw the cache's tokens pass unchanged."""

    def __init__(self, packed: PackedStates) -> None:
        self.packed = packed

    def __getattr__(self, name: str) -> object:
        return getattr(self.packed.floats, name)


@contextmanager
def wrapping_attention(wrap: Callable) -> Iterator[None]:
    functions = dict(ALL_ATTENTION_FUNCTIONS)
    for name, function in functions.items():
        ALL_ATTENTION_FUNCTIONS.register(name, wrap(function))
    try:
        yield
    finally:
        for name, function in functions.items():
            ALL_ATTENTION_FUNCTIONS.register(name, function)


class QuantCacheLayer(PackedLayer, DynamicLayer):
    backend = BACKEND
    cache_class = Cache
    float_layers = DynamicLayer, DynamicSlidingWindowLayer
    wrapping_attention = staticmethod(wrapping_attention)
    stand_in = staticmethod(StandIn)
    get_max_cache_shape = PackedLayer.get_max_length

    def with_gradient(self, floats: Tensor, new: Tensor) -> Tensor:
        past = paddle.zeros_like(floats[:, :, new.shape[2] :])
        return floats + paddle.concat([past, (new - new.detach()).astype(floats.dtype)], axis=2)

    def get_mask_sizes(self, cache_position: Tensor) -> tuple[int, int]:
        return super().get_mask_sizes(cache_position.shape[0])

    def crop(self, max_length: int) -> None:
        super().crop(max_length or -self.cumulative_length)


for name, function in dict(ALL_ATTENTION_FUNCTIONS).items():
    ALL_ATTENTION_FUNCTIONS.register(name, attending_directly(function, flat=True))
