"""qregistry's methods as values of vLLM's `--quantization`.

vLLM calls `register` in each of its processes, whatever it serves, so nothing here imports
qregistry.
"""

from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path

ALIASES = ("int4", "int8", "nvfp4")  # as in qregistry.config.blocks; a test compares them


def register() -> None:
    from vllm.model_executor.layers import quantization

    from .config import Config

    for name in names():
        if name not in quantization.QUANTIZATION_METHODS:  # vLLM would let us replace its own
            # vLLM builds a config with no arguments, so each name needs a class.
            named = type(Config.__name__, (Config,), {"method": name})
            quantization.register_quantization_config(name)(named)


def names() -> list[str]:
    """The installed methods, other people's included, and the presets."""
    methods = [point.name for point in entry_points(group="qregistry.methods")]
    spec = find_spec("qregistry")
    assert spec is not None and spec.origin is not None
    package = Path(spec.origin).parent
    presets = package / "configs"
    if not presets.is_dir():  # an editable install
        presets = package.parent / "configs"
    return [*methods, *ALIASES, *sorted(path.stem for path in presets.glob("*.yaml"))]
