"""qregistry on PyTorch. Importing it teaches transformers to load ModelOpt checkpoints."""

import importlib.util

from .layers import QuantEmbedding, QuantLinear, QuantStack

__all__ = ["QuantEmbedding", "QuantLinear", "QuantStack"]

if importlib.util.find_spec("transformers"):
    from .quantizer import QRegistryConfig

    __all__ += ["QRegistryConfig"]
