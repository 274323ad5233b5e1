"""What `--quantization` and `--hf-overrides '{"qregistry": ...}'` ask for together."""

from collections.abc import Mapping

import qregistry as qr

ACTIVATIONS = ("auto", "native", "a16")
Flag = str | Mapping[str, object] | None


def read_options(method: str | None, options: str | Mapping | None) -> tuple[Flag, str]:
    """The flag for `qregistry.resolve`, and the `activations` mode.

    `options` are the method's. Without a method they are a whole flag, such as a YAML file's path.
    """
    block = dict(options) if isinstance(options, Mapping) else {}
    activations = block.pop("activations", "auto")
    named = block.get("quantization") if isinstance(options, Mapping) else options
    if method and named not in (None, method):
        raise qr.QuantizationError(
            f"--quantization says {method}, but --hf-overrides says {named}; "
            "use --quantization qregistry for that"
        )
    flag = {**block, "quantization": method} if method else block or named
    if activations not in ACTIVATIONS:
        raise qr.QuantizationError(f"activations is {', '.join(ACTIVATIONS)}, not {activations!r}")
    config = qr.resolve(flag)
    if config and config.kv_cache:
        raise qr.QuantizationError("vLLM has its own KV cache; choose it with --kv-cache-dtype")
    if config and any(each.makes_own_layers for each in config.nested()):
        raise qr.QuantizationError(
            f"{config.name()} builds its own layers; vLLM takes methods that define a scheme"
        )
    return flag, activations
