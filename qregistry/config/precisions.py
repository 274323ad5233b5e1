"""The components of a model, and the precision tags that a policy gives them."""

from qregistry.base.errors import unknown_choice

COMPONENTS = ("vit", "llm", "dit", "aux")
QUANTIZED_TAGS = {"fp8": "e4m3", "nvfp4": "e2m1"}  # with the element type that each promises
_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


def trt_boundary_precision(tag: str) -> str:
    """The precision of a graph's inputs and outputs."""
    return "fp16" if tag in QUANTIZED_TAGS else tag


def resolve_dtype(tag: str) -> str:
    """The name of the float type that a tag's graph has."""
    if not isinstance(tag, str) or trt_boundary_precision(tag) not in _DTYPES:
        raise unknown_choice("precision", tag, [*_DTYPES, *QUANTIZED_TAGS])
    return _DTYPES[trt_boundary_precision(tag)]
