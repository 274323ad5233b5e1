"""The first-use check of the fused step, against the model's own forward pass."""

import threading
from collections.abc import Sequence
from functools import partial
from weakref import WeakKeyDictionary

import numpy as np

from qregistry.base.arrays import Module
from qregistry.base.errors import QuantizationError
from qregistry.base.performance import warn_once
from qregistry.cache.attach import float_caches
from qregistry.kernels.cpu.huge_pages import prefer_huge_pages
from qregistry.kernels.decoding.cache import StepCache
from qregistry.kernels.decoding.decoder import Decoder
from qregistry.kernels.decoding.step import Capture, Step, run_once
from qregistry.kernels.dispatch import Candidate, Dispatcher, KernelFailure, compare, reason_of

from .describe import Description, describe
from .library import NotCovered, StepLibrary

LENGTHS = {"cpu": 10, "cuda": 70}  # a GPU's is more than one block of keys
COMPARED = 3  # tokens: the last of a prompt, one that is recorded, and one that is replayed
ROUNDED = 0.05, 0.35  # values that differ at all soon round to other codes

GRAPH, FUSED = "CUDA graph", "fused"  # the modes in which one token is launched, fastest first
Modes = tuple[str, ...]

_dispatchers = WeakKeyDictionary[Module, Dispatcher[Modes]]()
_checking = threading.Lock()


class _Unchecked(KernelFailure):
    lasting = False


def check_step(model: Module, library: StepLibrary) -> None:
    """Raise, with the reason, unless the model gets a right fused step, and on a GPU its graph."""
    try:
        description = describe(model, library, max(LENGTHS.values()))
        _check(description, _modes(description))
    except Exception as error:  # compilers and drivers raise many types
        raise QuantizationError(f"the fused step does not run: {reason_of(error)}") from error


def checked(model: Module, library: StepLibrary, length: int) -> tuple[Description, Modes] | None:
    """The model and its modes from the first that passes; or None, with one warning of why."""
    try:
        description = describe(model, library, length)
    except NotCovered as reason:
        subject = f"this {type(model).__name__} decodes through {library.name}"
        warn_once(f"{subject}, not the faster fused step: {reason}")
        return None
    modes, backend = _modes(description), library.projections.backend
    candidates = [
        Candidate(mode, partial(tuple, modes[i:]), check=partial(_check, description))
        for i, mode in enumerate(modes)
    ]
    candidates.append(Candidate(library.name, tuple))
    device = backend.device(description.decoder.norm.weight)
    with _checking:
        dispatcher = _dispatchers.setdefault(model, Dispatcher("decoding"))
        if device.type == "cpu" and description.signature not in dispatcher.chosen:
            prefer_huge_pages(description.decoder.weights())
        usable = dispatcher.choose(description.signature, candidates, device, backend)
    return (description, usable) if usable else None


def captures_of(description: Description, modes: Modes) -> Sequence[tuple[str, Capture]]:
    graph = partial(description.library.capture, description.decoder.norm.weight)
    return [(mode, graph if mode == GRAPH else run_once) for mode in modes]


def _modes(description: Description) -> Modes:
    device = description.library.projections.backend.device(description.decoder.norm.weight)
    return (GRAPH, FUSED) if device.type == "cuda" else (FUSED,)


def _check(description: Description, modes: Modes) -> None:
    """A quantized cache's rounding would hide small faults, so a float cache is checked first."""
    decoder = description.decoder
    first, later = _tolerances(decoder)
    with float_caches():
        results = _results(description, decoder.with_float_cache(), modes[:1])
    for block, what, found, expected in results:
        compare(what, found, expected, later if block else first)
    packed = [i for i, block in enumerate(decoder.blocks) if block.attention.packing]
    if not packed:
        return
    # Each block rounds both texts further apart. The first shows the packing, and the next the
    # attention over it.
    for block, what, found, expected in _results(description, decoder, modes[:1]):
        if block <= packed[0] + 1:
            compare(what, found, expected, ROUNDED[1])


def _tolerances(decoder: Decoder) -> tuple[float, float]:
    """The relative error that rounding alone can cause in the first block, and after it."""
    rounding = [kernel.layout for kernel in decoder.kernels() if kernel.spec.quantize_inputs]
    if any(layout.scheme.input for layout in rounding):
        return ROUNDED
    if rounding:
        return 0.02, 0.2  # in small groups; thirty blocks in bfloat16 reach 0.06
    return (1e-4, 1e-3) if decoder.sizes.dtype == "float32" else (0.02, 0.1)


def _results(
    description: Description, decoder: Decoder, modes: Modes
) -> list[tuple[int, str, np.ndarray, np.ndarray]]:
    """Keys, values and logits at the end of a fixed text: the block, a name, ours and theirs."""
    backend, like = description.library.projections.backend, decoder.norm.weight
    length = LENGTHS[backend.device(like).type]
    text = (np.arange(length, dtype=np.int64)[None] * 37 + 11) % decoder.sizes.vocabulary
    ids, mask = backend.tensor(text, like), backend.tensor(np.ones_like(text), like)
    output = description.model(input_ids=ids, attention_mask=mask, use_cache=True, return_dict=True)
    expected = backend.to_floats(output.logits[0, -COMPARED:])
    if not 0 < np.linalg.norm(expected) < np.inf:  # as before `update_weights` has filled the model
        raise _Unchecked(
            "it cannot be checked, since the model's logits are all zero or not finite"
        )
    step = Step(decoder, StepCache(decoder, backend), length, captures_of(description, modes))
    found = []
    for tokens in np.split(text, range(length - COMPARED + 1, length), axis=1):
        step.run(description.embedding(backend.tensor(tokens, like)))
        found.append(backend.to_floats(step.logits))
    filled = next(each for each in output.values() if hasattr(each, "layers"))  # its name varies
    results = []
    for block, slot in enumerate(description.slots):
        layer = filled.layers[slot]
        theirs = [backend.to_floats(each[0, :, -COMPARED:]) for each in (layer.keys, layer.values)]
        ours = step.cache.last(decoder, block, theirs[0].shape[1])
        for name, a, b in zip(("keys", "values"), ours, theirs, strict=True):
            results.append((block, f"{name} in block {block}", a.ravel(), b.ravel()))
    return [*results, (len(decoder.blocks), "logits", np.concatenate(found), expected)]
