"""Making a model's linear layers train under a recipe."""

import zlib
from collections.abc import Callable, Iterator
from functools import cache
from typing import SupportsIndex, TypeVar

from qregistry.backend import Backend, backend_of
from qregistry.base.arrays import Module, Tensor
from qregistry.base.errors import QuantizationError, abbreviate, error_context, warn
from qregistry.naming.names import ORDINARY, Layer

from .matmuls import LinearMatmuls
from .recipes import QLinearParams, Recipe, read_recipe

Model = TypeVar("Model", bound=Module)


class Trainable:
    """Mixed into a linear layer's class, so that it keeps its identity, parameters and hooks."""

    matmuls: LinearMatmuls
    float_class: type
    multiply: Callable[[LinearMatmuls, Tensor, Tensor, Tensor | None], Tensor]
    weight: Tensor

    def forward(self, input: Tensor, *_: object, **__: object) -> Tensor:  # some heads take options
        return self.multiply(self.matmuls, input, self.weight, getattr(self, "bias", None))

    def extra_repr(self) -> str:
        return f"{self.matmuls.k} -> {self.matmuls.n}, {self.matmuls.params}"

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple:
        """pickle cannot find a class that was made at run time."""
        state = super().__reduce_ex__(protocol)[2]
        return _blank, (self.float_class, self.matmuls.runtime), state


def prepare(model: Model, recipe: Recipe, seed: int = 0) -> Model:
    """Make the linear layers of a torch Module or a Paddle Layer train under a recipe, in place.

    Heads and routers stay float unless a rule names them. Preparing again changes the recipe, and
    `non_quantize` gives the float layers back.

    Args:
        recipe: A `QuantizeRecipe`, a name, a number, a YAML file, a mapping or `QLinearParams`.
        seed: Of stochastic rounding.
    """
    backend, params = backend_of(model), read_recipe(recipe)
    if not isinstance(seed, int) or seed < 0:
        raise QuantizationError(f"a seed is an integer from 0 up, not {seed!r:.60}")
    before = [(layer, type(layer)) for _, layer in trainable_layers(model)]
    for layer, _ in before:
        _become(layer, layer.float_class)
    try:
        chosen = _select(model, params, backend, seed) if params else []
    except BaseException:  # a bad rule changes nothing
        for layer, trainable_class in before:
            _become(layer, trainable_class)
        raise
    for layer, _ in before:
        del layer.matmuls
    for module, matmuls in chosen:
        vars(module)["matmuls"] = matmuls
        _become(module, _trainable_class(module.__class__, backend))
    return model


def trainable_layers(model: Module) -> Iterator[tuple[str, Trainable]]:
    """The layers that `prepare` has changed, by name."""
    modules = backend_of(model).modules(model)
    return ((name, layer) for name, layer in modules if isinstance(layer, Trainable))


def _select(
    model: Module, params: QLinearParams, backend: Backend, seed: int
) -> list[tuple[Module, LinearMatmuls]]:
    modules = dict(backend.modules(model))
    slots = [slot for name, layer in modules.items() if (slot := backend.slot(layer, name))]
    counts: dict[str, int] = {}  # of each list of blocks: an encoder's and a decoder's differ
    for name in modules:
        if (number := Layer(name).block) is not None:
            stack = _stack(name, number)
            counts[stack] = max(counts.get(stack, 0), number + 1)

    def decide(name: str) -> QLinearParams | None:
        number = Layer(name).block
        with error_context(name):
            return params.for_layer(number, name, counts.get(_stack(name, number)))

    chosen, blocked = [], []
    bypassed = backend.bypassed_layers(model)
    for slot in slots:
        pattern = params.matcher.match(slot.name)
        named = pattern and params.matcher.names(pattern, slot.name) and slot.kind != "embedding"
        if not (slot.kind in ORDINARY or named) or not (own := decide(slot.name)):
            continue
        if slot.obstacle or slot.open() in bypassed:
            blocked.append(f"{slot.name} ({slot.obstacle or 'its parent never calls it'})")
            continue
        layer = slot.open()
        own_seed = seed, zlib.crc32(slot.name.encode())
        transposed = backend.is_transposed(layer)
        chosen.append((layer, LinearMatmuls(own, backend, slot.shape, transposed, own_seed)))
    for stack_slot in backend.slots(model):
        first = stack_slot.layers()[0].name
        if stack_slot.experts and first not in modules and decide(stack_slot.name):
            blocked.append(f"{stack_slot.name} (experts in one parameter)")

    if blocked:
        warn(f"these layers train in float: {abbreviate(blocked)}")
    longest = max(counts.values(), default=0)
    idle = params.matcher.unused(modules)
    idle += [f"block {number}" for number in params.layers if not -longest <= number < longest]
    if idle:
        warn(f"these overrides match no layer: {abbreviate(idle, 10)}")
    if not chosen and not blocked:
        warn("the model has no float linear layer that this recipe quantizes")
    return chosen


def _stack(name: str, number: int | None) -> str:
    return f".{name}.".partition(f".{number}.")[0]


@cache
def _trainable_class(base: type, backend: Backend) -> type:
    multiply = backend.trainable_linear()
    members = {"float_class": base, "multiply": staticmethod(multiply), "__module__": __name__}
    return type(base.__name__, (Trainable, base), members)  # libraries know Conv1D by its name


def _blank(base: type, backend: Backend) -> object:
    return object.__new__(_trainable_class(base, backend))


def _become(layer: object, cls: type) -> None:
    object.__setattr__(layer, "__class__", cls)
    if hasattr(layer, "_old_forward"):  # accelerate's hooks hold the method that they wrap
        layer._old_forward = cls.forward.__get__(layer)  # type: ignore[attr-defined]
