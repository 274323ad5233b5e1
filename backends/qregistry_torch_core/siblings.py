"""Keeping the buffers of layers that read one input next to each other, as a model moves."""

import weakref
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from qregistry.base.arrays import trim_heap
from qregistry.layers.stacking import ROW_ARRAYS

from .memory import has_memory
from .offloading import offloading_hook


class Siblings:
    """Such as q, k and v. Each layer holds this, and this holds them weakly.

    A copy starts empty, and the copied layers join it as they are made.
    """

    def __init__(self, count: int, owns_memory: bool = True) -> None:
        self.members: list[weakref.ref | None] = [None] * count
        self.owns_memory = owns_memory

    def __deepcopy__(self, memo: dict) -> "Siblings":
        return Siblings(len(self.members))

    def __reduce__(self) -> tuple:
        # Unpickled tensors may be shared with another process, mapped, or not yet read.
        return Siblings, (len(self.members), False)

    def join(self, position: int, layer: nn.Module) -> None:
        if self.members[position] is None:  # else this is a shallow copy
            self.members[position] = weakref.ref(layer)
            if self.owns_memory:
                self.line_up()

    def line_up(self) -> None:
        """Once all are on one device, give them one block of memory for each kind of buffer."""
        layers = [layer for member in self.members if member and (layer := member()) is not None]
        if len(layers) < len(self.members) or any(map(offloading_hook, layers)):
            return
        moved = [name for name in sorted(ROW_ARRAYS) if _line_up(layers, name)]
        if moved:
            _return_memory(layers[0].codes.device)


def _line_up(layers: Sequence[nn.Module], name: str) -> bool:
    """Whether anything had to move."""
    parts: list = [layer._buffers.get(name) for layer in layers]
    if not _can_line_up(parts) or adjacent(parts):
        return False
    memory = torch.cat(parts).untyped_storage()
    start = 0
    for layer, part in zip(layers, parts, strict=True):
        # A storage of its own keeps savers from taking the parts for tied tensors.
        layer._buffers[name] = over(memory[start : start + part.nbytes], part)
        start += part.nbytes
    return True


def _can_line_up(parts: Sequence[Tensor | None]) -> bool:
    kinds = {None if part is None else (part.device, part.dtype, part.shape[1:]) for part in parts}
    if len(kinds) > 1 or (first := parts[0]) is None or not (first.is_cpu or first.is_cuda):
        return False
    return all(map(has_memory, parts)) and (first.is_cuda or not first.is_shared())


def _return_memory(device: torch.device) -> None:
    """The parts' old blocks are too small for the next group, so allocators would keep them."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)  # also as kernels read weights before earlier work has ended
        torch.cuda.empty_cache()
    else:
        trim_heap()


def adjacent(parts: Sequence[Tensor]) -> bool:
    return all(a.data_ptr() + a.nbytes == b.data_ptr() for a, b in pairwise(parts))


def over(memory: torch.UntypedStorage, like: Tensor) -> Tensor:
    """A tensor over all of `memory`, with rows like those of `like`."""
    rows = memory.nbytes() * len(like) // like.nbytes
    return like.new_empty(0).set_(memory, 0, (rows, *like.shape[1:]))
