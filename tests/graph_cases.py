"""Models to export, which hold every kind of packed layer, and what numpy says that they give."""

import numpy as np

from matmul_cases import SCHEMES
from qregistry.backend import backend_of
from qregistry.kernels.matmul.check import random_weight
from qregistry.layers.linear import PackedLinearMethod
from qregistry.layout import Layout
from qregistry.numerics.scheme import Grid, Scheme

SHAPE = 72, 192  # neither side fills its tiles
# Between them, these have each element type, scale type, buffer and transform.
KINDS = {
    name: SCHEMES[name]
    for name in (
        *(
            "int4",
            "int4 channel",
            "int4 ordered",
            "int3 g24",
            "int8 g64",
            "fp8 block",
            "fp8 static",
        ),
        *("w8a8", "nvfp4", "mxfp4", "ccq", "nf4"),
    )
} | {f"int{bits}": Scheme(Grid(f"int{bits}", (1, 32), "float16")) for bits in (2, 5, 6, 7)}


def fill(layer, scheme, rng, experts=0):
    """Give a float layer random packed buffers. Returns the float32 weight that they stand for."""
    backend = backend_of(layer)
    layout, arrays = random_weight(Layout.plan(scheme, SHAPE).stacked(experts), rng)
    method = PackedLinearMethod(layout.scheme, backend)
    method.allocate(layer, layout)
    for name, array in arrays.items():
        backend.write(backend.buffers(layer)[name], array)
    method.adopt(layer)
    if not experts:
        return layout.unpack(arrays).effective()
    each = [{name: array[e] for name, array in arrays.items()} for e in range(experts)]
    return np.stack([layout.unpack(own).effective() for own in each])


def by_expert(x, weights, experts):
    """Row p is expert `experts[p]` on its token, or zeros if there is no such expert."""
    tokens = x.repeat(len(experts) // len(x), 0)
    exists = (experts >= 0) & (experts < len(weights))
    return np.einsum("pk,pnk->pn", tokens, weights[experts * exists]) * exists[:, None]


def packed_bytes(model):
    layers = [layer for _, layer in backend_of(model).modules(model)]
    return sum(
        layer.quant_method.layout.nbytes for layer in layers if hasattr(layer, "quant_method")
    )
