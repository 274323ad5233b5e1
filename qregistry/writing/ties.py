"""A quantized table that a head shares, for formats whose readers tie only float weights."""

from functools import partial

from qregistry.base.errors import QuantizationError
from qregistry.formats.checkpoint_format import shape_of
from qregistry.naming.classes import OTHER_HEADS

from .contents import Contents, LazyTensor, Matrix
from .items import dequantized


def untied(contents: Contents) -> Contents:
    """The same model, with the codes in its head, and their values in a float table.

    Files leave a tied head out, so only the usual one is known by its whole name. Any other stays
    tied to the float table: under a wrong name, readers would give it random weights.
    """
    contents = contents.copy()
    has_usual_head = contents.setting("model_type") not in OTHER_HEADS
    for name in contents.shared_tables():
        table = contents.matrices.pop(name)
        if all(layer.kind == "embedding" for layer in table.tied):
            raise QuantizationError(f"it cannot share {name} with {table.tied[0].name}")
        values = LazyTensor(contents.dtype(), shape_of(table.layer), partial(dequantized, table))
        heads = [layer.name for layer in table.tied if layer.kind != "embedding"]
        if heads != ["lm_head"] or not has_usual_head:
            contents.tensors[f"{name}.weight"] = values
            contents.tied = [*contents.tied, *heads]
            continue
        for layer in (table.layer, *table.tied):
            if layer.kind == "embedding":
                contents.tensors[f"{layer.name}.weight"] = values
            else:
                contents.matrices[layer.name] = Matrix(layer, table.scheme, table.read)
        contents.change("tie_word_embeddings", False)
    return contents
