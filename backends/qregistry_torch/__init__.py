"""qregistry on PyTorch. Importing it teaches transformers to load ModelOpt checkpoints."""

import importlib.util

from qregistry.writing.pretrained import intercept_saves
from qregistry_torch_core.layers import QuantEmbedding, QuantLinear, QuantStack

__all__ = ["QuantEmbedding", "QuantLinear", "QuantStack"]

if importlib.util.find_spec("transformers"):
    from .transformers.quantizer import QRegistryConfig

    __all__ += ["QRegistryConfig"]

intercept_saves()  # for models that are unpickled, or quantized layer by layer
