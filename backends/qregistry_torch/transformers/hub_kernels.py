"""Keeping transformers from downloading kernels from the Hub and running them, unasked."""

import os
from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

from transformers import PreTrainedConfig
from transformers.integrations import hub_kernels

from qregistry.base.errors import QuantizationError

# Implementations that need only torch. transformers fetches others if they are not installed.
BUILT_IN = {
    "attn_implementation": (None, "eager", "sdpa", "flex_attention"),
    "experts_implementation": (None, "auto", "eager", "batched_mm", "grouped_mm"),
}


def wants_layer_kernels(options: Mapping[str, Any]) -> bool:
    """Whether these options of `from_pretrained` ask for the Hub's norms, activations and so on."""
    return bool(options.get("use_kernels") or options.get("kernel_config"))


def drop_stored_choices(config: PreTrainedConfig, options: Mapping[str, Any]) -> None:
    """A config.json may name a kernel's repository, but only the user may choose one."""
    for option, built_in in BUILT_IN.items():
        if option not in options and getattr(config, f"_{option}") not in built_in:
            setattr(config, f"_{option}", None)


@contextmanager
def only_as_requested(options: Mapping[str, Any]) -> Iterator[None]:
    """For loading with these options. It also reaches the models that diffusers loads."""
    with ExitStack() as stack:
        if not wants_layer_kernels(options):
            stack.enter_context(_setting(os.environ, "USE_HUB_KERNELS", "NO"))
            if not any(map(options.get, ("trust_remote_code", *BUILT_IN))):
                # Attention, and a few models' own kernels, do not heed that variable.
                stack.enter_context(_setting(vars(hub_kernels), "get_kernel_hub", _refuse))
        yield


@contextmanager
def _setting(values: MutableMapping[str, Any], key: str, value: object) -> Iterator[None]:
    before = values.get(key)
    values[key] = value
    try:
        yield
    finally:
        if before is None:
            values.pop(key, None)
        else:
            values[key] = before


def _refuse(repository: str, **options: object) -> NoReturn:
    raise QuantizationError(
        f"the model asks to download and run the kernel {repository} from the Hub; to allow "
        "that, pass trust_remote_code=True (--trust-remote-code)"
    )
