"""All that qregistry changes in transformers.

On `import qregistry_torch`:
- Our quantizer is registered for the methods `qregistry` and `modelopt`.
- `PreTrainedConfig.get_config_dict` also finds the block of older ModelOpt exports, which lies in a
  side file or lacks `quant_method`. No hook sees those, and their scales would be left out.
- It also lifts the guard from a checkpoint that transformers alone would misread, and
  `AutoQuantizationConfig.from_dict` then picks our quantizer for it.
- `AutoHfQuantizer.merge_quantization_configs` lets a `QRegistryConfig` that the caller passes read
  a checkpoint of any format. transformers would refuse it, or drop its options.

Once something is quantized:
- `PreTrainedModel.save_pretrained` gives a quantized model to our writer. Its own would store
  packed buffers with nothing to name them.
- Its `num_parameters` counts packed weights, and its `dequantize` unpacks them.
- Its `push_to_hub` gives a new repository our model card.

Once a model has a quantized KV cache (see `cache`):
- The attention function `sdpa` reads packed keys and values directly.
- While one forward pass shows what the model caches, all attention functions are watched.

Only while qregistry loads a model (see `hub_kernels`):
- Kernels are not fetched from the Hub unless the caller asks.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

import transformers
from transformers import PreTrainedConfig
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.quantizers import (
    AutoHfQuantizer,
    AutoQuantizationConfig,
    register_quantization_config,
    register_quantizer,
)
from transformers.utils import cached_file

from qregistry.base.documents import read_document
from qregistry.checkpoint.weights import is_guarded
from qregistry.config.blocks import flatten, producer
from qregistry.writing.pretrained import intercept, save_pretrained
from qregistry_torch.float_methods import teach_float_methods

from .pushing import push_to_hub
from .quantizer import QRegistryConfig, QRegistryQuantizer

_HUB_OPTIONS = ("cache_dir", "token", "revision", "local_files_only", "subfolder")
_GUARDED = "read_by_qregistry"


def teach_formats() -> None:
    for method in ("modelopt", "qregistry"):
        register_quantization_config(method)(QRegistryConfig)
        register_quantizer(method)(QRegistryQuantizer)
    original = PreTrainedConfig.get_config_dict.__func__
    PreTrainedConfig.get_config_dict = classmethod(_with_our_blocks(original))
    AutoQuantizationConfig.from_dict = _with_guarded_blocks(AutoQuantizationConfig.from_dict)
    merge = AutoHfQuantizer.merge_quantization_configs
    AutoHfQuantizer.merge_quantization_configs = _preferring_ours(merge)


def apply() -> None:
    intercept(transformers.PreTrainedModel, "save_pretrained", save_pretrained)
    intercept(transformers.PreTrainedModel, "push_to_hub", push_to_hub)
    teach_float_methods(transformers.PreTrainedModel)


def _with_our_blocks(get_config_dict: Callable) -> Callable:
    def wrapped(cls: type, path: str | PathLike, **options: Any) -> tuple[dict, dict]:
        where = {key: options[key] for key in _HUB_OPTIONS if options.get(key) is not None}
        config, rest = get_config_dict(cls, path, **options)
        block = config.get("quantization_config")
        if config and not block and not Path(path).is_file():
            side = cached_file(
                path,
                "hf_quant_config.json",
                _raise_exceptions_for_missing_entries=False,
                _raise_exceptions_for_connection_errors=False,
                _raise_exceptions_for_gated_repo=False,
                **where,
            )
            block = side and {"quant_method": "modelopt", **read_document(Path(side))}
        if isinstance(block, dict) and producer(flatten(block)) == "modelopt":
            config["quantization_config"] = flatten(block) | {"quant_method": "modelopt"}
        if is_guarded(config):
            del config["transformers_weights"]
            if "quantization_config" in config:  # its method stays, for vLLM reads this too
                config["quantization_config"][_GUARDED] = True
        return config, rest

    return wrapped


def _with_guarded_blocks(from_dict: Callable) -> staticmethod:
    def wrapped(block: dict[str, Any]) -> object:
        return QRegistryConfig() if block.get(_GUARDED) else from_dict(block)

    return staticmethod(wrapped)


def _preferring_ours(merge: Callable) -> staticmethod:
    def wrapped(stored: object, passed: object) -> object:
        return passed if isinstance(passed, QRegistryConfig) else merge(stored, passed)

    return staticmethod(wrapped)


def read_packed_caches() -> None:
    from qregistry.cache.layer import attending_directly  # most models never need it

    ALL_ATTENTION_FUNCTIONS.register("sdpa", attending_directly(ALL_ATTENTION_FUNCTIONS["sdpa"]))


@contextmanager
def wrapping_attention(wrap: Callable) -> Iterator[None]:
    find = ALL_ATTENTION_FUNCTIONS.get_interface
    ALL_ATTENTION_FUNCTIONS.get_interface = lambda *args: wrap(find(*args))
    try:
        yield
    finally:
        del ALL_ATTENTION_FUNCTIONS.get_interface
