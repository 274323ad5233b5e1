"""The packed KV cache in paddleformers models."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddleformers.nn.attention.interface import ALL_ATTENTION_FUNCTIONS
from paddleformers.transformers.cache_utils import Cache, DynamicLayer, DynamicSlidingWindowLayer
from paddleformers.transformers.model_utils import PretrainedModel

from qregistry.cache.layer import PackedLayer, PackedStates, attending_directly
from qregistry.cache.probe import Library
from qregistry_paddle.backend import BACKEND


class StandIn:
    """No tensor, so it serves only where the probe saw the cache's tokens pass unchanged."""

    def __init__(self, packed: PackedStates) -> None:
        self.packed = packed

    def __getattr__(self, name: str) -> Any:
        return getattr(self.packed.floats, name)


class QuantCacheLayer(PackedLayer, DynamicLayer):
    backend = BACKEND
    stand_in = staticmethod(StandIn)
    get_max_cache_shape = PackedLayer.get_max_length

    def with_gradient(self, floats: Tensor, new: Tensor) -> Tensor:
        past = paddle.zeros_like(floats[:, :, new.shape[2] :])
        return floats + paddle.concat([past, (new - new.detach()).astype(floats.dtype)], axis=2)

    def get_mask_sizes(self, cache_position: Tensor) -> tuple[int, int]:
        return super().get_mask_sizes(cache_position.shape[0])

    def crop(self, max_length: int) -> None:
        super().crop(max_length or -self.cumulative_length)


def _run(model: Any, inputs: dict[str, np.ndarray]) -> None:
    with paddle.no_grad():
        model(**{k: paddle.to_tensor(v) for k, v in inputs.items()}, use_cache=True)


def _register(functions: dict[str, Callable], wrap: Callable = lambda same: same) -> None:
    for name, function in functions.items():
        ALL_ATTENTION_FUNCTIONS.register(name, wrap(function))


@contextmanager
def _wrapping(wrap: Callable) -> Iterator[None]:
    functions = dict(ALL_ATTENTION_FUNCTIONS)
    _register(functions, wrap)
    try:
        yield
    finally:
        _register(functions)


_FLOAT_LAYERS = DynamicLayer, DynamicSlidingWindowLayer
LIBRARY = Library(BACKEND, PretrainedModel, Cache, _FLOAT_LAYERS, QuantCacheLayer, _run, _wrapping)
_register(dict(ALL_ATTENTION_FUNCTIONS), partial(attending_directly, flat=True))
