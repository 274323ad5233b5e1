"""A model's embedding, between token ids and the step."""

import numpy as np

from qregistry.base.arrays import FLOATS, Array, Module, Tensor
from qregistry.layers.embedding import effective_rows
from qregistry.layers.linear import packed_method
from qregistry.layers.operands import check_buffers

from .library import StepLibrary


class Embedding:
    """Calls the model's own module, but reads one row of a packed table on a CPU itself.

    The framework's way to that row would take a fifth of a small model's token.
    """

    def __init__(self, module: Module, library: StepLibrary) -> None:
        backend, method = library.projections.backend, packed_method(module)
        self.module = module
        self.backend = backend
        self.arrays: dict[str, Array] = {}
        is_plain = type(module) in library.packed_tables and "forward" not in vars(module)
        if not (method and is_plain) or library.hooks(module):
            return
        buffers = backend.buffers(module)
        check_buffers(method.layout, buffers, backend)
        if backend.device(buffers["codes"]).type == "cpu":
            self.layout = method.layout
            self.arrays = {name: backend.array(buffers[name]) for name in method.layout.buffers}
            self.scale = FLOATS[method.dtype(module)].type(float(getattr(module, "embed_scale", 1)))
            self.zeroed = getattr(module, "_padding_idx", None)  # Paddle's

    def __call__(self, ids: Tensor) -> Array:
        """[tokens, hidden], from ids [1, tokens]."""
        if self.arrays and ids.shape[1] == 1:
            row = int(ids.item())
            if 0 <= row < self.layout.n and self.zeroed not in (row, row - self.layout.n):
                values = effective_rows(self.layout, self.arrays, np.array([row]))
                return values.astype(self.scale.dtype) * self.scale
        return self.backend.array(self.module(ids))[0]
