"""One short forward pass, which shows how a model uses its cache and what it puts there."""

import inspect
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from qregistry.backend import Backend
from qregistry.base.arrays import Tensor
from qregistry.base.errors import QuantizationError

from .layer import PackedLayer

ROWS, TOKENS = 8, 16
_ONE_AT_A_TIME = threading.Lock()  # attention functions are global


@dataclass(frozen=True)
class Library:
    """transformers or paddleformers.

    Attributes:
        model: The base class of its models.
        cache: The base class of its caches.
        float_layers: The layers of a cache that `layer` can replace.
        run: Calls a model on these keyword arguments, with a cache and without gradients.
        wrapping: While entered, every attention function is replaced by the wrapper's result.
    """

    backend: Backend
    model: type
    cache: Any
    float_layers: tuple[type, ...]
    layer: type[PackedLayer]
    run: Callable[[Any, dict[str, np.ndarray]], Any]
    wrapping: Callable[[Callable], AbstractContextManager]

    def can_replace(self, layer: Any) -> bool:
        return type(layer) in self.float_layers

    def cache_among(self, args: tuple, kwargs: dict) -> Any:
        for each in (*args, *kwargs.values()):
            if isinstance(each, self.cache) or type(each).__name__.endswith("Cache"):
                return each
        return None


@dataclass
class Sample:
    """What one attention module saw, as float32 [heads, tokens, size].

    It has `queries` only if the cache's tokens reached an attention function unchanged.
    """

    name: str
    keys: np.ndarray
    values: np.ndarray
    queries: np.ndarray | None = None


class Probe:
    """`samples` are by the cache's layer number. `first` is the first module to get the cache."""

    first: Any
    cache: Any
    _latest: Any

    def __init__(self, library: Library, model: Any, modules: dict[str, Any]) -> None:
        self.library, self.samples = library, dict[int, Sample]()
        self.first = self.cache = self._latest = None
        with _ONE_AT_A_TIME, ExitStack() as stack:
            stack.callback(self._release_cache)
            stack.enter_context(library.wrapping(lambda function: partial(self._attend, function)))
            for name, module in modules.items():
                stack.callback(setattr, module, "training", module.training)
                module.training = False
                if isinstance(getattr(module, "layer_idx", None), int):
                    enter = partial(self._enter, name)
                    stack.callback(module.register_forward_pre_hook(enter, with_kwargs=True).remove)
            try:
                library.run(model, _inputs(model))
            except Exception as error:
                raise QuantizationError(
                    f"it does not run on token ids alone ({type(error).__name__}: {error!s:.200})"
                ) from error

    def _release_cache(self) -> None:
        """The wrapper refers back to this probe, which would keep `first` alive."""
        if self.cache is not None:
            del self.cache.update

    def _enter(self, name: str, module: Any, args: tuple, kwargs: dict) -> None:
        self._name, cache = name, self.library.cache_among(args, kwargs)
        if self.cache is None and isinstance(cache, self.library.cache):
            self.first, self.cache = module, cache
            cache.update = partial(self._update, cache.update)

    def _update(
        self, update: Callable, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        result = update(keys, values, *args, **kwargs)
        if keys is not None:
            index = args[0] if args else kwargs["layer_idx"]
            self.samples[index] = Sample(self._name, self._copy(keys), self._copy(values))
            self._latest = self.samples[index], *result
        return result

    def _attend(
        self,
        function: Callable,
        module: Any,
        query: Any,
        key: Any,
        value: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if self._latest and key is self._latest[1] and value is self._latest[2]:
            self._latest[0].queries = self._copy(query)
        return function(module, query, key, value, *args, **kwargs)

    def _copy(self, tensor: Tensor) -> np.ndarray:
        """A row's first token is unlike the others, and would distort their statistics."""
        rows = np.array(self.library.backend.array(tensor.cpu()), np.float32)
        return np.concatenate(list(rows[..., 1:, :]), axis=-2)


def _inputs(model: Any) -> dict[str, np.ndarray]:
    """Rows of arbitrary tokens, from near and far positions: rotary embedding moves outliers."""
    text = getattr(model.config, "text_config", None) or model.config
    # Special tokens lie at the ends of a vocabulary, and may ask for images or audio.
    random = np.random.RandomState(0)
    ids = random.uniform(0.02, 0.5, (ROWS, TOKENS)) * text.vocab_size
    inputs = {"input_ids": ids}
    if limit := getattr(text, "max_position_embeddings", None):
        inputs["input_ids"] = ids = ids[:, :limit]
        if "position_ids" in inspect.signature(model.forward).parameters:
            # Even gaps would meet some channel pair at the same angle in every row.
            places = (np.arange(ROWS) + random.uniform(-0.5, 0.5, ROWS)) / (ROWS - 1)
            places[[0, -1]] = 0, 1
            starts = (limit - ids.shape[1]) * places
            inputs["position_ids"] = starts[:, None] // 1 + np.arange(ids.shape[1])
    return {name: array.astype(np.int64) for name, array in inputs.items()}
