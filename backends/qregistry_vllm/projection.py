"""One rank's part of a layer's weight, or of one projection of its experts."""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

import qregistry as qr

from .loading import Placeholder

Piece: TypeAlias = qr.QuantizedWeight | Tensor
Schemes = dict[str, qr.Scheme | None]


@dataclass(frozen=True)
class Context:
    """What a model's projections share.

    Attributes:
        like: A tensor of the model's device and type.
        layouts: By projection, all that a compiled graph takes for granted about it.
    """

    stream: qr.WeightStream
    like: Tensor
    activations: str
    layouts: dict[str, list[str]]


class Share(NamedTuple):
    """The size of a rank's part. Of its inputs it has slice `rank` of `ranks`."""

    height: int
    width: int
    rank: int = 0
    ranks: int = 1
    experts: int = 0


class Projection:
    """Collects pieces, such as q, k and v, and packs them as soon as the last has arrived.

    Pieces that arrive again refill the same buffers, whose addresses CUDA graphs hold.
    """

    def __init__(self, context: Context, name: str, schemes: Schemes, share: Share) -> None:
        self.context = context
        self.name = name
        self.schemes = schemes
        self.share = share
        self.activations = context.activations
        self.parts: list[qr.PackedWeight | Tensor] = []  # more than one if they cannot be fused
        self._pieces: dict[int, dict[int, Piece]] = defaultdict(dict)  # by expert, by first row
        self._arrived = 0

    def __call__(self, x: Tensor, bias: Tensor | None, experts: Tensor | None = None) -> Tensor:
        if len(self.parts) == 1:
            return qr.multiply(x, self.parts[0], bias, experts, self.activations)
        outputs = [
            torch.nn.functional.linear(x, part)
            if isinstance(part, Tensor)
            else qr.multiply(x, part, None, experts, self.activations)
            for part in self.parts
        ]
        y = torch.cat(outputs, -1)
        if bias is None or experts is None:
            return y if bias is None else y + bias
        return y + bias[experts] * (experts >= 0)[:, None]

    def add(self, loaded: Tensor, rows: Tensor, start: int, expert: int = 0) -> None:
        """Put some `rows` of a whole weight at `start`."""
        height, width, rank, ranks, experts = self.share
        piece = self._whole(loaded)
        if piece.shape[1] != width * ranks:
            raise qr.QuantizationError(
                f"{self.name} has {width * ranks} inputs, but its weight has {piece.shape[1]}"
            )
        if isinstance(piece, qr.QuantizedWeight):
            if ranks > 1:
                piece = piece.columns(rank * width, (rank + 1) * width)
            piece = piece.rows(rows.numpy())
        else:
            piece = piece.chunk(ranks, 1)[rank][rows].to(self.context.like)
        if start not in self._pieces[expert]:
            self._arrived += len(rows)
        self._pieces[expert][start] = piece
        if self._arrived == height * (experts or 1):
            self._pack()

    def check_complete(self) -> None:
        if self._arrived or not self.parts:
            raise qr.QuantizationError(
                f"{self.name} got {'only some' if self._arrived else 'none'} of its weights. "
                "Fused parts and experts must be loaded together, and never as dummies."
            )

    def _whole(self, loaded: Tensor) -> Piece:
        if isinstance(loaded, Placeholder):
            return loaded.pending.weight
        # Floats are a part that stays float, or come from a model that uses no mapper.
        if None in self.schemes.values():
            return loaded
        stream = self.context.stream
        if len(set(self.schemes.values())) != 1 or (stream.config and stream.config.is_quantized):
            raise self._unnamed()
        return stream.quantize(next(iter(self.schemes)), loaded)

    def _unnamed(self) -> qr.QuantizationError:
        return qr.QuantizationError(
            f"{self.name} got floats under other names than the checkpoint's, which works only if "
            "it is quantized on loading, with one scheme for all its parts"
        )

    def _pack(self) -> None:
        matrices = [
            [pieces[start] for start in sorted(pieces)]
            for _, pieces in sorted(self._pieces.items())
        ]
        self._pieces.clear()
        self._arrived = 0
        if len(self.parts) < 2:
            matrices = _fused(matrices)
        weights = [
            list(stack) if self.share.experts else stack[0] for stack in zip(*matrices, strict=True)
        ]
        if all(isinstance(weight, Tensor) for weight in weights):
            raise self._unnamed()
        if self.parts:
            self._refill(weights)
            return
        self.parts = [
            weight if isinstance(weight, Tensor) else qr.pack_weight(weight, like=self.context.like)
            for weight in weights
        ]
        layouts = ["float" if isinstance(part, Tensor) else part.spec for part in self.parts]
        self.context.layouts[self.name] = [self.activations, *layouts]

    def _refill(self, weights: list) -> None:
        if len(weights) != len(self.parts):
            raise qr.QuantizationError(f"{self.name} must be reloaded in the parts that it had")
        for part, weight in zip(self.parts, weights, strict=True):
            if isinstance(part, Tensor):
                part.copy_(weight)
            else:
                part.update(weight)


def _fused(matrices: list[list[Piece]]) -> list[list[Piece]]:
    """Each matrix in one piece, unless any has pieces that need a matmul each."""
    if any(isinstance(piece, Tensor) for piece in matrices[0]):
        return matrices
    try:
        return [[qr.concatenate(pieces)] for pieces in matrices]
    except qr.QuantizationError:
        return matrices
