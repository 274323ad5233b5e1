"""The packed KV cache in transformers models."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import PreTrainedModel
from transformers.cache_utils import Cache, DynamicLayer, DynamicSlidingWindowLayer
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from qregistry.cache import attach as generic
from qregistry.cache.layer import PackedLayer, PackedStates, attending_directly
from qregistry.cache.probe import Library
from qregistry.loading.models import QuantizationState
from qregistry_torch_core.backend import BACKEND


class PackedTensor(Tensor):
    """Keys or values that turn into floats as soon as any operator needs them."""

    packed: PackedStates
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls: Any, packed: PackedStates) -> "PackedTensor":
        tokens, codes = packed.tokens, packed.side.codes
        shape = (*codes.shape[:2], tokens.length, packed.side.codec.size)
        dtype = getattr(torch, tokens.kernel.spec.dtype)
        self = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=codes.device)
        self.packed = packed
        return self

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(cls, lambda each: each.packed.floats, (args, kwargs or {}))
        return func(*args, **kwargs)


class QuantCacheLayer(PackedLayer, DynamicLayer):
    backend = BACKEND
    stand_in = staticmethod(PackedTensor)

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple:
        if torch.compiler.is_compiling():
            return self._update_outside_graph(key_states, value_states)
        return super().update(key_states, value_states)

    @torch.compiler.disable
    def _update_outside_graph(self, keys: Tensor, values: Tensor) -> tuple:
        result = super().update(keys, values)
        return tree_map_only(PackedTensor, lambda each: each.packed.floats, result)

    def with_gradient(self, floats: Tensor, new: Tensor) -> Tensor:
        past = floats.shape[2] - new.shape[2]
        return floats + torch.nn.functional.pad(new - new.detach(), (0, 0, past, 0))

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if self.tokens:
            self.batch_select_indices(beam_idx.to(self.tokens.keys.codes.device))


def _run(model: Any, inputs: dict[str, np.ndarray]) -> None:
    device = "cpu" if model.device.type == "meta" else model.device  # offloaded: hooks move it
    with torch.no_grad():
        model(**{k: torch.as_tensor(v, device=device) for k, v in inputs.items()}, use_cache=True)


@contextmanager
def _wrapping(wrap: Callable) -> Iterator[None]:
    find = ALL_ATTENTION_FUNCTIONS.get_interface
    ALL_ATTENTION_FUNCTIONS.get_interface = lambda *args: wrap(find(*args))
    try:
        yield
    finally:
        del ALL_ATTENTION_FUNCTIONS.get_interface


_FLOAT_LAYERS = DynamicLayer, DynamicSlidingWindowLayer
LIBRARY = Library(BACKEND, PreTrainedModel, Cache, _FLOAT_LAYERS, QuantCacheLayer, _run, _wrapping)
ALL_ATTENTION_FUNCTIONS.register("sdpa", attending_directly(ALL_ATTENTION_FUNCTIONS["sdpa"]))


def attach(model: Any, trial: QuantizationState | None = None) -> None:
    generic.attach(model, LIBRARY, trial)
