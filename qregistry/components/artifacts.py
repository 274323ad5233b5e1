"""A bundle's file names. Export, build and the runtime all take them from here."""

from collections.abc import Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, Literal, Self

from qregistry.base.errors import QuantizationError, unknown_choice
from qregistry.config.precisions import COMPONENTS, QUANTIZED_TAGS

Kind = Literal["onnx", "engine"]

SCHEMA_VERSION = 1
ACTION_HEAD_FORMAT_VERSION = 1
FOLDERS: dict[Kind, str] = {"onnx": "onnx", "engine": "engines"}
METADATA = "export_metadata.json"
REFERENCE = "reference.safetensors"  # inputs, with the quantized torch model's outputs for them
CONSTANTS = "action_head_constants.pt"
CROSS_KV = "dit_cross_kv"


def artifact_name(graph: str, component: str, tag: str, kind: Kind) -> str:
    """The file of one of a component's graphs."""
    if kind not in FOLDERS:
        raise unknown_choice("artifact kind", kind, FOLDERS)
    plain_vit = graph == "vit" and kind == "engine" and tag not in QUANTIZED_TAGS
    return f"{graph}.{kind}" if component == "aux" or plain_vit else f"{graph}_{tag}.{kind}"


def weights_name(onnx_name: str) -> str:
    return f"{onnx_name}.data"


def format_quantization_summary(metadata: Mapping[str, Any] | None) -> str:
    """The lines that export, build and verify print about a bundle."""
    if not metadata or "quantization" not in metadata:
        return "Quantization: none (no quantization metadata)"
    lines = [f"Quantization: {metadata['quantization']}"]
    if metadata["quantization"] != "none":
        tags = (f"{name}={metadata.get(f'{name}_precision', '?')}" for name in COMPONENTS)
        lines.append(f"  {', '.join(tags)}")
        if calibration := metadata.get("calibration"):
            facts = (f"{k}={calibration.get(k)}" for k in ("dataset", "embodiment", "samples"))
            lines.append(f"  Calibration: {', '.join(facts)}")
    return "\n".join(lines)


@dataclass(frozen=True)
class OptimizationArtifacts:
    """The files that the `optimized` execution profile adds."""

    cross_kv: Path
    constants: Path
    format_version: int

    @classmethod
    def from_metadata(
        cls, root: str | PathLike, metadata: Mapping[str, Any] | None, artifact_kind: Kind
    ) -> Self | None:
        if not metadata or not metadata.get("optimized_action_head"):
            return None
        name = artifact_name(CROSS_KV, "dit", metadata.get("dit_precision", "bf16"), artifact_kind)
        version = metadata.get("action_head_format_version") or 0
        try:
            return cls(Path(root, name), Path(root, CONSTANTS), int(version))
        except (TypeError, ValueError):
            raise QuantizationError(
                f"action_head_format_version must be a number, not {version!r:.60}"
            ) from None
