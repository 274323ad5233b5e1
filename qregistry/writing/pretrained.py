"""Model libraries' own ways to save, which would write packed buffers with nothing to name them.

Each library's patches change its classes with these, and not the model: a quantized layer may lie
in any model, whichever part of it was passed to `quantize`.
"""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any

from qregistry.backend import backend_of
from qregistry.base.arrays import Module
from qregistry.base.errors import QuantizationError
from qregistry.checkpoint import hub
from qregistry.layers.linear import LinearMethod
from qregistry.loading.library import library_of

from .destination import SHARD_BYTES, Destination
from .from_model import holds_packed_buffers, write_model

Save = Callable[..., object]

_UPLOAD = ("repo_id", "token", "private", "commit_message", "create_pr")
# Keywords that bear only on uploads, adapters, pickles and divided models.
_IDLE = (
    *_UPLOAD,
    "save_peft_format",
    "save_function",
    "merge_tensor_parallel",
    "save_checkpoint_format",
    "memory_growth_threshold",
)
_ALWAYS = {"safe_serialization": True, "save_to_hf": True}
_WAYS_OUT = {"safe_serialization": "it is always written as safetensors"}


def intercept(cls: type, method: str, replacement: Save) -> None:
    """For a quantized model, call `replacement(original, model, ...)` in place of the method."""
    original = getattr(cls, method)

    @wraps(original)  # diffusers reads the signature to choose its keywords
    def save(self: Module, *arguments: Any, **keywords: Any) -> object:
        if is_quantized(self):
            return replacement(original, self, *arguments, **keywords)
        return original(self, *arguments, **keywords)

    setattr(cls, method, save)


def is_quantized(model: Module) -> bool:
    try:
        modules = backend_of(model).modules(model)
    except QuantizationError:  # a tokenizer, say, or another user of the Hub's mixin
        return False
    return any(
        isinstance(vars(module).get("quant_method"), LinearMethod)
        or holds_packed_buffers(module)
        or getattr(vars(module).get("qregistry"), "config", None)
        for _, module in modules
    )


def save_pretrained(original: Save, model: Module, /, *arguments: Any, **keywords: Any) -> object:
    """Write a checkpoint as `qregistry.save` does, with the arguments of a library's method."""
    if library_of(model).adapter_saver(model):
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
    variant = given.pop("variant", None)
    is_pushed = given.pop("push_to_hub", False)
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
        to = Destination.at(folder, True, size, keep_unrecorded=True, variant=variant)
        names = write_model(model, to, state=state)
        if is_pushed:
            hub.upload(to.folder, names, **{key: given[key] for key in _UPLOAD if key in given})
    return None
