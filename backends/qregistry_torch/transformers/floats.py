"""Float parameters that `from_pretrained` would fill wrongly, such as with a router's codes.

They are hidden from it as non-persistent buffers, and filled afterwards.
"""

from collections.abc import Callable
from functools import partial
from itertools import chain

import torch
from torch import nn
from transformers import PreTrainedModel

from qregistry.base.arrays import Array
from qregistry.base.errors import QuantizationError, error_context
from qregistry.loading import Loader
from qregistry.loading.floats import float_tensor
from qregistry.loading.weights import PlannedWeight
from qregistry_torch_core.backend import BACKEND
from qregistry_torch_core.offloading import offloading_hook

from .naming import Naming

Reader = Callable[[], Array]


def readers(model: PreTrainedModel, loader: Loader, naming: Naming) -> dict[str, Reader]:
    """By parameter. Stored weights that transformers rearranges join `loader.dequantized`."""
    found: dict[str, Reader] = {}
    for name in (*loader.dequantized, *naming.misread_stacks(loader)):
        with error_context(name):
            values = float_tensor(loader, name, tuple(model.get_parameter(name).shape))
            if values is None:
                raise QuantizationError("the checkpoint holds only a part of it")
        found[name] = values.read
    for planned in loader.unplaced():
        key = f"{planned.name}.weight"
        if planned.format and naming.is_loaded(key):
            with error_context(planned.name):
                targets = naming.convert(key, torch.empty(planned.shape, device="meta"))
            for name in targets:
                loader.dequantized[name] = [planned.name]
                found[name] = partial(_rearranged, naming, planned, name)
    return found


def _rearranged(naming: Naming, planned: PlannedWeight, name: str) -> Array:
    weight = torch.from_numpy(planned.weight().effective())
    return naming.convert(f"{planned.name}.weight", weight)[name]


def hide(model: PreTrainedModel, readers: dict[str, Reader]) -> dict[tuple[str, ...], Reader]:
    """Gives the readers by all the tied names of each parameter."""
    hidden = {}
    ties = model.all_tied_weights_keys
    for name, read in readers.items():
        tied = [target for target, source in ties.items() if source == name]
        hidden[name, *(each for each in tied if each not in readers)] = read
        for target in tied:
            del ties[target]
    for name in chain(*hidden):
        owner, _, leaf = name.rpartition(".")
        module = model.get_submodule(owner)
        tensor = getattr(module, leaf)
        delattr(module, leaf)
        module.register_buffer(leaf, tensor.detach(), persistent=False)
    return hidden


def restore(model: PreTrainedModel, hidden: dict[tuple[str, ...], Reader]) -> None:
    parameters = {names: nn.Parameter(model.get_buffer(names[0])) for names in hidden}
    for names, parameter in parameters.items():
        for name in names:
            owner, _, leaf = name.rpartition(".")
            module = model.get_submodule(owner)
            if offloading_hook(module):  # it would look for a parameter among the offloaded ones
                module.register_buffer(leaf, parameter.detach())
            else:
                setattr(module, leaf, parameter)
        model.all_tied_weights_keys |= dict.fromkeys(names[1:], names[0])
    for names, read in hidden.items():  # only now, as a conversion may ask for their shapes
        BACKEND.write(parameters[names], read())
