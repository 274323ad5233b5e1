"""Blocks: the mappings of options that users type and that checkpoints store.

A block names its method in FastDeploy's dialect (`quantization`) or in the Hub's (`quant_method`).
"""

from collections.abc import Container, Mapping
from importlib.resources import files
from pathlib import Path
from typing import Any, TypeAlias

from qregistry.base.documents import check_size, parse_json, read_document
from qregistry.base.errors import QuantizationError
from qregistry.base.options import tidy
from qregistry.base.registry import fold
from qregistry.formats.fastdeploy import Conventions

Block: TypeAlias = Mapping[str, Any]

# Spellings that only a flag may use; in a checkpoint they mean other things.
ALIASES = {"int4": "wint4", "int8": "wint8", "fp8": "wfp8afp8", "nvfp4": "modelopt_fp4"}

SKIP_KEYS = ("skip", "ignore", "exclude_modules", "modules_to_not_convert", "ignored_layers")
READING_KEYS = frozenset(Conventions.keys())
CACHE_KEYS = frozenset({"kv_cache_quant_type", "is_channel_wise", "has_zero_point"})
# Keys that add to a checkpoint's method, and so make sense without naming one.
EXTRA_KEYS = READING_KEYS | CACHE_KEYS | {"rules", *SKIP_KEYS}

_PRODUCER_SYNONYMS = {
    "modelopt_fp8": "modelopt",
    "modelopt_fp4": "modelopt",
    "modelopt_mixed": "modelopt",
    "sparseml": "compressed_tensors",
    "gptq_marlin": "gptq",
    "awq_marlin": "awq",
}


def parse_quantization(text: str | None) -> dict[str, Any] | None:
    """A flag's text as a block: JSON as it is, a name as `{"quantization": name}`."""
    text = (text or "").strip()
    if text.lower() in ("", "none", "null"):
        return None
    if text[0] not in '{["' and not text.lstrip("-").replace(".", "").isdecimal():
        return {"quantization": text}
    value = parse_json(text)
    if isinstance(value, str):
        return parse_quantization(value)
    if not isinstance(value, dict):
        raise QuantizationError(f"a method name or a JSON object is expected, not {text:.60}")
    return value


def read_block(value: object, methods: Container[str]) -> dict[str, Any] | None:
    """Text or a mapping as a flat block, with any preset written out. It opens no user's file."""
    if isinstance(value, str):
        value = parse_quantization(value)
    if value is None:
        return None
    if not isinstance(value, Mapping):
        raise QuantizationError(f"a method name or a JSON object is expected, not {value!r:.60}")
    check_size(dict(value))
    block = tidy(flatten(value))
    name = block.get("quantization")
    if not isinstance(name, str) or name in methods or fold(name) in ALIASES:
        return block
    options = {key: option for key, option in block.items() if key != "quantization"}
    if fold(name) == "none":
        return options or None
    preset = presets().get(fold(name))
    return tidy(read_document(preset)) | options if preset else block


def presets(folder: str = "") -> dict[str, Path]:
    """The YAML files shipped in configs/, or in one of its folders, by name."""
    root = Path(str(files("qregistry.configs"))) / folder
    return {path.stem: path for path in sorted(root.glob("*.yaml"))}


def preset_names() -> dict[str, Path]:
    """All that a flag may name: presets, and the component policies whose names are free."""
    taken = (*ALIASES, "none")
    return presets() | {k: path for k, path in presets("policies").items() if k not in taken}


def bare_name(block: Block) -> str | None:
    """The name in a block that has nothing else."""
    return fold(str(block["quantization"])) if list(block) == ["quantization"] else None


def flatten(block: Block) -> dict[str, Any]:
    """ModelOpt nests its options under `quantization`, the key with which FastDeploy names one."""
    inner = tidy(block).get("quantization")
    if not isinstance(inner, Mapping):
        return dict(block)
    return {key: value for key, value in tidy(block).items() if key != "quantization"} | dict(inner)


def producer(block: Block) -> str | None:
    """The block's `quant_method` in its usual spelling, also where old exports leave it out."""
    block = tidy(block)
    if "quant_method" in block:
        method = fold(str(block["quant_method"]))
        return _PRODUCER_SYNONYMS.get(method, method)
    if block.get("load_in_4bit") or block.get("load_in_8bit"):
        return "bitsandbytes"
    maker = block.get("producer")
    by_modelopt = isinstance(maker, Mapping) and fold(str(maker.get("name"))) == "modelopt"
    return "modelopt" if by_modelopt or "quant_algo" in block else None


def method_name(block: Block, methods: Container[str]) -> str:
    """The name of the method that a flat block asks for."""
    method = producer(block)
    block = tidy(block)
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
    if method not in methods:
        raise QuantizationError(
            f"the format {block.get('quant_method', method)!r:.60} is not supported; "
            "qregistry methods lists what is"
        )
    return method
