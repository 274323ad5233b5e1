"""Getting quantized weights through a model's own `load_weights`, which knows only tensors."""

from collections.abc import Callable, Iterable, Iterator, Mapping

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from vllm.model_executor.models.utils import WeightsMapper

import qregistry as qr

_REARRANGING = {
    *("__get__", "__getitem__", "cat", "chunk", "contiguous", "detach", "narrow", "permute"),
    *("reshape", "split", "squeeze", "t", "transpose", "unbind", "unsqueeze", "view"),
}


class Placeholder(Tensor):
    """Stands for a weight. Each element is the number of its row, so it takes no memory, and
    however a model splits or reorders it, the layer that receives it can do the same."""

    pending: qr.PendingWeight

    @classmethod
    def of(cls, pending: qr.PendingWeight) -> "Placeholder":
        rows = torch.arange(pending.shape[0], dtype=torch.int32, device="cpu")
        placeholder = rows[:, None].expand(pending.shape).as_subclass(cls)
        placeholder.pending = pending
        return placeholder

    @classmethod
    def __torch_function__(
        cls, func: Callable, types: tuple, args: tuple = (), kwargs: Mapping | None = None
    ) -> object:
        result = super().__torch_function__(func, types, args, kwargs)
        inputs = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        pending = next(each.pending for each in inputs if isinstance(each, cls))
        is_alone = all(getattr(each, "pending", None) is pending for each in inputs)
        for each in tree_leaves(result):
            if isinstance(each, Tensor):
                if func.__name__ not in _REARRANGING or not is_alone:
                    raise qr.QuantizationError(
                        f"{pending.name} is quantized, but vLLM's model needs its floats (for "
                        f"{func.__name__}). Leave it in float with `skip`."
                    )
                each.pending = pending
        return result


def rows_of(loaded: Tensor) -> Tensor:
    """The rows of the weight that a tensor now stands for, in their present order."""
    if not isinstance(loaded, Placeholder):
        return torch.arange(len(loaded), dtype=torch.int32, device="cpu")
    numbers = loaded.as_subclass(Tensor)
    if numbers.dim() == 2 and numbers[0, 0] != numbers[0, -1]:  # a model took it for [in, out]
        numbers = numbers.T
    if numbers.shape[1:] != loaded.pending.shape[1:]:
        raise qr.QuantizationError(f"vLLM's model changes the columns of {loaded.pending.name}")
    return numbers[:, 0]


class TranslatingMapper(WeightsMapper):
    """vLLM joins it with a model's own mappers by `|`. It translates before any of them renames."""

    def __init__(self, stream: qr.WeightStream, rest: WeightsMapper | None = None) -> None:
        super().__init__()
        self.stream = stream
        self.rest = rest or WeightsMapper()

    def __or__(self, other: WeightsMapper) -> "TranslatingMapper":
        return TranslatingMapper(self.stream, self.rest | other)

    def __ror__(self, other: WeightsMapper) -> "TranslatingMapper":
        return TranslatingMapper(self.stream, other | self.rest)

    def apply(self, weights: Iterable[tuple[str, Tensor]]) -> Iterable[tuple[str, Tensor]]:
        return self.rest.apply(self._translated(weights))

    def _translated(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in weights:
            if getattr(tensor, "is_translated", False):  # by the loader of an enclosing module
                yield name, tensor
                continue
            for new_name, value in self.stream.translate(name, tensor):
                result: Tensor = value
                if isinstance(value, qr.PendingWeight):
                    result = Placeholder.of(value)
                if result is not tensor:
                    result.is_translated = True
                yield new_name, result
