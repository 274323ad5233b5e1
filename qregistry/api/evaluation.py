"""What a quantization costs: a language model's predictions beside those of its float self."""

import json
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from os import PathLike
from pathlib import Path
from typing import IO, Any

import numpy as np

from qregistry.backend import Slot
from qregistry.base.arrays import Module, Tensor, to_numpy
from qregistry.base.errors import QuantizationError, error_context
from qregistry.calibration import Calibration
from qregistry.calibration.harness import Harness
from qregistry.calibration.options import Progress
from qregistry.calibration.text import is_text, read_text, read_texts, tokenize
from qregistry.checkpoint import Checkpoint
from qregistry.config.flags import Spec
from qregistry.config.resolution import resolve
from qregistry.kernels import check_activations
from qregistry.layers.linear import packed_method
from qregistry.layout import Layout
from qregistry.loading.state import QuantizationState
from qregistry.loading.tokenizer import load_tokenizer
from qregistry.numerics.elements import SCALE_CARRIERS

from .loading import load
from .quantizing import quantize

TOKENS_PER_LAYER = 64  # on which each layer's own error is measured


@dataclass(frozen=True)
class Score:
    """One quantization's result. Losses are means over tokens, in nats.

    Attributes:
        kl: The divergence of its next-token distribution from the float model's.
        top1_agreement: The share of tokens where both find the same one likeliest.
        bits_per_weight: Of the quantized layers, with their scales and zero points.
        layers: Each one's relative output error on the float model's inputs, the worst first.
    """

    quantization: str
    kl: float
    perplexity: float
    float_perplexity: float
    top1_agreement: float
    bits_per_weight: float | None
    layers: dict[str, float]


def evaluate(
    model: str | PathLike,
    specs: Sequence[Spec],
    text: str | PathLike,
    *,
    reference: str | PathLike | None = None,
    calibration: object = None,
    activations: str = "native",
    windows: int = 8,
    length: int = 512,
    progress: Progress = lambda stage, done, total: None,
    **load_options: Any,
) -> list[Score]:
    """Score each spec on the first windows of a text file. None stands for the stored one.

    Args:
        model: A folder or hub id.
        reference: The float model, if `model` is a quantized checkpoint.
        calibration: As for `quantize`; never the same text.
        load_options: As for `load`, but the dtype is float32 by default.
    """
    check_activations(activations)
    content = read_text(text)
    specs = list(specs) or [None]
    reference = model if reference is None else reference
    options = None if calibration is None else Calibration.of(calibration)
    _check(model, specs, reference, options, content)
    load_options.setdefault("dtype", "float32")
    load_model: Callable[..., Module] = partial(load, **load_options)
    original = load_model(reference)
    scores = []
    remote = load_options.get("trust_remote_code", False)
    tokenizer = load_tokenizer(original, trust_remote_code=remote)
    with error_context(text):
        ids = first_windows(original, tokenize(content, tokenizer), windows, length)
    with tempfile.TemporaryFile() as spool:
        truth = Reference(original, ids, spool, progress)
        for spec in specs:
            if options is None:
                quantized = load_model(model, spec, activations=activations)
            else:
                quantized = quantize(load_model(model), spec, options, activations)
            config = QuantizationState.of(quantized).config
            assert config is not None
            label = json.dumps(spec) if isinstance(spec, dict) else str(spec or config.name())
            with error_context(label):
                scores.append(truth.score(label, quantized))
            del quantized
    return scores


def _check(
    model: str | PathLike,
    specs: list[Spec],
    reference: str | PathLike,
    options: Calibration | None,
    content: str,
) -> None:
    """Refuse what can be refused before any model is loaded."""
    if Checkpoint.of(reference).quantization_block():
        raise QuantizationError(f"{reference} is quantized; name its float model with --reference")
    if Checkpoint.of(model).quantization_block() and options is not None:
        raise QuantizationError(f"calibration starts from a float model, and {model} is not one")
    if any(resolve(spec, model) is None for spec in specs):
        raise QuantizationError(f"{model} is a float model; say how to quantize it with -q")
    data = options and options.data
    if isinstance(data, str | PathLike):
        data = [] if data == "self" else [Path(data)]
    if isinstance(data, list | tuple) and is_text(data) and content in read_texts(data):
        raise QuantizationError(
            "calibrating on the evaluation text would flatter the result; use self or another file"
        )


def first_windows(model: Module, ids: np.ndarray, count: int, length: int) -> np.ndarray:
    """[count, length] tokens, or as many as the text and the model allow."""
    length = min(length, len(ids), Harness(model).setting("max_position_embeddings") or length)
    if length < 2 or count < 1:
        raise QuantizationError("at least one window of two tokens is needed")
    count = min(count, len(ids) // length)
    return ids[: count * length].reshape(count, length)


class Reference:
    """A float model's predictions, and its layers' weights and inputs. It uses the model up.

    The predictions wait in the file `spool`: one window's can take hundreds of megabytes.
    """

    def __init__(
        self, model: Module, ids: np.ndarray, spool: IO[bytes], progress: Progress
    ) -> None:
        harness = Harness(model)
        if harness.setting("is_encoder_decoder") or not hasattr(harness.model, "generate"):
            raise QuantizationError(
                f"eval needs a causal language model, not a {type(harness.model).__name__}"
            )
        self.harness = harness
        self.ids = ids
        self.spool = spool
        self.progress = progress
        self.inputs: dict[str, dict[int, np.ndarray]] = {}
        found = harness.backend.slots(model)
        slots = [slot for slot in found if slot.kind != "embedding" and not slot.obstacle]
        taps = [tap for slot in slots for tap in harness.taps(slot, partial(self._keep, slot))]
        losses = []
        for number, window in enumerate(ids):
            with harness.wrapped(taps if number == 0 else []):
                expected = _predict(harness, window)
            np.save(spool, expected)
            losses.append(_loss(expected, window))
            progress("float", number + 1, len(ids))
        self.perplexity = float(np.exp(np.mean(losses)))
        self.layers = {slot.name: slot.open() for slot in slots}
        harness.backend.move(harness.model, harness.backend.on_device("cpu"))

    def score(self, label: str, model: Module) -> Score:
        self.spool.seek(0)
        harness = Harness(model)
        rows = []
        for number, window in enumerate(self.ids):
            expected = np.load(self.spool)
            found = _predict(harness, window)
            if found.shape != expected.shape:
                raise QuantizationError("its vocabulary differs from the reference model's")
            agreement = np.mean(found.argmax(1) == expected.argmax(1))
            kl = np.einsum("tv,tv->t", np.exp(expected), expected - found).mean()
            rows.append((kl, _loss(found, window), agreement))
            self.progress(label, number + 1, len(self.ids))
        kl, loss, agreement = np.array(rows, np.float64).mean(axis=0).tolist()
        layouts = [m.layout for m in map(packed_method, harness.modules.values()) if m]
        weights = sum(each.n * each.k * (each.experts or 1) for each in layouts)
        bits = sum(map(_stored_bits, layouts)) / weights if layouts else None
        errors = dict(sorted(self._layer_errors(harness), key=lambda item: -item[1]))
        return Score(label, kl, float(np.exp(loss)), self.perplexity, agreement, bits, errors)

    def _keep(self, slot: Slot, expert: int, x: Tensor) -> None:
        rows = self.harness.array(x).reshape(-1, slot.shape[1])
        if len(rows):  # from the end: the first token's inputs are like no other's
            rows = to_numpy(rows[-max(1, TOKENS_PER_LAYER // (slot.experts or 1)) :])
            self.inputs.setdefault(slot.name, {})[expert] = rows.copy()

    def _layer_errors(self, harness: Harness) -> Iterator[tuple[str, float]]:
        backend = harness.backend
        for name, layer in harness.modules.items():
            method = packed_method(layer)
            if method is None:
                continue
            missed = total = 0.0
            name = re.sub(r"\.0\.(\w+)\.stack$", r".\1", name)  # a list's stack
            dtype = method.dtype(layer)
            for number, x in self.inputs.get(name, {}).items():
                expert = number if method.layout.experts else None
                weight = to_numpy(harness.array(backend.float_weight(self.layers[name], expert)))
                rounded = to_numpy(method.weight(layer, expert).effective())
                if rounded.shape != weight.shape:
                    raise QuantizationError(f"{name} has another shape in the reference model")
                rows, columns = _channel_factors(rounded, weight)
                scaled = backend.tensor(x / columns, harness.anchor, dtype)
                owners = None if expert is None else harness.tensor(np.full(len(x), expert))
                found = harness.array(method.multiply(layer, scaled, None, owners))
                missed += np.sum((to_numpy(found) / rows - x @ weight.T) ** 2)
                total += np.sum((x @ weight.T) ** 2)
            if total:
                yield name, float(np.sqrt(missed / total))


def _predict(harness: Harness, window: np.ndarray) -> np.ndarray:
    """Log probabilities [tokens, vocabulary]. A quantized cache is used, so its error counts."""
    with harness.backend.evaluating(harness.model):
        cached = bool(QuantizationState.of(harness.model).cache)
        logits = to_numpy(harness.logits(window[None], use_cache=cached)[0][0])
    if not np.isfinite(logits).all():
        raise QuantizationError("the model's logits hold NaN or infinity; try --dtype float32")
    logits = logits - logits.max(axis=1, keepdims=True)
    logits -= np.log(np.exp(logits).sum(axis=1, keepdims=True))
    return logits


def _loss(predictions: np.ndarray, window: np.ndarray) -> float:
    return -float(predictions[np.arange(len(window) - 1), window[1:]].mean())


def _stored_bits(layout: Layout) -> int:
    """As a checkpoint holds the layer, without the kernels' padding."""
    grid = layout.scheme.weight
    per_group = 8 * np.dtype(SCALE_CARRIERS[grid.scale]).itemsize
    if grid.zero_point:
        per_group += grid.number.bits
    rows, columns = grid.scale_shape((layout.n, layout.k))
    each = layout.n * layout.k * grid.number.bits + rows * columns * per_group
    return (layout.experts or 1) * each


def _channel_factors(rounded: np.ndarray, weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The factors on rows and columns that give `weight` the magnitudes of `rounded`.

    AWQ and SmoothQuant move such factors from layer to layer, which is no error.
    """
    found, expected = rounded * rounded, weight * weight
    rows = np.ones(len(weight), np.float32)

    def ratio(above: np.ndarray, below: np.ndarray) -> np.ndarray:
        return np.divide(above, below, out=np.ones_like(above), where=(above > 0) & (below > 0))

    for _ in range(3):
        columns = ratio(np.sum(found, axis=0), rows @ expected)
        rows = ratio(np.sum(found, axis=1), expected @ columns)
    return np.sqrt(rows / np.median(rows)), np.sqrt(columns * np.median(rows))
