"""Model libraries' own ways to save, which would write packed buffers with nothing to name them.

Their classes are changed, and not the model: a quantized layer may lie in any model, whichever
part of it was passed to `quantize`. A model with nothing quantized is saved by the library.
"""

import copy
import inspect
import sys
from collections.abc import Callable
from functools import wraps
from typing import Any, NoReturn

from qregistry.backend import backend_of
from qregistry.base.errors import QuantizationError
from qregistry.layers.linear import LinearMethod
from qregistry.loading import models

from .destination import SHARD_BYTES, Destination
from .from_model import is_a, write_model

Save = Callable[..., Any]

# Keywords that bear only on uploads, adapters, pickles and divided models.
_IDLE = (
    *("token", "save_peft_format", "save_function", "merge_tensor_parallel"),
    *("save_checkpoint_format", "memory_growth_threshold"),
)
_ALWAYS = {"safe_serialization": True, "save_to_hf": True}
_WAYS_OUT = {
    "variant": "variants share one config.json, so save it to a folder of its own",
    "push_to_hub": "save it, and upload the folder; or call its push_to_hub method",
    "safe_serialization": "it is always written as safetensors",
}


def intercept_saves() -> None:
    """Take over the saving of quantized models in the libraries that have been imported."""
    for module, class_name, method, replacement in _SAVES:
        cls = getattr(sys.modules.get(module), class_name, None)
        original = getattr(cls, method, None)
        if original and not hasattr(original, "saves_quantized_models"):
            setattr(cls, method, _intercepted(original, replacement))


def _intercepted(original: Save, replacement: Save) -> Save:
    @wraps(original)  # diffusers reads the signature to choose its keywords
    def save(self: Any, *arguments: Any, **keywords: Any) -> Any:
        if is_quantized(self):
            return replacement(original, self, *arguments, **keywords)
        return original(self, *arguments, **keywords)

    vars(save)["saves_quantized_models"] = True
    return save


def is_quantized(model: Any) -> bool:
    try:
        modules = backend_of(model).modules(model)
    except QuantizationError:  # a tokenizer, say, or another user of the Hub's mixin
        return False
    return any(
        isinstance(vars(module).get("quant_method"), LinearMethod)
        or getattr(vars(module).get("qregistry"), "config", None)
        for _, module in modules
    )


def _save_pretrained(original: Save, model: Any, /, *arguments: Any, **keywords: Any) -> Any:
    if is_a(model, "PreTrainedModel") and getattr(model, "_hf_peft_config_loaded", False):
        return original(model, *arguments, **keywords)  # it writes the adapter alone
    signature = inspect.signature(original)
    given = signature.bind(model, *arguments, **keywords).arguments
    defaults = {name: parameter.default for name, parameter in signature.parameters.items()}
    _, folder = (given.pop(name) for name in list(given)[:2])
    for name, parameter in signature.parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            given |= given.pop(name, {})
    is_main = given.pop("is_main_process", True)
    state = given.pop("state_dict", None)
    size = given.pop("max_shard_size", None)
    if size is None:
        size = defaults.get("max_shard_size") or SHARD_BYTES
    for name, value in given.items():
        usual = _ALWAYS.get(name, defaults.get(name))
        is_usual = value is None or value == usual or not (value or usual)
        if not (is_usual or name in _IDLE):
            raise QuantizationError(
                f"a quantized model cannot be saved with {name}={value!r:.40}; "
                + _WAYS_OUT.get(name, "leave it out")
            )
    if hasattr(model, "should_save_on_this_rank"):
        is_main = model.should_save_on_this_rank(is_main)
    if is_main:
        to = Destination.at(folder, True, size, keep_unrecorded=True)
        write_model(model, to, state=state)
    return None


def _save_dequantized(original: Save, module: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """A small module of sentence-transformers, such as Dense, has no config to name a format."""
    twin, backend = copy.deepcopy(module), backend_of(module)
    for name, layer in list(models.quantized_layers(twin)):
        weight = layer.weight.clone()
        plain = backend.linear(weight.float()).to(weight.dtype)
        plain.bias = getattr(layer, "bias", None)
        twin.set_submodule(name, plain)
    return original(twin, *arguments, **keywords)


def _refuse(original: Save, model: Any, /, *arguments: Any, **keywords: Any) -> NoReturn:
    raise QuantizationError(
        f"{type(model).__name__}.from_pretrained would leave the quantized layers random; save "
        "with qregistry.save, and read the folder with qregistry.load_weights"
    )


_SAVES = (
    ("transformers.modeling_utils", "PreTrainedModel", "save_pretrained", _save_pretrained),
    ("diffusers.models.modeling_utils", "ModelMixin", "save_pretrained", _save_pretrained),
    (
        "paddleformers.transformers.model_utils",
        "PretrainedModel",
        "save_pretrained",
        _save_pretrained,
    ),
    ("huggingface_hub.hub_mixin", "ModelHubMixin", "save_pretrained", _refuse),
    (
        "sentence_transformers.base.modules.module",
        "Module",
        "save_torch_weights",
        _save_dequantized,
    ),
    ("sentence_transformers.models.Module", "Module", "save_torch_weights", _save_dequantized),
)
