"""Rotary tables, read off the model's own code, since models pair a head's columns differently."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from qregistry.base.arrays import Module, Tensor
from qregistry.kernels.decoding.decoder import Rotation
from qregistry.kernels.runtime import Runtime

FAR = 1000  # a position where even slow pairs have turned


@dataclass
class Rotary:
    """`embedding` is the model's rotary module, and `rotate` its `apply_rotary_pos_emb`."""

    embedding: Module
    rotate: Callable
    size: int
    like: Tensor
    runtime: Runtime

    def __call__(self, name: str | None, positions: range, limit: int) -> Rotation:
        eye = np.eye(self.size, dtype=np.float32)
        mixing = self._rotated(name, eye, np.array([FAR]))[:, 0]
        partner = (abs(mixing) * (1 - eye)).argmax(0).astype(np.int32)
        leads: np.ndarray = np.arange(self.size) < partner
        # A module may choose its frequencies by the last position.
        wanted = np.append(np.arange(positions.start, positions.stop), limit - 1)
        turned = self._rotated(name, np.stack([leads, ~leads]).astype(np.float32), wanted)
        cos, sin = np.where(leads, turned, turned[::-1])
        tables = cos, sin, partner
        return Rotation(*(self.runtime.tensor(table, self.like) for table in tables))

    def _rotated(self, name: str | None, vectors: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """[vectors, positions, size]."""
        x = self.runtime.tensor(vectors[None, :, None].repeat(len(positions), 2), self.like)
        ids = self.runtime.tensor(positions[None].astype(np.int64), self.like)
        angles = self.embedding(x, ids, name) if name else self.embedding(x, ids)
        return self.runtime.to_floats(self.rotate(x, x[:, :1], *angles)[0])[0]
