"""The packed KV cache in paddleformers models."""

import paddle
from paddle import Tensor
from paddleformers.transformers.cache_utils import Cache, DynamicLayer, DynamicSlidingWindowLayer

from qregistry.cache.layer import PackedLayer, PackedStates
from qregistry_paddle.backend import BACKEND

from . import patches


class StandIn:
    """No tensor, so it serves only where the probe saw the cache's tokens pass unchanged."""

    def __init__(self, packed: PackedStates) -> None:
        self.packed = packed

    def __getattr__(self, name: str) -> object:
        return getattr(self.packed.floats, name)


class QuantCacheLayer(PackedLayer, DynamicLayer):
    backend = BACKEND
    cache_class = Cache
    float_layers = DynamicLayer, DynamicSlidingWindowLayer
    wrapping_attention = staticmethod(patches.wrapping_attention)
    stand_in = staticmethod(StandIn)
    get_max_cache_shape = PackedLayer.get_max_length

    def with_gradient(self, floats: Tensor, new: Tensor) -> Tensor:
        past = paddle.zeros_like(floats[:, :, new.shape[2] :])
        return floats + paddle.concat([past, (new - new.detach()).astype(floats.dtype)], axis=2)

    def get_mask_sizes(self, cache_position: Tensor) -> tuple[int, int]:
        return super().get_mask_sizes(cache_position.shape[0])

    def crop(self, max_length: int) -> None:
        super().crop(max_length or -self.cumulative_length)


patches.read_packed_caches()
