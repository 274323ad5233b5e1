"""qregistry on PaddlePaddle. It needs no torch."""

from .layers import QuantEmbedding, QuantLinear

__all__ = ["QuantEmbedding", "QuantLinear"]
