"""What `--quantization` and `--hf-overrides '{"qregistry": ...}'` ask for together."""

from collections.abc import Mapping

import qregistry as qr

ACTIVATIONS = ("auto", "native", "a16")
Flag = str | Mapping[str, object] | None


def read_options(method: str | None, options: str | Mapping | None) -> tuple[Flag, str]:
    """The flag for `qregistry.resolve`, and the `activations` mode.

    `options` are the method's. Without a method they are a whole flag, such as a YAML file's path.
    """
    flag: Flag = method or options
    activations = "auto"
    if isinstance(options, Mapping):
        block = dict(options)
        activations = block.pop("activations", activations)
        if method and block.setdefault("quantization", method) != method:
            raise _two_methods(method, block["quantization"])
        flag = block or None
    elif method and options:
        raise _two_methods(method, options)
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


def _two_methods(method: str, other: object) -> qr.QuantizationError:
    return qr.QuantizationError(
        f"--quantization says {method}, but --hf-overrides says {other}; "
        "use --quantization qregistry for that"
    )
