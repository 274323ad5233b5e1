"""A checkpoint format. Install it with `pip install examples/format`; then its checkpoints load,
and `qregistry quantize MODEL -q wint4 --format nibbles -o OUT` writes one."""

import numpy as np

import qregistry as qr
from qregistry.formats import CheckpointFormat, StoredTensor, WeightFormat, codecs, matrix


class NibblesLayer(WeightFormat):
    """Two codes to a byte, each plus 8, and the scales as [groups, outputs]."""

    def inspect(self, headers, scheme):
        outputs, pairs = matrix(headers, "nibbles")
        return scheme, (outputs, 2 * pairs)

    def tensors(self, scheme, shape):
        outputs, inputs = shape
        _, groups = scheme.weight.scale_shape(shape)
        unpack = codecs.fields(4, np.uint8, inputs) | codecs.offset(8)
        return [
            StoredTensor("nibbles", "codes", "uint8", (outputs, inputs // 2), unpack),
            StoredTensor("nibble_steps", "scales", "float32", (groups, outputs), codecs.TRANSPOSED),
        ]


class NibblesFormat(CheckpointFormat):
    weight_formats = (NibblesLayer(),)
    markers = ("nibbles", "nibble_steps")
    side_files = ("nibbles.json",)

    def scheme(self, block, layer):
        return qr.Scheme(qr.Grid("int4", (1, block["group_size"])))

    # Without the rest, the format is read-only. A model that the block would not describe
    # rightly, such as one with zero points, is refused before anything is written.

    def block(self, inventory):
        scheme = next(iter(inventory.schemes.values()))
        size = scheme.weight.group[1]
        return {"quant_method": self.name, "group_size": size, "ignore": inventory.ignored}

    def options(self, schemes):
        return {"symmetric": True}

    def stored(self, layer, scheme):
        return scheme.with_weight(scale="float32")
