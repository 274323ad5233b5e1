"""What qregistry changes in sentence-transformers, once something is quantized.

`Module.save_torch_weights` writes dequantized weights, since a small module such as Dense has no
config in which to name a format. The large ones are transformers models, and are saved as such.
"""

import copy
import sys

from torch import nn

from qregistry.backend import backend_of
from qregistry.loading.state import quantized_layers
from qregistry.writing.pretrained import Save, intercept

# Where `Module` lies in the present release, and in earlier ones.
_HOMES = ("sentence_transformers.base.modules.module", "sentence_transformers.models.Module")


def apply() -> None:
    if home := next(filter(None, map(sys.modules.get, _HOMES)), None):
        intercept(home.Module, "save_torch_weights", _save_dequantized)


def _save_dequantized(
    original: Save, module: nn.Module, /, *arguments: object, **keywords: object
) -> object:
    twin = copy.deepcopy(module)
    for name, _ in list(quantized_layers(twin)):
        layer = twin.get_submodule(name)
        weight = layer.weight.clone()
        plain: nn.Module = backend_of(module).linear(weight.float())
        plain.to(weight.dtype)
        plain.bias = getattr(layer, "bias", None)
        twin.set_submodule(name, plain)
    return original(twin, *arguments, **keywords)
