"""Making a model's adapters a part of its weights."""

from typing import Any

from qregistry.base.arrays import Module
from qregistry.base.errors import QuantizationError
from qregistry.loading.library import libraries_in


def merge_adapters(model: Module) -> Any:
    """Add the active PEFT adapters to the weights, in place, and return the model without any.

    A quantized layer is dequantized, changed and quantized again before the next one is.
    """
    for library in libraries_in(model):
        if (merged := library.merge_adapters(model)) is not None:
            return merged
    raise QuantizationError(f"this {type(model).__name__} has no adapter to merge")
