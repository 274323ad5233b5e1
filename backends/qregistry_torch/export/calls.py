"""Python's nested arguments and results, as flat named tensors and a skeleton in JSON."""

import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qregistry.errors import QuantizationError


class Flat(NamedTuple):
    skeleton: Any
    tensors: dict[str, Tensor]

    def map(self, change: Callable[[Tensor], Tensor]) -> "Flat":
        return Flat(self.skeleton, {name: change(t) for name, t in self.tensors.items()})

    def cast(self, dtype: torch.dtype) -> "Flat":
        return self.map(lambda t: t.to(dtype) if t.is_floating_point() else t)

    def value(self) -> Any:
        def build(part: Any) -> Any:
            match part:
                case {"tensor": name}:
                    return self.tensors[name]
                case {"fields": fields}:
                    return {key: build(each) for key, each in fields.items()}
                case {"output": fields}:
                    return Output((key, build(each)) for key, each in fields.items())
                case {"list": items}:
                    return list(map(build, items))
            return tuple(map(build, part)) if isinstance(part, list) else part

        return build(self.skeleton)

    def call(self, function: Callable) -> Any:
        args, kwargs = self.value()
        return function(*args, **kwargs)


class Output(dict):
    """Stands in for the output classes of transformers and diffusers."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self.get(name)

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__(key) if isinstance(key, str) else tuple(self.values())[key]


def flat_call(module: nn.Module, args: tuple, kwargs: Mapping[str, Any]) -> Flat:
    """Tensors take the names of the parameters that receive them."""
    names = list(inspect.signature(type(module).forward).parameters)[1:]
    names += [f"input_{index}" for index in range(len(names), len(args))]
    tensors: dict[str, Tensor] = {}
    positional = [_flatten(value, name, tensors) for value, name in zip(args, names, strict=False)]
    named = {key: _flatten(value, key, tensors) for key, value in kwargs.items()}
    return Flat([positional, {"fields": named}], tensors)


def flat_result(result: Any) -> Flat:
    tensors: dict[str, Tensor] = {}
    return Flat(_flatten(result, "output", tensors), tensors)


def _flatten(value: Any, name: str, tensors: dict[str, Tensor]) -> Any:
    if isinstance(value, Tensor):
        name = re.sub(r"[^A-Za-z0-9_]", "_", name)
        while name in tensors:
            name += "_"
        tensors[name] = value
        return {"tensor": name}
    if isinstance(value, Mapping):
        fields = {key: _flatten(each, f"{name}_{key}", tensors) for key, each in value.items()}
        return {"fields" if type(value) is dict else "output": fields}
    if isinstance(value, list | tuple):
        items = [_flatten(each, f"{name}_{i}", tensors) for i, each in enumerate(value)]
        return {"list": items} if isinstance(value, list) else items
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise QuantizationError(
        f"{name} is a {type(value).__name__}, but a graph takes and gives only tensors; wrap the "
        "module in one that does"
    )
