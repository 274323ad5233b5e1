"""One rank's part of a layer's weight, or of one projection of its experts.

vLLM hands a parameter's loader each weight whole. Ours quantize it whole and keep this rank's
part, so the number of ranks changes no value. The parameters themselves stay empty.
"""

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

import torch
from torch import Tensor, nn
from vllm.model_executor.utils import set_weight_attrs

import qregistry as qr

from .loading import Placeholder

if TYPE_CHECKING:
    from .model import Model

Piece: TypeAlias = qr.QuantizedWeight | Tensor
Schemes = dict[str, qr.Scheme | None]


@dataclass(eq=False)
class Projection:
    """Collects pieces, such as q, k and v, and packs them as soon as the last has arrived.

    Pieces that arrive again refill the same buffers, whose addresses CUDA graphs hold.

    Attributes:
        height, width: The size of this rank's part. Of the inputs it has slice `rank` of `ranks`.
    """

    model: "Model"
    name: str
    schemes: Schemes
    height: int
    width: int
    rank: int = 0
    ranks: int = 1
    experts: int = 0

    def __post_init__(self) -> None:
        self.activations = self.model.config.activations
        self.parts: list[qr.PackedWeight | Tensor] = []  # more than one if they cannot be fused
        self._pieces: dict[int, dict[int, Piece]] = defaultdict(dict)  # by expert, by first row
        self._arrived = 0

    def __call__(self, x: Tensor, bias: Tensor | None, experts: Tensor | None = None) -> Tensor:
        if len(self.parts) == 1:
            return qr.multiply(x, self.parts[0], bias, experts, self.activations)
        outputs = [
            nn.functional.linear(x, part)
            if isinstance(part, Tensor)
            else qr.multiply(x, part, None, experts, self.activations)
            for part in self.parts
        ]
        if bias is not None and experts is not None:
            bias = bias[experts] * (experts >= 0)[:, None]
        return torch.cat(outputs, -1) if bias is None else torch.cat(outputs, -1) + bias

    def parameter(self, loader: Callable) -> nn.Parameter:
        """On reloading, vLLM holds back a layer's tensors until it has counted all their rows."""
        shape = (self.experts, self.height) if self.experts else (self.height,)
        parameter = nn.Parameter(self.model.like.new_empty(*shape, 0), requires_grad=False)
        rows = self.height * (self.experts or 1)
        set_weight_attrs(parameter, {"weight_loader": loader, "weight_loader_numel": rows})
        return parameter

    def add(self, loaded: Tensor, rows: Tensor, start: int, expert: int = 0) -> None:
        """Put some `rows` of a whole weight at `start`."""
        piece = self._whole(loaded)
        if piece.shape[1] != (inputs := self.width * self.ranks):
            raise qr.QuantizationError(f"{self.name} has {inputs} inputs, not {piece.shape[1]}")
        first, last = self.rank * self.width, (self.rank + 1) * self.width
        if isinstance(piece, qr.QuantizedWeight):
            piece = (piece.columns(first, last) if self.ranks > 1 else piece).rows(rows.numpy())
        else:
            piece = piece[rows, first:last].to(self.model.like)
        if start not in self._pieces[expert]:
            self._arrived += len(rows)
        self._pieces[expert][start] = piece
        if self._arrived == self.height * (self.experts or 1):
            self._pack(self._take_weights())

    def check_complete(self) -> None:
        if self._arrived or not self.parts:
            raise qr.QuantizationError(
                f"{self.name} got {'only some' if self._arrived else 'none'} of its weights. "
                "Fused parts and experts must be loaded together, and never as dummies."
            )

    def _whole(self, loaded: Tensor) -> Piece:
        """Floats are a part that stays float, or come from a model that uses no mapper."""
        if isinstance(loaded, Placeholder):
            return loaded.pending.weight
        stream = self.model.stream
        if len(set(self.schemes.values())) > 1 or (stream.config and stream.config.is_quantized):
            return loaded
        return stream.quantize(next(iter(self.schemes)), loaded)

    def _take_weights(self) -> list:
        """One for each matmul. That of a stack is a list, with each expert's."""
        matrices = [_in_order(pieces) for pieces in _in_order(self._pieces)]
        self._pieces.clear()
        self._arrived = 0
        floats = sum(isinstance(piece, Tensor) for pieces in matrices for piece in pieces)
        if floats > list(self.schemes.values()).count(None):
            raise qr.QuantizationError(
                f"{self.name} got floats under other names than the checkpoint's, which works only "
                "if it is quantized on loading, with one scheme for all its parts"
            )
        if not floats and len(self.parts) < 2:
            with suppress(qr.QuantizationError):  # unlike pieces need a matmul each
                matrices = [[qr.concatenate(pieces)] for pieces in matrices]
        return [list(each) for each in zip(*matrices, strict=True)] if self.experts else matrices[0]

    def _pack(self, weights: list) -> None:
        if not self.parts:
            self.parts = [
                each if isinstance(each, Tensor) else qr.pack_weight(each, like=self.model.like)
                for each in weights
            ]
            specs = ["float" if isinstance(part, Tensor) else part.spec for part in self.parts]
            self.model.layouts[self.name] = [self.activations, *specs]
        elif len(weights) != len(self.parts):
            raise qr.QuantizationError(f"{self.name} must be reloaded in the parts that it had")
        else:
            for part, weight in zip(self.parts, weights, strict=True):
                refill = part.copy_ if isinstance(part, Tensor) else part.update
                refill(weight)


def _in_order(numbered: dict) -> list:
    return [numbered[number] for number in sorted(numbered)]
