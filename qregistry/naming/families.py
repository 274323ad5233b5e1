"""All that is particular to a model family, as data."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Family:
    """Models that depart from the usual names and layouts in the same way.

    Attributes:
        model_types: Values of config.json's `model_type` that belong to it.
        architectures: Beginnings of the class names that belong to it.
        bare_names: The flag that a method's name, given with no option, stands for.
    """

    model_types: tuple[str, ...] = ()
    architectures: tuple[str, ...] = ()
    bare_names: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)


FAMILIES = (
    Family(
        architectures=("Ernie4",),
        bare_names={
            "wint4": {
                "quantization": "mix_quant",
                "dense_quant_type": "wint8",
                "moe_quant_type": "wint4",
            }
        },
    ),
    Family(
        model_types=("gpt_oss",),
        # Its format, and its training, cover only the experts.
        bare_names={"mxfp4": {"quantization": "mxfp4", "skip": ["self_attn"]}},
    ),
)
USUAL = Family()


def family_of(config: Mapping[str, Any]) -> Family:
    """The family of the model that a config.json describes."""
    text_config = config.get("text_config")
    parts = [config, text_config] if isinstance(text_config, Mapping) else [config]
    classes = config.get("architectures")
    classes = [str(name) for name in classes] if isinstance(classes, list) else []
    for family in FAMILIES:
        by_type = any(part.get("model_type") in family.model_types for part in parts)
        if by_type or any(name.startswith(family.architectures) for name in classes):
            return family
    return USUAL
