"""Names to objects, imported when first asked for. Plugins arrive by entry point or decorator."""

import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import entry_points
from typing import Any, TypeVar

from .errors import QuantizationError, unknown

T = TypeVar("T")


def fold(name: str) -> str:
    """Names ignore letter case, and `-` against `_`."""
    return name.strip().lower().replace("-", "_")


@dataclass
class Entry:
    name: str
    target: str  # module:attribute
    owner: str
    value: Any = None


class Registry:
    """The objects of one entry-point group, each an instance or a subclass of `base`."""

    def __init__(
        self, what: str, group: str, base: str, built_in: Mapping[str, str] | None = None
    ) -> None:
        self.what, self.group, self.base, self.built_in = what, group, base, built_in or {}

    @cached_property
    def _entries(self) -> dict[str, list[Entry]]:
        found = [Entry(name, target, "qregistry") for name, target in self.built_in.items()]
        for point in entry_points(group=self.group):
            found.append(Entry(point.name, point.value, point.dist.name if point.dist else "?"))
        entries: dict[str, list[Entry]] = {}
        for entry in found:
            entries.setdefault(fold(entry.name), []).append(entry)
        return entries

    def __contains__(self, name: str) -> bool:
        return fold(name) in self._entries

    def names(self) -> list[str]:
        return [entries[0].name for entries in self._entries.values()]

    def owner(self, name: str) -> str:
        """The distribution or module that a name came from."""
        return " and ".join(entry.owner for entry in self._entries[fold(name)])

    def get(self, name: str) -> Any:
        if not isinstance(name, str) or name not in self:
            raise unknown(self.what, name, self.names())
        entry, *rivals = self._entries[fold(name)]
        if rivals:
            raise self._duplicate(entry, rivals[0])
        if entry.value is None:
            try:
                entry.value = self._checked(pkgutil.resolve_name(entry.target))
            except Exception as error:  # a broken plugin breaks only its own name
                raise QuantizationError(
                    f"the {self.what} {entry.name!r} from {entry.owner} fails to load: {error}"
                ) from error
        return entry.value

    def register(self, name: str) -> Callable[[T], T]:
        """A decorator that adds a class under `name`."""

        def add(value: Any) -> Any:
            new = Entry(name, _target(value), value.__module__, self._checked(value))
            entry = self._entries.setdefault(fold(name), [new])[0]
            # The same class may also be an entry point, under its own module or a parent package.
            module, _, attribute = entry.target.partition(":")
            if attribute != value.__qualname__ or not f"{new.owner}.".startswith(f"{module}."):
                raise self._duplicate(entry, new)
            entry.value = value
            return value

        return add

    def remove(self, name: str) -> None:
        del self._entries[fold(name)]

    def name_of(self, cls: type) -> str | None:
        """The name of a class, or of its nearest registered base."""
        for base in cls.__mro__:
            for entry, *_ in self._entries.values():
                if entry.value is base or entry.target == _target(base):
                    return entry.name
        return None

    def _checked(self, value: Any) -> Any:
        base = pkgutil.resolve_name(self.base)
        if not issubclass(value if isinstance(value, type) else type(value), base):
            raise QuantizationError(f"{value!r} is not a {base.__name__}")
        return value

    def _duplicate(self, first: Entry, second: Entry) -> QuantizationError:
        return QuantizationError(
            f"the {self.what} {first.name!r} is claimed by both {first.owner} ({first.target}) "
            f"and {second.owner} ({second.target}); rename or uninstall one"
        )


def _target(value: Any) -> str:
    return f"{value.__module__}:{value.__qualname__}"


METHODS = Registry(
    "quantization method",
    "qregistry.methods",
    "qregistry.config:QuantConfig",
    {
        "wint4": "qregistry.methods.weight_only:WINT4Config",
        "wint8": "qregistry.methods.weight_only:WINT8Config",
        "weight_only": "qregistry.methods.weight_only:WeightOnlyConfig",
        "wint2": "qregistry.methods.mixed:WINT2Config",
        "block_wise_fp8": "qregistry.methods.fp8:BlockWiseFP8Config",
        "wfp8afp8": "qregistry.methods.fp8:WFP8AFP8Config",
        "tensor_wise_fp8": "qregistry.methods.fp8:TensorWiseFP8Config",
        "w8a8": "qregistry.methods.integer:W8A8Config",
        "w4a8": "qregistry.methods.integer:W4A8Config",
        "w4afp8": "qregistry.methods.integer:W4AFP8Config",
        "modelopt_fp4": "qregistry.methods.fp4:ModelOptNvFp4Config",
        "mxfp4": "qregistry.methods.fp4:MXFP4Config",
        "mix_quant": "qregistry.methods.mixed:MixQuantConfig",
        "kvcache": "qregistry.methods.mixed:KvCacheQuantConfig",
        "modelopt": "qregistry.methods.modelopt:ModelOptConfig",
        "fp8_per_tensor": "qregistry.methods.fp8:PerTensorFP8Config",
        "compressed-tensors": "qregistry.methods.compressed_tensors:CompressedTensorsConfig",
        "gptq": "qregistry.methods.gptq:GPTQConfig",
        "awq": "qregistry.methods.gptq:AWQConfig",
        "qregistry": "qregistry.methods.native:NativeConfig",
    },
)
BACKENDS = Registry("backend", "qregistry.backends", "qregistry.backend:Backend")

# Spellings that only a flag may use; in a checkpoint they mean other things.
ALIASES = {"fp8": "wfp8afp8", "nvfp4": "modelopt_fp4"}
