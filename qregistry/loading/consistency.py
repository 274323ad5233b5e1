"""Checks of a checkpoint's quantized layers against each other, and against its config."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from qregistry.base.errors import QuantizationError, abbreviate
from qregistry.checkpoint import Checkpoint
from qregistry.checkpoint.modules import StoredModule
from qregistry.config.base import QuantConfig
from qregistry.config.blocks import flatten
from qregistry.formats.base import WeightFormat
from qregistry.naming.names import Layer, without_numbers
from qregistry.numerics.scheme import Scheme

from .weights import PlannedWeight

_PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")


def check_promised(entries: Mapping[str, PlannedWeight], config: QuantConfig) -> None:
    """Producers pass over odd layers and vision towers without listing them; never these."""
    stored = {without_numbers(name) for name, planned in entries.items() if planned.format}
    towers = {name.partition("*")[0] for name in stored if "*" in name}
    for name, planned in entries.items():
        if planned.format or planned.layer.kind not in ("linear", "expert"):
            continue
        pattern = without_numbers(name)
        is_usual = planned.layer.leaf in _PROJECTIONS and pattern.partition("*")[0] in towers
        if (not stored or pattern in stored or is_usual) and config.expects(planned.layer):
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


def _scale_name(config: QuantConfig, planned: PlannedWeight) -> str:
    scheme = config.scheme(replace(planned.layer, stored=True))
    for format in config.formats():
        if scheme and format.recognizes(planned.module.tensors, scheme):
            tensors = format.tensors(scheme.for_dtype("float32"), planned.shape)
            return next((each.names[0] for each in tensors if each.field == "scales"), "scale")
    return "scale"
