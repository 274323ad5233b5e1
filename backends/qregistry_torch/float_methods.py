"""`num_parameters` and `dequantize` of the models of transformers and diffusers."""

from collections.abc import Callable

from torch import nn

from qregistry.writing.pretrained import intercept
from qregistry_torch_core.dequantizing import count_packed_weights, dequantize

from .placement import parse_dtype


def teach_float_methods(model_class: type) -> None:
    intercept(model_class, "num_parameters", _num_parameters)
    intercept(model_class, "dequantize", _dequantize)


def _num_parameters(
    original: Callable[..., int],
    model: nn.Module,
    only_trainable: bool = False,
    exclude_embeddings: bool = False,
) -> int:
    packed = 0 if only_trainable else count_packed_weights(model, exclude_embeddings)
    return original(model, only_trainable, exclude_embeddings) + packed


def _dequantize(original: Callable, model: nn.Module, dtype: object = None) -> nn.Module:
    dtype = parse_dtype(dtype)
    dequantize(model)
    if dtype:
        model.to(dtype)
    for module in model.modules():
        if hasattr(module, "all_tied_weights_keys"):  # quantizing took packed weights out of these
            vars(module).pop("_tied_weights_keys", None)
            module.all_tied_weights_keys = module.get_expanded_tied_weights_keys(all_submodels=True)
    if quantizer := getattr(model, "hf_quantizer", None):
        quantizer.remove_quantization_config(model)
    return model
