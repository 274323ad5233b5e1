"""Token tables whose rows are multiplied by a constant, as in Gemma and BART."""

import torch
from torch import Tensor, nn

from .layers import QuantEmbedding


class QuantScaledEmbedding(QuantEmbedding):
    def forward(self, input: Tensor) -> Tensor:
        rows = super().forward(input)
        return rows * _in_type(self.embed_scale, rows.dtype)


def is_scaled_embedding(layer: nn.Module) -> bool:
    scale = getattr(layer, "scalar_embed_scale", getattr(layer, "embed_scale", None))
    return type(layer).__name__.endswith("ScaledWordEmbedding") and isinstance(scale, int | float)


def keep_scale(layer: nn.Module) -> None:
    """Gemma holds its scale in a buffer, and the packed buffers have replaced that."""
    if hasattr(layer, "scalar_embed_scale"):
        layer.embed_scale = torch.tensor(layer.scalar_embed_scale, device="cpu")


def _in_type(scale: Tensor | float, dtype: torch.dtype) -> Tensor | float:
    """Gemma rounds its scale to the model's type, and BART does not."""
    return scale.to(dtype) if isinstance(scale, Tensor) else scale
