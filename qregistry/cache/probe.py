"""One short forward pass, which shows how a model uses its cache and what it puts there."""

import inspect
import threading
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from qregistry.base.arrays import Module, Tensor
from qregistry.base.errors import QuantizationError

from .layer import PackedLayer

ROWS, TOKENS = 8, 16
_ONE_AT_A_TIME = threading.Lock()  # attention functions are global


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

    def __init__(self, model: Any, modules: dict[str, Any], layer_class: type[PackedLayer]) -> None:
        backend = layer_class.backend
        self.layer_class = layer_class
        self.samples: dict[int, Sample] = {}
        self.first: Any = None
        self.cache: Any = None
        self._latest: tuple[Sample, Tensor, Tensor] | None = None
        wrapping = layer_class.wrapping_attention(lambda function: partial(self._attend, function))
        with _ONE_AT_A_TIME, wrapping, backend.evaluating(model), ExitStack() as stack:
            stack.callback(self._release_cache)
            for name, module in modules.items():
                if isinstance(getattr(module, "layer_idx", None), int):
                    enter = partial(self._enter, name)
                    stack.callback(module.register_forward_pre_hook(enter, with_kwargs=True).remove)
            try:
                like = next(iter(model.parameters()))
                if backend.device(like).type == "meta":  # offloaded: hooks move the inputs
                    like = backend.on_device("cpu")
                inputs = {name: backend.tensor(ids, like) for name, ids in _inputs(model).items()}
                model(**inputs, use_cache=True)
            except Exception as error:
                raise QuantizationError(
                    f"it does not run on token ids alone ({type(error).__name__}: {error!s:.200})"
                ) from error

    def _release_cache(self) -> None:
        """The wrapper refers back to this probe, which would keep `first` alive."""
        if self.cache is not None:
            del self.cache.update

    def _enter(self, name: str, module: Module, args: tuple, kwargs: dict) -> None:
        self._name = name
        cache = self.layer_class.cache_among(args, kwargs)
        if self.cache is None and isinstance(cache, self.layer_class.cache_class):
            self.first = module
            self.cache = cache
            self.cache.update = partial(self._update, self.cache.update)

    def _update(
        self, update: Callable, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        result = update(keys, values, *args, **kwargs)
        if keys is not None:
            index = args[0] if args else kwargs["layer_idx"]
            self.samples[index] = Sample(self._name, self._copy(keys), self._copy(values))
            self._latest = self.samples[index], result[0], result[1]
        return result

    def _attend(
        self, function: Callable, module: Module, query: Tensor, key: Tensor, value: Tensor,
        *args: object, **kwargs: object,
    ) -> object:  # fmt: skip
        if self._latest:
            sample, cached_keys, cached_values = self._latest
            if key is cached_keys and value is cached_values:
                sample.queries = self._copy(query)
        return function(module, query, key, value, *args, **kwargs)

    def _copy(self, tensor: Tensor) -> np.ndarray:
        """A row's first token is unlike the others, and would distort their statistics."""
        rows = self.layer_class.backend.to_floats(tensor)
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
