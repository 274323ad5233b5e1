"""The device and the float type of a model that is being built."""

import torch
from torch import nn

from qregistry.base.arrays import float_name
from qregistry.base.errors import QuantizationError


def parse_dtype(dtype: object) -> torch.dtype | None:
    name = float_name(dtype)
    return getattr(torch, name) if name else None


def parse_device(device: object) -> torch.device:
    if device in (None, "auto"):
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError) as error:
        reason = str(error).partition("\n")[0]
        raise QuantizationError(f"the device {device} cannot be used: {reason:.200}") from error


def materialize(model: nn.Module, device: torch.device) -> None:
    """Unlike `to_empty`, this keeps ties, and the buffers that the model has computed."""
    for tensor in (*model.parameters(), *model.buffers()):
        real = torch.zeros_like(tensor, device=device) if tensor.is_meta else tensor.to(device)
        if isinstance(tensor, nn.Parameter):
            real = nn.Parameter(real, tensor.requires_grad)
        if real is not tensor:
            torch.utils.swap_tensors(tensor, real)
