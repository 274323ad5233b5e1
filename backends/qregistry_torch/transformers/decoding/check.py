"""The first-use check of the fused step, against the model's own forward pass."""

import threading
from collections.abc import Hashable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch

from qregistry.base.errors import QuantizationError, warn
from qregistry.kernels.dispatch import KernelFailure, is_out_of_memory, with_memory_retry
from qregistry_torch_core.runtime import RUNTIME

from .blocks import Decoder, NotCovered, recognize
from .graphs import GraphCapture
from .step import Step, prefill

LENGTHS = {"cpu": 10, "cuda": 70}  # a GPU's is more than one block of keys

# For each model and signature: how its steps are captured, or None if they failed the check.
_verdicts: WeakKeyDictionary[Any, dict[Hashable, GraphCapture | None]] = WeakKeyDictionary()
_checking = threading.Lock()


def check_step(model: Any) -> None:
    """Raise, with the reason, unless the model gets a right fused step, and on a GPU its graph."""
    try:
        with torch.inference_mode():
            _check_with_retry(model, recognize(model, max(LENGTHS.values())))
    except Exception as error:  # compilers and drivers raise many types
        raise QuantizationError(f"the fused step does not run: {_reason(error)}") from error


def passes(model: Any, decoder: Decoder) -> bool:
    """Whether the step may serve. It is checked once, unless the check only lacked memory."""
    with _checking:
        verdicts = _verdicts.setdefault(model, {})
        key = decoder.signature()
        if key in verdicts:
            decoder.capture = verdicts[key] or decoder.capture
            return verdicts[key] is not None
        decoder.capture = GraphCapture(may_fall_back=True)
        try:
            _check_with_retry(model, decoder)
        except NotCovered:
            raise
        except Exception as error:  # users have GPUs and compilers that we do not
            if not is_out_of_memory(error):
                verdicts[key] = None
            warn(
                f"the fused decoding step failed on {decoder.device}: {_reason(error)}; "
                "falling back to transformers, which is slower"
            )
            return False
        verdicts[key] = decoder.capture
        return True


def _reason(error: Exception) -> str:
    if is_out_of_memory(error):
        return "there was no memory for its check, which the next text will repeat"
    return str(error) if isinstance(error, KernelFailure | NotCovered) else f"{error!r:.300}"


def _check_with_retry(model: Any, decoder: Decoder) -> None:
    device = RUNTIME.device(decoder.norm.weight)
    with_memory_retry(partial(_check, model, decoder), device, RUNTIME)


def _check(model: Any, decoder: Decoder) -> None:
    """Compare the logits, keys and values at the last two positions of a fixed text."""
    length = LENGTHS[decoder.device.type]
    vocabulary = decoder.embedding.num_embeddings
    ids = (torch.arange(length, device=decoder.device)[None] * 37 + 11) % vocabulary
    logits, past = prefill(model, ids)
    if not 0 < logits.norm() < torch.inf:  # as before `update_weights` has filled the model
        raise NotCovered("its own logits are all zero or not finite, so the step cannot be checked")
    step = Step(decoder, [[each[:, :-2] for each in pair] for pair in past], length)
    step(ids[:, -2:-1])
    found = step(ids[:, -1:])  # on a GPU, the second call replays a graph
    first, later = decoder.tolerances()
    for block, (ours, theirs) in enumerate(zip(step.cache, past, strict=True)):
        for name, a, b in zip(("keys", "values"), ours, theirs, strict=True):
            _compare(f"{name} in block {block}", a[:, -2:], b[:, -2:], later if block else first)
    _compare("logits", found, logits, later)


def _compare(name: str, found: torch.Tensor, expected: torch.Tensor, tolerance: float) -> None:
    distance = (found.float() - expected.float()).norm()
    size = expected.float().norm()
    if not distance <= tolerance * size:  # NaN fails too
        raise KernelFailure(f"its {name} differ from the model's own by {distance / size:.2g}")
