"""qregistry in torch's libraries. Importing it teaches transformers to load ModelOpt files."""

import importlib.util

from qregistry_torch_core.layers import QuantEmbedding, QuantLinear, QuantStack

__all__ = ["QuantEmbedding", "QuantLinear", "QuantStack"]

if importlib.util.find_spec("transformers"):
    from .transformers.patches import teach_formats
    from .transformers.quantizer import QRegistryConfig

    __all__ += ["QRegistryConfig"]
    teach_formats()
