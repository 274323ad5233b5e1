"""Finding the rules that make a checkpoint, or a model in memory, fit a size."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from qregistry.backend import Backend, Slot, backend_of
from qregistry.base.arrays import Array, Module
from qregistry.base.errors import QuantizationError
from qregistry.calibration import Calibration
from qregistry.calibration.harness import Harness
from qregistry.calibration.loader import RevertingLoader
from qregistry.checkpoint import Checkpoint
from qregistry.checkpoint.headers import ITEM_SIZES
from qregistry.config.resolution import resolve_quietly
from qregistry.loading import Loader, Plan
from qregistry.loading.library import without_adapters
from qregistry.loading.state import QuantizationState, quantized_layers
from qregistry.loading.ties import find_ties
from qregistry.sizing.menu import CANDIDATES, Menu
from qregistry.sizing.sensitivity import measure
from qregistry.sizing.solver import Allocation, allocate
from qregistry.sizing.target import SizeTarget
from qregistry.writing.contents import virtual_checkpoint
from qregistry.writing.draft import draft_float
from qregistry.writing.from_model import read_model

PROBE = "wint4"  # the model that is measured is small, and still predicts like the float one


def calibration_for(calibration: object) -> Calibration:
    """`self` unless another is named. Its data is read twice."""
    options = Calibration.of("self" if calibration is None else calibration)
    if isinstance(options.data, Iterator):
        return options.model_copy(update={"data": list(options.data)})
    return options


def fit_checkpoint(
    checkpoint: Checkpoint,
    backend: Backend,
    build: Callable[[Loader], Module],
    target: SizeTarget,
    options: Calibration,
) -> Allocation:
    """`build` makes the checkpoint's model through a loader."""
    Menu(checkpoint, target)  # refuses an impossible size before anything is read
    loader = RevertingLoader(Plan(checkpoint, resolve_quietly(PROBE, checkpoint)), backend, "a16")
    model = loader.load(build)
    slots = [slot for slot in loader.slots.values() if not slot.obstacle]
    names = {}
    for slot in slots:
        sharing = loader.ties.get(slot.name, [slot])
        parts = (part for each in sharing for part in loader.planned(each.layers()[0].name))
        if part := next((part for part in parts if not part.tied_to), None):
            names[slot.name] = part.name
    with without_adapters(model) as base:
        menu = Menu(checkpoint, target, list(names.values()), _as_saved(base))
        return _fit(base, menu, slots, names, loader.float_weight, options)


def fit_model(model: Module, target: SizeTarget, options: Calibration) -> Allocation:
    """The model is left as it is."""
    if any(quantized_layers(model)) or QuantizationState.of(model).cache:
        raise QuantizationError("a size target starts from a float model, and this is not one")
    backend = backend_of(model)
    slots = [slot for slot in backend.slots(model) if not slot.obstacle]
    ties = find_ties(slots)
    names = {slot.name: ties.get(slot.name, [slot])[-1].layers()[0].name for slot in slots}

    def float_weight(slot: Slot) -> Array:
        return backend.array(backend.float_weight(slot.open()))

    menu = Menu(_as_saved(model), target, list(names.values()))
    return _fit(model, menu, slots, names, float_weight, options)


def record(model: Module, allocation: Allocation) -> None:
    """Leave the plan with the model that was quantized by it."""
    backend = backend_of(model)
    tensors = {id(tensor): tensor for tensor in backend.state(model).values()}.values()
    loaded = sum(math.prod(each.shape) * ITEM_SIZES[backend.dtype(each)] for each in tensors)
    QuantizationState.of(model).size_plan = allocation.report() | {"loaded_bytes": loaded}


def _fit(
    model: Module,
    menu: Menu,
    slots: Sequence[Slot],
    names: dict[str, str],
    float_weight: Callable[[Slot], Array],
    options: Calibration,
) -> Allocation:
    """`names` gives each slot's name in the menu."""
    units = {slot: unit for slot, name in names.items() if (unit := menu.unit_of(name))}
    schemes = [candidate.scheme() for candidate in CANDIDATES]
    slots = [slot for slot in slots if slot.name in units]
    errors: dict[str, np.ndarray] = {}
    for name, found in measure(Harness(model), slots, float_weight, schemes, options).items():
        errors[units[name].name] = errors.get(units[name].name, 0) + found
    return allocate(menu, errors)


def _as_saved(model: Module) -> Checkpoint:
    """The headers of a model in float, with the names and the types that saving gives them."""
    found = draft_float(read_model(model), None)
    headers = (header for item in found.items for header in item.headers)
    return virtual_checkpoint(found.documents["config.json"], headers)
