"""All that qregistry changes in diffusers.

Once something is quantized:
- `ModelMixin.save_pretrained` gives a quantized model to our writer. Its own would store packed
  buffers with nothing to name them.
- Its `num_parameters` counts packed weights, and its `dequantize` unpacks them.

For one pipeline that qregistry loads or quantizes (see `denoising`):
- It and its scheduler become instances of subclasses that report the denoising steps.
"""

from diffusers import ModelMixin

from qregistry.writing.pretrained import intercept, save_pretrained
from qregistry_torch.float_methods import teach_float_methods


def apply() -> None:
    intercept(ModelMixin, "save_pretrained", save_pretrained)
    teach_float_methods(ModelMixin)
