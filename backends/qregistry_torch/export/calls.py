"""Python's nested arguments and results, as flat named tensors and a skeleton in JSON."""

import inspect
import re
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import is_dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from qregistry.base.errors import QuantizationError
from qregistry_torch_core.runtime import RUNTIME


class Flat(NamedTuple):
    skeleton: Any
    tensors: dict[str, Tensor]

    def map(self, change: Callable[[Tensor], Tensor]) -> "Flat":
        return Flat(self.skeleton, {name: change(t) for name, t in self.tensors.items()})

    def cast(self, dtype: torch.dtype) -> "Flat":
        return self.map(lambda t: t.to(dtype) if t.is_floating_point() else t)

    def arrays(self) -> dict[str, np.ndarray]:
        return {name: RUNTIME.array(tensor.cpu()) for name, tensor in self.tensors.items()}

    def value(self) -> Any:
        def build(part: Any) -> Any:
            match part:
                case {"tensor": name}:
                    return self.tensors[name]
                case {"fields": fields}:
                    values = {key: build(each) for key, each in fields.items()}
                    return _record_class(part["class"])(**values) if "class" in part else values
                case {"list": items}:
                    return list(map(build, items))
            return tuple(map(build, part)) if isinstance(part, list) else part

        return build(self.skeleton)

    def call(self, function: Callable) -> Any:
        args, kwargs = self.value()
        return function(*args, **kwargs)


def flat_call(module: nn.Module, args: tuple, kwargs: Mapping[str, Any]) -> Flat:
    """Tensors take the names of the parameters that receive them."""
    names = list(inspect.signature(type(module).forward).parameters)[1:]
    names += [f"input_{index}" for index in range(len(names), len(args))]
    tensors: dict[str, Tensor] = {}
    positional = [_flatten(value, name, tensors) for value, name in zip(args, names, strict=False)]
    named = {key: _flatten(value, key, tensors) for key, value in kwargs.items()}
    return Flat([positional, {"fields": named}], tensors)


def flat_result(result: object) -> Flat:
    tensors: dict[str, Tensor] = {}
    return Flat(_flatten(result, "output", tensors), tensors)


def _flatten(value: Any, name: str, tensors: dict[str, Tensor]) -> Any:
    if isinstance(value, Tensor):
        name = re.sub(r"[^A-Za-z0-9_]", "_", name)
        while name in tensors:
            name += "_"
        tensors[name] = value
        return {"tensor": name}
    is_record = _is_record(type(value))
    if is_record or isinstance(value, Mapping):
        pairs = (value if isinstance(value, Mapping) else value._asdict()).items()
        fields = {key: _flatten(each, f"{name}_{key}", tensors) for key, each in pairs}
        return {"fields": fields} | ({"class": _full_name(type(value))} if is_record else {})
    if isinstance(value, list | tuple):
        items = [_flatten(each, f"{name}_{i}", tensors) for i, each in enumerate(value)]
        return {"list": items} if isinstance(value, list) else items
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise QuantizationError(
        f"{name} is a {type(value).__name__}, but a graph takes and gives only tensors; wrap the "
        "module in one that does"
    )


def _is_record(cls: type) -> bool:
    """A named tuple, or an output class of transformers or diffusers."""
    if issubclass(cls, tuple):
        return hasattr(cls, "_asdict")
    return issubclass(cls, OrderedDict) and is_dataclass(cls)


def _full_name(cls: type) -> str:
    """Two models of one library may each have a class of the same name."""
    return f"{cls.__module__}.{cls.__name__}"


@cache
def _record_class(name: str) -> type:
    """Among those that the model's code has defined; a bundle never makes anything be imported."""
    classes: list[type] = [OrderedDict, tuple]
    for cls in classes:
        if _is_record(cls) and _full_name(cls) == name:
            return cls
        classes += cls.__subclasses__()
    raise QuantizationError(f"the model has no output class {name!r:.60}")
