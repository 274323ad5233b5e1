"""FastDeploy's entry points, for programs that move over from it."""

import argparse
from collections.abc import Mapping
from typing import Any

from qregistry.base.registry import fold

from .base import METHODS, QuantConfig
from .blocks import ALIASES
from .resolution import resolve


def get_quantization_config(name: str) -> type[QuantConfig]:
    """The config class of a method."""
    return METHODS.get(ALIASES.get(fold(str(name)), name))


def parse_quant_config(
    args: Any, model_config: Any, is_ernie: bool = False, is_v1_loader: bool = True
) -> QuantConfig | None:
    """`resolve` on FastDeploy's argument objects, which it leaves unchanged.

    `is_v1_loader` has no effect, as in FastDeploy.
    """
    settings = dict(model_config if isinstance(model_config, Mapping) else vars(model_config))
    settings["architectures"] = ["Ernie4_5"] if is_ernie else []
    return resolve(
        getattr(args, "quantization", None),
        {key: value for key, value in settings.items() if key != "pretrained_config"},
        getattr(args, "tensor_parallel_size", None) or 1,
        bool(getattr(args, "dynamic_load_weight", False)),
    )


def add_argument(parser: Any) -> argparse.Action:
    """Add `--quantization` to an argparse parser. Pass its value to `resolve` or `load`."""
    return parser.add_argument(
        "--quantization",
        metavar="SPEC",
        help=f"a method ({', '.join(METHODS.names())}), JSON, a preset or a YAML file",
    )
