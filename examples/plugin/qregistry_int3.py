"""A qregistry plugin. Install it with `pip install examples/plugin`, then pass `-q my_int3`."""

from typing import Literal

import qregistry as qr


class Int3Config(qr.QuantConfig):
    """3-bit weights with zero points, and 4 bits for down_proj."""

    # Options are fields: {"quantization": "my_int3", "group_size": 32}
    group_size: Literal[32, 64, 128] = 64

    def scheme(self, layer: qr.Layer) -> qr.Scheme:
        # A scheme is all it takes: quantizer, kernels and both backends follow from it.
        element = "int4" if layer.leaf == "down_proj" else "int3"
        return qr.Scheme(qr.Grid(element, (1, self.group_size), "model", zero_point=True))
