"""Quantized layers as float ones again."""

import copy

from torch import Tensor, nn

from qregistry.backend import backend_of
from qregistry.base.errors import QuantizationError, error_context
from qregistry.layers.linear import PackedLinearMethod, packed_method
from qregistry.loading.library import libraries_in
from qregistry.loading.state import QuantizationState, quantized_layers
from qregistry.numerics.folds import Fold, fold_of, set_fold

from .layers import Quantized
from .offloading import offloading_hook
from .reverting import as_held, make_float


def count_packed_weights(model: nn.Module, exclude_embeddings: bool = False) -> int:
    """The parameters that the quantized layers stand for. A tied weight counts once."""
    layers: list[nn.Module] = [layer for _, layer in quantized_layers(model)]
    counts = {_identity(layer): layer.weight.numel() for layer in layers}
    if exclude_embeddings:
        counts |= {_identity(layer): 0 for layer in layers if isinstance(layer, nn.Embedding)}
    return sum(counts.values())


def dequantize(model: nn.Module) -> None:
    """Make each quantized layer a float one, in place."""
    layers = {name: m for name, m in model.named_modules() if isinstance(m, Quantized)}
    state = QuantizationState.of(model)
    if state.shards or any(map(offloading_hook, layers.values())):
        raise QuantizationError(
            "this model is offloaded or divided among ranks; to get it in float, use "
            "qregistry convert --format float"
        )
    for name, layer in layers.items():
        with error_context(name):
            _method(layer)
    trains = all(parameter.requires_grad for parameter in model.parameters())
    identities = {name: _identity(layer) for name, layer in layers.items()}
    weights: dict[int, nn.Parameter] = {}
    for name, identity in identities.items():
        layer = layers.pop(name)  # a stack's packed memory is then freed as it is replaced
        if identity not in weights:
            weights[identity] = nn.Parameter(as_held(model, name, layer.weight.values()), trains)
        make_float(model, name, weights[identity])
    if not state.cache:  # its scales were found with the channel factors in place
        for module in model.modules():
            unfold(module)
            if own_state := vars(module).get("qregistry"):
                QuantizationState(None, own_state.folder).attach(module)
    for library in list(libraries_in(model)):
        library.finish(model)


def float_copy(layer: nn.Module) -> nn.Module:
    """A layer in float32, with the meaning that its weight had before any calibration."""
    twin: nn.Module
    if isinstance(layer, Quantized):
        weight: Tensor = _method(layer).dequantize(layer, effective=True)
        if isinstance(layer, nn.Embedding):
            twin = nn.Embedding.from_pretrained(weight)
        else:
            twin = backend_of(layer).linear(weight, like=weight)
            twin.bias = copy.deepcopy(layer.bias)
        set_fold(twin, fold_of(layer))
    else:
        twin = copy.deepcopy(layer)
    unfold(twin.float())
    return twin


def unfold(module: nn.Module) -> None:
    """Take calibration's channel factors out of a float module."""
    if fold := fold_of(module):
        scale_channels(module, fold.inverse())
        set_fold(module, None)


def scale_channels(module: nn.Module, fold: Fold) -> None:
    backend = backend_of(module)
    for name, tensor in module.named_parameters(recurse=False):
        if name in ("weight", "bias") and not tensor.is_meta:
            backend.write(tensor, fold.apply(backend.array(tensor), backend.is_transposed(module)))


def _method(layer: nn.Module) -> PackedLinearMethod:
    if method := packed_method(layer):
        return method
    raise QuantizationError(f"only {type(layer.quant_method).__name__} knows its weight")


def _identity(layer: nn.Module) -> int:
    """The same for layers that share one packed weight."""
    codes: Tensor = layer._buffers["codes"]
    return id(codes) if codes.is_meta else codes.data_ptr()
