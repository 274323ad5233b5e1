"""All that qregistry changes in paddleformers.

Once something is quantized:
- `PretrainedModel.save_pretrained` gives a quantized model to our writer. Its own would store
  packed buffers with nothing to name them.

Once a model has a quantized KV cache (see `cache`):
- The attention functions read packed keys and values directly.
- While one forward pass shows what the model caches, all attention functions are watched.

While qregistry imports a model's code, if PaddleFleet is not installed:
- The modules that need it are placeholders. A model that uses them raises that it is missing.

For one model that qregistry loads on a CPU (see `loading`):
- Its float head multiplies a single token on all threads.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import NoReturn

from paddleformers.nn.attention.interface import ALL_ATTENTION_FUNCTIONS
from paddleformers.transformers.model_utils import PretrainedModel
from paddleformers.utils.import_utils import is_paddlefleet_available

from qregistry.writing.pretrained import intercept, save_pretrained


class _MissingProvider:
    @classmethod
    def from_config(cls, config: object) -> NoReturn:
        raise ImportError("this model needs paddlefleet, which is not installed")


# What models' code imports from each module that needs PaddleFleet.
_PLACEHOLDERS: dict[str, dict[str, object]] = {
    "paddleformers.transformers.gpt_provider": {"GPTModelProvider": _MissingProvider},
    "paddlefleet_ops": {"is_deep_ep_available": lambda: False},
}


def apply() -> None:
    intercept(PretrainedModel, "save_pretrained", save_pretrained)


@contextmanager
def fleet_optional() -> Iterator[None]:
    """Qwen's code imports PaddleFleet, a trainer for GPUs, though its plain classes use none."""
    names = () if is_paddlefleet_available() else _PLACEHOLDERS.keys() - sys.modules.keys()
    for name in names:
        sys.modules[name] = ModuleType(name)
        vars(sys.modules[name]).update(_PLACEHOLDERS[name])
    try:
        yield
    finally:
        for name in names:
            del sys.modules[name]


def read_packed_caches() -> None:
    from qregistry.cache.layer import attending_directly  # most models never need it

    for name, function in dict(ALL_ATTENTION_FUNCTIONS).items():
        ALL_ATTENTION_FUNCTIONS.register(name, attending_directly(function, flat=True))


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
