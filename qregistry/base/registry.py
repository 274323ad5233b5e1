"""Names to objects, imported when first asked for. Plugins arrive by entry point or decorator."""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from importlib.metadata import entry_points
from typing import Generic, TypeVar

from .errors import QuantizationError, unknown_choice, warn

T = TypeVar("T")
Registered = TypeVar("Registered")

_entry_points = cache(entry_points)  # one scan of the installed packages serves every group


def fold(name: str) -> str:
    """Names ignore letter case, and `-` against `_`."""
    return name.strip().lower().replace("-", "_")


@dataclass
class _Claim(Generic[T]):
    """One package's claim to a name. `value` is None until it has been imported."""

    name: str
    path: str  # module:attribute
    owner: str
    value: T | None = None


class Registry(Generic[T]):
    """The objects of one entry-point group, each an instance or a subclass of `base`."""

    def __init__(self, noun: str, group: str, base: type) -> None:
        self.noun = noun
        self.group = group
        self.base = base

    @cached_property
    def _claims(self) -> dict[str, list[_Claim[T]]]:
        claims: dict[str, list[_Claim[T]]] = {}
        for point in _entry_points().select(group=self.group):
            owner = point.dist.name if point.dist else "?"
            claims.setdefault(fold(point.name), []).append(_Claim(point.name, point.value, owner))
        return claims

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and fold(name) in self._claims

    def names(self) -> list[str]:
        return [claims[0].name for claims in self._claims.values()]

    def owner(self, name: str) -> str:
        """The distribution or module that a name came from."""
        return " and ".join(claim.owner for claim in self._claims[fold(name)])

    def get(self, name: str) -> T:
        if name not in self:
            raise unknown_choice(self.noun, name, self.names())
        claim, *rivals = self._claims[fold(name)]
        if rivals:
            raise self._duplicate(claim, rivals[0])
        if claim.value is None:
            try:
                claim.value = self._checked(pkgutil.resolve_name(claim.path))
            except Exception as error:  # a broken plugin breaks only its own name
                raise QuantizationError(
                    f"the {self.noun} {claim.name!r} from {claim.owner} fails to load: {error}"
                ) from error
        return claim.value

    def values(self) -> list[T]:
        """All that load, for a choice among them. The others draw a warning."""
        found = []
        for name in self.names():
            try:
                found.append(self.get(name))
            except QuantizationError as error:
                warn(str(error))
        return found

    def register(self, name: str) -> Callable[[Registered], Registered]:
        """A decorator that adds a class, or a function that adds an instance, under `name`."""

        def add(value: Registered) -> Registered:
            cls = value if isinstance(value, type) else type(value)
            new = _Claim(name, _path(cls), cls.__module__, self._checked(value))
            claim = self._claims.setdefault(fold(name), [new])[0]
            # The same class may also be an entry point, under its own module or a parent package.
            module, _, attribute = claim.path.partition(":")
            if attribute != cls.__qualname__ or not f"{new.owner}.".startswith(f"{module}."):
                raise self._duplicate(claim, new)
            claim.value = new.value
            return value

        return add

    def remove(self, name: str) -> None:
        del self._claims[fold(name)]

    def name_of(self, cls: type) -> str | None:
        """The name of a class, or of its nearest registered base."""
        for base in cls.__mro__:
            for claim, *_ in self._claims.values():
                if claim.value is base or claim.path == _path(base):
                    return claim.name
        return None

    def _checked(self, value: object) -> T:
        if not issubclass(value if isinstance(value, type) else type(value), self.base):
            raise QuantizationError(f"{value!r} is not a {self.base.__name__}")
        return value  # type: ignore[return-value]

    def _duplicate(self, first: _Claim[T], second: _Claim[T]) -> QuantizationError:
        return QuantizationError(
            f"the {self.noun} {first.name!r} is claimed by both {first.owner} ({first.path}) "
            f"and {second.owner} ({second.path}); rename or uninstall one"
        )


def _path(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"
