"""Which devices the CUDA kernels run on. Nothing here imports a compiler."""

from qregistry.kernels.dispatch import missing_package
from qregistry.kernels.runtime import Device


def cuda_refusal(device: Device) -> str | None:
    """Why no kernel that is launched through the CUDA driver runs on this device, if so."""
    if device.type != "cuda" or device.capability < 80:
        return "it needs an NVIDIA GPU of sm_80 or later"
    return missing_package("triton", "cuda.bindings")
