"""What kernels need of the memory behind a tensor."""

import torch
from torch import Tensor


def has_memory(tensor: Tensor) -> bool:
    """Whether its storage covers it. Sharding libraries free storages under live tensors."""
    try:
        if not tensor.data_ptr():
            return False
    except RuntimeError:  # sparse, or a wrapper of other tensors
        return False
    if tensor.is_contiguous():
        span = tensor.numel()
    else:
        span = 1 + sum(
            (n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
        )
    return (tensor.storage_offset() + span) * tensor.itemsize <= tensor.untyped_storage().nbytes()


def settle(tensor: Tensor) -> None:
    """GPU kernels start reading weights before earlier work has ended, so wait for a write."""
    if tensor.is_cuda:
        torch.cuda.current_stream(tensor.device).synchronize()
