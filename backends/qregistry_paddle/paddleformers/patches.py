"""All that qregistry changes in paddleformers.

Once something is quantized:
- `PretrainedModel.save_pretrained` gives a quantized model to our writer. Its own would store
  packed buffers with nothing to name them.

Once a model has a quantized KV cache (see `cache`):
- The attention functions read packed keys and values directly.

For one model that qregistry loads on a CPU (see `loading`):
- Its float head multiplies a single token on all threads.
"""

from paddleformers.transformers.model_utils import PretrainedModel

from qregistry.writing.pretrained import intercept, save_pretrained


def apply() -> None:
    intercept(PretrainedModel, "save_pretrained", save_pretrained)
