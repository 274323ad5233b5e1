"""Which method a block names, in FastDeploy's dialect (`quantization`) or in the Hub's."""

from collections.abc import Mapping
from typing import Any

from .errors import QuantizationError
from .options import tidy
from .registry import METHODS, fold

_SYNONYMS = {
    "modelopt_fp8": "modelopt",
    "modelopt_fp4": "modelopt",
    "modelopt_mixed": "modelopt",
    "sparseml": "compressed_tensors",
    "gptq_marlin": "gptq",
    "awq_marlin": "awq",
}
_READ = "ModelOpt, FP8, MXFP4, compressed-tensors, GPTQ, AWQ, auto-round and FastDeploy"


def flatten(block: Mapping[str, Any]) -> dict[str, Any]:
    """ModelOpt nests its options under `quantization`, the key with which FastDeploy names one."""
    inner = tidy(block).get("quantization")
    if not isinstance(inner, Mapping):
        return dict(block)
    return {key: value for key, value in tidy(block).items() if key != "quantization"} | dict(inner)


def producer(block: Mapping[str, Any]) -> str | None:
    """The block's `quant_method` in its usual spelling, also where old exports leave it out."""
    block = tidy(block)
    if "quant_method" in block:
        method = fold(str(block["quant_method"]))
        return _SYNONYMS.get(method, method)
    if block.get("load_in_4bit") or block.get("load_in_8bit"):
        return "bitsandbytes"
    maker = block.get("producer")
    by_modelopt = isinstance(maker, Mapping) and fold(str(maker.get("name"))) == "modelopt"
    return "modelopt" if by_modelopt or "quant_algo" in block else None


def method_of(block: Mapping[str, Any]) -> str:
    """The registered name that a flattened block resolves to."""
    method, block = producer(block), tidy(block)
    if "quantization" in block:
        return block["quantization"]
    if method is None:
        raise QuantizationError(
            'no method is named; add a "quantization" key, such as {"quantization": "wint4"}'
        )
    if method == "modelopt":
        return "modelopt_fp4" if fold(str(block.get("quant_algo"))) == "nvfp4" else method
    if method == "fp8":
        return "block_wise_fp8" if "weight_block_size" in block else "fp8_per_tensor"
    if method == "auto_round":
        return "awq" if "awq" in str(block.get("packing_format")).lower() else "gptq"
    if method not in METHODS:
        raise QuantizationError(
            f"the format {block.get('quant_method', method)!r:.60} is not supported. qregistry "
            f"reads {_READ} checkpoints, and quantizes float ones."
        )
    return method
