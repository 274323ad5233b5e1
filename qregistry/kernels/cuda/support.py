"""Which devices the CUDA kernels run on, and their types. Nothing here imports a compiler."""

from qregistry.kernels.dispatch import missing_package
from qregistry.kernels.runtime import Device

# Triton's names of types.
TYPES = {
    "float32": "fp32",
    "float16": "fp16",
    "bfloat16": "bf16",
    "e4m3": "fp8e4nv",
    "int8": "i8",
    "uint8": "u8",
    "int16": "i16",
    "int32": "i32",
    "int64": "i64",
}


def pointer(dtype: str, aligned: bool = True) -> str:
    """The type of a pointer to a dtype, named as `Runtime` names it."""
    return f"*{TYPES[dtype]}:16" if aligned else f"*{TYPES[dtype]}"


def cuda_refusal(device: Device) -> str | None:
    """Why no kernel that is launched through the CUDA driver runs on this device, if so."""
    if device.type != "cuda" or device.capability < 80:
        return "it needs an NVIDIA GPU of sm_80 or later"
    return missing_package("triton", "cuda.bindings")
