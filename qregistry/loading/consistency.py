"""Checks of a checkpoint's quantized layers against each other, and against its config."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from qregistry.base.errors import QuantizationError, abbreviate
from qregistry.checkpoint import Checkpoint
from qregistry.checkpoint.modules import StoredModule
from qregistry.config.base import QuantConfig
from qregistry.config.blocks import flatten
from qregistry.formats.base import WeightFormat
from qregistry.naming.names import ORDINARY, Layer
from qregistry.numerics.scheme import Scheme

from .weights import PlannedWeight

_LARGE_WEIGHT = 16  # scales stretch 8-bit codes far beyond this, and trained weights stay below


def check_promised(entries: Mapping[str, PlannedWeight], config: QuantConfig) -> None:
    """Producers pass over layers without listing them, so a float one is taken as it is.

    That ends where nothing at all is quantized, or where the floats are codes in a wider type.
    """
    has_codes = any(planned.format for planned in entries.values())
    for name, planned in entries.items():
        if planned.format or planned.layer.kind not in ORDINARY:
            continue
        if config.expects(planned.layer) and (not has_codes or _holds_codes(planned, config)):
            raise QuantizationError(
                f"{name}: config.json says that it is stored as {config.name()}, but its "
                f"weight is float and its {_scale_name(config, planned)} is missing. Correct "
                "quantization_config, or list the layer as ignored there."
            )


def check_nested(entries: Mapping[str, PlannedWeight], modules: Mapping[str, StoredModule]) -> None:
    """A tensor inside a quantized layer, such as a low-rank correction, is part of its sum."""
    for name, module in modules.items():
        parent = entries.get(name.rpartition(".")[0])
        if name and parent and parent.format:
            unused = [h.name for suffix, h in module.tensors.items() if "amax" not in suffix]
            if unused:
                raise QuantizationError(f"{abbreviate(unused)} has no meaning in {parent.scheme}")


def check_together(entries: Mapping[str, PlannedWeight], checkpoint: Checkpoint) -> None:
    """Each format checks what only all its layers show."""
    formats: dict[type, WeightFormat] = {}
    schemes: dict[type, dict[Layer, Scheme]] = defaultdict(dict)
    for planned in entries.values():
        if planned.format and planned.scheme:
            formats.setdefault(type(planned.format), planned.format)
            schemes[type(planned.format)][planned.layer] = planned.scheme
    block: dict[str, object] = {}
    if formats and (found := checkpoint.quantization_block()):
        block = flatten((checkpoint.side_block() or found).block) | flatten(found.block)
    for kind, format in formats.items():
        format.check_together(schemes[kind], block)


def _holds_codes(planned: PlannedWeight, config: QuantConfig) -> bool:
    """Judged by one row. Narrower codes are packed, and so show in the weight's shape."""
    scheme = config.scheme(replace(planned.layer, stored=True))
    header = planned.module.tensors["weight"]
    if scheme is None or scheme.weight.number.bits != 8 or header.source is None:
        return False
    row = header.item(0).read().astype(np.float32)
    return abs(row).max() > _LARGE_WEIGHT and np.array_equal(scheme.weight.number.round(row), row)


def _scale_name(config: QuantConfig, planned: PlannedWeight) -> str:
    scheme = config.scheme(replace(planned.layer, stored=True))
    for format in config.formats():
        if scheme and format.recognizes(planned.module.tensors, scheme):
            tensors = format.tensors(scheme.for_dtype("float32"), planned.shape)
            return next((each.names[0] for each in tensors if each.field == "scales"), "scale")
    return "scale"
