"""What transformers' `load_adapter` leaves behind in a model."""

from collections.abc import Iterator

from torch import Size, nn


def misshapen_adapters(model: nn.Module) -> Iterator[tuple[str, Size, Size]]:
    """Each one's name, stored shape and right shape. transformers 5.17 does not compare them."""
    for name, layer in model.named_modules():
        if ".lora_" in name and isinstance(layer, nn.Linear):
            expected = Size((layer.out_features, layer.in_features))
            if layer.weight.shape != expected:
                yield f"{name}.weight", layer.weight.shape, expected


def forget_adapter_names(model: nn.Module) -> None:
    """A save undoes the renaming of the last load. After an adapter's, it would misname weights."""
    conversions = getattr(model, "_weight_conversions", None) or ()
    if any("base_model" in pattern for each in conversions for pattern in each.source_patterns):
        model._weight_conversions = None  # which stands for those of the model's class
