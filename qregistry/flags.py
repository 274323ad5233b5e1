"""What a user asks for: a name, JSON, a preset or a file, turned into a block of options."""

import json
from collections.abc import Mapping
from importlib.resources import files
from os import PathLike
from pathlib import Path
from typing import Any, TypeAlias

from .config import SKIP_KEYS, QuantConfig
from .dialects import flatten, method_of
from .documents import check_size, parse_json, read_document
from .errors import QuantizationError, about, unknown
from .formats.fastdeploy import Conventions
from .options import tidy
from .registry import ALIASES, METHODS, fold

Spec: TypeAlias = str | PathLike | Mapping[str, Any] | QuantConfig | None

# Keys that add to a checkpoint's method, and so make sense without naming one.
READING_KEYS = frozenset(Conventions.keys())
CACHE_KEYS = frozenset({"kv_cache_quant_type", "is_channel_wise", "has_zero_point"})
EXTRA_KEYS = READING_KEYS | CACHE_KEYS | {"rules", *SKIP_KEYS}


def presets(folder: str = "") -> dict[str, Path]:
    """The YAML files shipped in configs/, or in one of its folders, by name."""
    root = Path(str(files("qregistry.configs"))) / folder
    return {path.stem: path for path in sorted(root.glob("*.yaml"))}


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


def preset_names() -> dict[str, Path]:
    """All that a flag may name: presets, and the component policies whose names are free."""
    taken = (*ALIASES, "none")
    return presets() | {k: path for k, path in presets("policies").items() if k not in taken}


def read_flag(spec: Spec) -> dict[str, Any] | None:
    """The block that a flag stands for, with presets and files read."""
    if isinstance(spec, QuantConfig):
        return spec.to_dict()
    if isinstance(spec, str) and not spec.strip().lower().endswith((".yaml", ".yml", ".json")):
        spec = parse_quantization(spec)
    elif isinstance(spec, str | PathLike):
        spec = read_document(Path(str(spec).strip()).expanduser())
    if spec is None:
        return None
    if not isinstance(spec, Mapping):
        raise QuantizationError(f"a method name or a JSON object is expected, not {spec!r:.60}")
    check_size(dict(spec))
    block = tidy(flatten(spec))
    name = block.get("quantization")
    if isinstance(name, str) and name not in METHODS and fold(name) not in ALIASES:
        rest = {key: value for key, value in block.items() if key != "quantization"}
        if fold(name) == "none":
            return rest or None
        if preset := presets().get(fold(name)):
            return tidy(read_document(preset)) | rest
    return block


def is_plain(block: Mapping[str, Any]) -> bool:
    """Whether the flag is a bare name, which FastDeploy rewrites for some models."""
    return list(block) == ["quantization"]


def method_class(block: Mapping[str, Any]) -> type[QuantConfig]:
    """The config class for a block that a user wrote."""
    if block.keys() <= EXTRA_KEYS and block.keys() & {"rules", "kv_cache_quant_type"}:
        return METHODS.get("mix_quant")
    name = method_of(block)
    if "quantization" in block:
        name = ALIASES.get(fold(str(name)), name)
        if not isinstance(name, str) or name not in METHODS:
            choices = [*METHODS.names(), *ALIASES, *preset_names()]
            raise unknown("quantization method", name, choices)
    return METHODS.get(name)


def build(block: Mapping[str, Any]) -> QuantConfig:
    """The config for a block that a user wrote."""
    config = method_class(block).from_config(block)
    with about(config.name()):
        config.refuse_unknown()
    return config


def rule_config(spec: Any) -> QuantConfig | None:
    """The config that a rule's value stands for; None for `skip`."""
    if spec is None:
        raise QuantizationError("it has no value; give a method, or skip")
    if isinstance(spec, str):  # never a path: a checkpoint's rules must not open files
        spec = None if fold(spec) in ("skip", "float") else parse_quantization(spec)
    block = read_flag(spec)
    return None if block is None else build(block)


def describe(block: Mapping[str, Any]) -> str:
    """A flag as the user would type it."""
    return str(block["quantization"]) if is_plain(block) else json.dumps(block, default=str)
