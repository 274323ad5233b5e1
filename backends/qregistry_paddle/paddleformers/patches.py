"""All that qregistry changes in paddleformers.

Once something is quantized:
- `PretrainedModel.save_pretrained` gives a quantized model to our writer. Its own would store
  packed buffers with nothing to name them.

Once a model has a quantized KV cache (see `cache`):
- The attention functions read packed keys and values directly.
- While one forward pass shows what the model caches, all attention functions are watched.

For one model that qregistry loads on a CPU (see `loading`):
- Its float head multiplies a single token on all threads.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from paddleformers.nn.attention.interface import ALL_ATTENTION_FUNCTIONS
from paddleformers.transformers.model_utils import PretrainedModel

from qregistry.writing.pretrained import intercept, save_pretrained


def apply() -> None:
    intercept(PretrainedModel, "save_pretrained", save_pretrained)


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
