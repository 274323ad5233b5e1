"""The first-use check of the fused step, against the model's own forward pass."""

import threading
from functools import partial
from weakref import WeakKeyDictionary

import torch
from transformers import PreTrainedModel

from qregistry.base.errors import QuantizationError
from qregistry.kernels.dispatch import Candidate, Dispatcher, KernelFailure, compare, reason_of
from qregistry_torch_core.runtime import RUNTIME

from .blocks import TorchDecoder, recognize
from .step import FUSED, MODES, TorchStep, prefill

LENGTHS = {"cpu": 10, "cuda": 70}  # a GPU's is more than one block of keys
Modes = tuple[str, ...]

_dispatchers = WeakKeyDictionary[PreTrainedModel, Dispatcher[Modes]]()
_checking = threading.Lock()


class _Unchecked(KernelFailure):
    lasting = False


def check_step(model: PreTrainedModel) -> None:
    """Raise, with the reason, unless the model gets a right fused step, and on a GPU its graph."""
    try:
        with torch.inference_mode():
            decoder = recognize(model, max(LENGTHS.values()))
            _check(model, decoder, _modes(decoder))
    except Exception as error:  # compilers and drivers raise many types
        raise QuantizationError(f"the fused step does not run: {reason_of(error)}") from error


def usable_modes(model: PreTrainedModel, decoder: TorchDecoder) -> Modes:
    """The step's modes from the first that passes the check; none if transformers must decode."""
    modes = _modes(decoder)
    candidates = [
        Candidate(mode, partial(tuple, modes[i:]), check=partial(_check, model, decoder))
        for i, mode in enumerate(modes)
    ]
    candidates.append(Candidate("transformers", tuple))
    device = RUNTIME.device(decoder.norm.weight)
    with _checking:
        dispatcher = _dispatchers.setdefault(model, Dispatcher("decoding"))
        return dispatcher.choose(decoder.signature(), candidates, device, RUNTIME)


def _modes(decoder: TorchDecoder) -> Modes:
    return MODES if decoder.device.type == "cuda" else (FUSED,)


def _check(model: PreTrainedModel, decoder: TorchDecoder, modes: Modes) -> None:
    """Compare the logits, keys and values at the end of a fixed text, in the first mode."""
    length = LENGTHS[decoder.device.type]
    vocabulary = decoder.embedding.num_embeddings
    ids = (torch.arange(length, device=decoder.device)[None] * 37 + 11) % vocabulary
    logits, past = prefill(model, ids)
    if not 0 < logits.norm() < torch.inf:  # as before `update_weights` has filled the model
        raise _Unchecked(
            "it cannot be checked, since the model's logits are all zero or not finite"
        )
    step = TorchStep(decoder, [[each[:, :-2] for each in pair] for pair in past], length, modes[:1])
    step(ids[:, -2:-1])
    found = step(ids[:, -1:])  # on a GPU, the second call replays a graph
    first, later = decoder.tolerances()
    for block, (ours, theirs) in enumerate(zip(step.cache, past, strict=True)):
        for name, *pair in zip(("keys", "values"), ours, theirs, strict=True):
            a, b = (RUNTIME.to_floats(each[:, -2:]).ravel() for each in pair)
            compare(f"{name} in block {block}", a, b, later if block else first)
    compare("logits", RUNTIME.to_floats(found), RUNTIME.to_floats(logits), later)
