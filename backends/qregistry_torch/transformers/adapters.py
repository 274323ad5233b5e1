"""What transformers' `load_adapter` leaves behind in a model."""

from torch import nn


def forget_adapter_names(model: nn.Module) -> None:
    """A save undoes the renaming of the last load. After an adapter's, it would misname weights."""
    conversions = getattr(model, "_weight_conversions", None) or ()
    if any("base_model" in pattern for each in conversions for pattern in each.source_patterns):
        model._weight_conversions = None  # which stands for those of the model's class
