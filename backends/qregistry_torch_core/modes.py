"""Switching the framework's global modes for a while, whatever a caller has left on."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress

import torch


@contextmanager
def full_precision() -> Iterator[None]:
    """No autocast, TF32 or gradients. New tensors are ordinary ones, fit for training later."""
    with (
        torch.autocast("cpu", enabled=False),
        torch.autocast("cuda", enabled=False),
        torch.inference_mode(False),
        torch.no_grad(),
        _float32_matmul(),
    ):
        yield


@contextmanager
def _float32_matmul() -> Iterator[None]:
    """torch has one overall setting and one for each library, and insists that they agree."""
    libraries = [torch.backends.cuda.matmul, torch.backends.mkldnn.matmul]
    own = [library.fp32_precision for library in libraries]
    if set(own) <= {"none", "ieee"}:
        yield
        return
    overall = "highest"
    with suppress(RuntimeError):  # it cannot be read once a library's has been set
        overall = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(overall)
        for library, precision in zip(libraries, own, strict=True):
            library.fp32_precision = precision


@contextmanager
def inference(like: torch.Tensor) -> Iterator[None]:
    with torch.no_grad(), torch.cuda.device(like.device) if like.is_cuda else nullcontext():
        yield
