"""Float parameters that `from_pretrained` would fill wrongly, such as with a router's codes.

They are hidden from it as non-persistent buffers, and filled afterwards.
"""

from collections.abc import Iterable
from functools import partial
from itertools import chain

from torch import nn
from transformers import PreTrainedModel

from qregistry.base.arrays import Array
from qregistry.base.errors import QuantizationError, abbreviate, error_context
from qregistry.loading import Loader
from qregistry.loading.floats import Reader, float_tensor
from qregistry.naming.names import EXPERT_KINDS, classify
from qregistry_torch_core.backend import BACKEND
from qregistry_torch_core.offloading import offloading_hook
from qregistry_torch_core.runtime import from_array

from .naming import Naming, torch_name

StoredTensors = dict[str, tuple[str, str]]  # module and suffix, by a float checkpoint's names


def readers(model: PreTrainedModel, loader: Loader, naming: Naming) -> dict[str, Reader]:
    """By parameter. Stored weights that transformers rearranges join `loader.dequantized`."""
    found: dict[str, Reader] = {}
    for name in (*loader.dequantized, *naming.misread_stacks(loader)):
        with error_context(name):
            values = float_tensor(loader, name, tuple(model.get_parameter(name).shape))
            if values is None:
                raise QuantizationError("the checkpoint holds only a part of it")
        found[name] = values.read
    unplaced = [f"{each.name}.weight" for each in loader.unplaced() if each.format]
    quantized = set(filter(naming.is_loaded, (*unplaced, *loader.plan.dequantized)))
    if not quantized:
        return found
    stored = _stored_tensors(loader, loader.plan.modules.keys() - loader.taken())
    for targets, members in naming.conversions(stored).items():
        if quantized.intersection(members) and found.keys().isdisjoint(targets):
            found |= _readers(loader, naming, targets, {name: stored[name] for name in members})
            loader.dequantized |= {each: [stored[name][0] for name in members] for each in targets}
    return found


def converted(loader: Loader, naming: Naming) -> dict[str, Reader]:
    """For a load without `from_pretrained`: the tensors that only its conversions can make."""
    modules = [name for name in loader.plan.modules if classify(name) not in EXPERT_KINDS]
    stored = _stored_tensors(loader, modules)
    found: dict[str, Reader] = {}
    for targets, members in naming.conversions(filter(naming.is_converted, stored)).items():
        if targets[0].rpartition(".")[0] not in loader.rearranged:
            found |= _readers(loader, naming, targets, {name: stored[name] for name in members})
    return found


def _stored_tensors(loader: Loader, modules: Iterable[str]) -> StoredTensors:
    found = {}
    for name in modules:
        module = loader.float_module(name)
        for suffix in module.tensors if module else ():
            found[f"{torch_name(loader.plan, name)}.{suffix}".lstrip(".")] = name, suffix
    return found


def _readers(
    loader: Loader, naming: Naming, targets: Iterable[str], members: StoredTensors
) -> dict[str, Reader]:
    def read(target: str) -> Array:
        tensors = {}
        for name, (owner, suffix) in members.items():
            module = loader.float_module(owner)
            assert module is not None
            tensors[name] = from_array(module.read(suffix))
        values = naming.convert(tensors)[target]
        shape = naming.model.get_parameter_or_buffer(target).shape
        if values.shape != shape:
            raise QuantizationError(
                f"the model needs the shape {list(shape)} for {target}, but {abbreviate(members)} "
                f"gives {list(values.shape)}"
            )
        return values

    return {target: partial(read, target) for target in targets}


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
