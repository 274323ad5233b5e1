"""Making sure that the fused step would skip nothing that the model's own code does."""

import inspect
from collections.abc import Callable, Sequence
from numbers import Real

from qregistry.base.arrays import Module
from qregistry.cache.attach import Packer

from .families import FAMILIES, Family
from .library import StepLibrary, require


def forward_of(module: Module) -> Callable:
    """Its class's forward pass, without decorators."""
    return inspect.unwrap(type(module).forward)  # type: ignore[attr-defined]


def _package_of(module: Module, library: StepLibrary) -> str | None:
    """The library's package in which a forward pass is written. A class may have any name."""
    path = forward_of(module).__module__.split(".")
    return path[-2] if path[0] == library.name else None


def family_of(model: Module, library: StepLibrary) -> Family:
    package = _package_of(model, library) or ""
    require(package in FAMILIES, "its code is not that of an architecture that the step knows")
    return FAMILIES[package]


def require_own_code(module: Module, model: Module, family: Family, library: StepLibrary) -> None:
    package = _package_of(module, library)
    is_shared = forward_of(module).__module__ in library.shared_code
    is_own = is_shared or (package and package in (_package_of(model, library), family.reuses))
    require(is_own, f"{type(module).__name__} does not compute as {library.name}' own class does")


def require_undisturbed(
    modules: Sequence[Module],
    model: Module,
    embedding: Module,
    config: object,
    library: StepLibrary,
) -> None:
    """No hook, offloading or dropout. The step calls the embedding, so its hooks do run."""
    drops = any(
        "drop" in key and isinstance(value, Real) and value for key, value in vars(config).items()
    )
    for module in modules:
        state = vars(module)
        if (forward := state.get("forward")) is not None:
            is_usual = getattr(forward, "__self__", None) is module and (
                forward.__func__ is inspect.getattr_static(type(module), "forward")
            )
            require(
                is_usual or library.is_harmless(forward, module, model),
                f"the forward pass of a {type(module).__name__} is replaced, as offloading does",
            )
        if state.get("training"):
            has_dropout = drops or state.get("attention_dropout")
            require(not has_dropout, "it is in training mode, with dropout")
        for hook in () if module is embedding else library.hooks(module):
            require(isinstance(hook, Packer), "it has hooks")
