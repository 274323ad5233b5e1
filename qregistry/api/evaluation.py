"""What a quantization costs: a model's outputs beside those of its float self."""

import json
import re
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import IO, Any

import numpy as np

from qregistry.backend import Slot
from qregistry.base.arrays import FLOATS, Module, Tensor, to_numpy
from qregistry.base.errors import QuantizationError, QuantizationWarning, error_context
from qregistry.calibration import Calibration
from qregistry.calibration.harness import Harness
from qregistry.calibration.options import Progress
from qregistry.calibration.text import is_text, read_text, read_texts
from qregistry.checkpoint import Checkpoint
from qregistry.config.flags import Spec
from qregistry.config.resolution import resolve
from qregistry.kernels import check_activations
from qregistry.layers.linear import packed_method
from qregistry.layout import Layout
from qregistry.loading.library import without_adapters
from qregistry.loading.state import QuantizationState
from qregistry.loading.tokenizer import load_tokenizer
from qregistry.numerics.elements import SCALE_CARRIERS
from qregistry.writing.choice import choose
from qregistry.writing.from_model import read_model

from .agreement import Agreement, outputs_of
from .loading import load
from .samples import Sample, Samples, add_answer, from_arrays, from_text, invented

TOKENS_PER_LAYER = 64  # on which each layer's own error is measured


@dataclass(frozen=True)
class Score:
    """One quantization's result. What does not apply to a model is None.

    Attributes:
        kl: The mean divergence of its predictions from the float model's, in nats.
        perplexity: Of a causal language model.
        top1_agreement: The share of predictions in which both find the same one likeliest.
        bits_per_weight: Of the quantized layers, with their scales and zero points.
        layers: Each one's relative output error on the float model's inputs, the worst first.
        cosine: Of any other model, the mean cosine of its output vectors with the float model's.
        output_error: Their distance from the float model's, relative to its length.
        bytes: The size of all its tensors, as saved.
        inputs: What it was measured on, in words.
        synthetic: Whether those were made up, so that real inputs may give other figures.
    """

    quantization: str
    kl: float | None
    perplexity: float | None
    float_perplexity: float | None
    top1_agreement: float | None
    bits_per_weight: float | None
    layers: dict[str, float]
    cosine: float | None = None
    output_error: float | None = None
    bytes: int | None = None
    float_bytes: int | None = None
    inputs: str | None = None
    synthetic: bool = False


def evaluate(
    model: str | PathLike,
    specs: Sequence[Spec],
    text: str | PathLike | None = None,
    *,
    inputs: str | PathLike | Mapping[str, np.ndarray] | None = None,
    reference: str | PathLike | None = None,
    calibration: object = None,
    activations: str = "native",
    windows: int = 8,
    length: int = 512,
    progress: Progress = lambda stage, done, total: None,
    **load_options: Any,
) -> list[Score]:
    """Score each spec against the float model. None stands for the stored one.

    Args:
        model: A folder or hub id.
        text: A file of text, JSON Lines or Parquet. Without it or `inputs`, a language model writes
            its own text, and any other gets synthetic inputs.
        inputs: Arrays by the names of the model's arguments, a row for each sample; or an .npz.
        reference: The float model, if `model` is a quantized checkpoint.
        calibration: As for `load`; never the same text.
        windows: The number of samples; those of a text have `length` tokens.
        load_options: As for `load`, but the dtype is float32 by default.
    """
    check_activations(activations)
    if text is not None and inputs is not None:
        raise QuantizationError("give --text or --inputs, not both")
    if windows < 1 or length < 2:
        raise QuantizationError("at least one window of two tokens is needed")
    if text is not None and not Path(text).expanduser().exists():
        raise QuantizationError(f"{text} cannot be read: there is no such file")
    specs = list(specs) or [None]
    reference = model if reference is None else reference
    options = None if calibration is None else Calibration.of(calibration)
    _check(model, specs, reference, options)
    given = None if inputs is None else from_arrays(inputs, windows)
    load_options.setdefault("dtype", "float32")
    load_model: Callable[..., Module] = partial(load, **load_options)
    original = load_model(reference)
    float_bytes = _stored_bytes(_source(original))
    harness = Harness(original)
    with harness.backend.evaluating(original):
        if given:
            samples = Samples(given, "the given inputs")
        elif text is not None:
            remote = load_options.get("trust_remote_code", False)
            tokenizer = load_tokenizer(original, trust_remote_code=remote)
            content = read_text(text, tokenizer)
            _refuse_calibrating_on(content, options, tokenizer)
            with error_context(text):
                items = from_text(harness, content, tokenizer, windows, length)
            samples = Samples(items, Path(text).name)
        else:  # never the text that calibration samples
            own = Calibration(seed=1 + (options.seed if options else 0), progress=progress)
            samples = invented(harness, windows, length, own)
        for item in samples.items:
            add_answer(harness, item)
    scores = []
    with tempfile.TemporaryFile() as spool:
        truth = Reference(original, samples.items, spool, progress)
        for spec in specs:
            quantized = load_model(model, spec, activations=activations, calibration=options)
            config = QuantizationState.of(quantized).config
            assert config is not None
            label = json.dumps(spec) if isinstance(spec, dict) else str(spec or config.name())
            with error_context(label):
                score = truth.score(label, quantized)
            is_stored = spec is None and config.is_quantized
            size = _stored_bytes(_source(quantized)) if is_stored else _saved_bytes(quantized)
            score = replace(score, bytes=size, float_bytes=float_bytes)
            scores.append(
                replace(score, inputs=samples.description, synthetic=samples.is_synthetic)
            )
            del quantized
    return scores


def _check(
    model: str | PathLike, specs: list[Spec], reference: str | PathLike, options: Calibration | None
) -> None:
    """Refuse what can be refused before any model is loaded."""
    checkpoint = Checkpoint.of(model)
    if checkpoint.is_diffusers:
        raise QuantizationError(
            "eval takes no diffusion models; compare the pictures that they make"
        )
    if Checkpoint.of(reference).quantization_block():
        raise QuantizationError(f"{reference} is quantized; name its float model with --reference")
    if checkpoint.quantization_block() and options is not None:
        raise QuantizationError(f"calibration starts from a float model, and {model} is not one")
    if any(resolve(spec, model) is None for spec in specs):
        raise QuantizationError(f"{model} is a float model; say how to quantize it with -q")


def _refuse_calibrating_on(content: str, options: Calibration | None, tokenizer: Any) -> None:
    data = options and options.data
    if isinstance(data, str | PathLike):
        data = [] if data in ("self", "quick") else [Path(data)]
    if isinstance(data, list | tuple) and is_text(data) and content in read_texts(data, tokenizer):
        raise QuantizationError(
            "calibrating on the evaluation text would flatter the result; use self or another file"
        )


def _source(model: Module) -> Checkpoint:
    state = QuantizationState.of(model)
    return Checkpoint.of(state.folder, variant=state.variant)


def _stored_bytes(checkpoint: Checkpoint) -> int:
    return sum(header.nbytes for header in checkpoint.tensors.values())


def _saved_bytes(model: Module) -> int | None:
    """In the default format, with what stays float in the source's types; None if none holds it."""
    source = _source(model)
    with (
        suppress(QuantizationError),
        warnings.catch_warnings(action="ignore", category=QuantizationWarning),
    ):
        contents = read_model(model)
        for name, tensor in contents.tensors.items():
            if tensor.dtype in FLOATS:
                stored = source.tensors.get(name)
                dtype = stored.wide_dtype if stored else source.dtype
                contents.tensors[name] = tensor._replace(dtype=dtype)
        draft = choose(contents, None)
        return sum(header.nbytes for item in draft.items for header in item.headers)
    return None


class Reference:
    """A float model's outputs, and its layers' weights and inputs. It uses the model up.

    The outputs wait in the file `spool`: one window's can take hundreds of megabytes.
    """

    def __init__(
        self, model: Module, samples: Sequence[Sample], spool: IO[bytes], progress: Progress
    ) -> None:
        self.harness = harness = Harness(model)
        self.samples = samples
        self.spool = spool
        self.progress = progress
        self.inputs: dict[str, dict[int, np.ndarray]] = {}
        with without_adapters(model) as base:  # the names are then those of the weights
            bare = Harness(base)
            found = harness.backend.slots(base)
            slots = [slot for slot in found if slot.kind != "embedding" and not slot.obstacle]
            taps = [tap for slot in slots for tap in bare.taps(slot, partial(self._keep, slot))]
        for number, item in enumerate(samples):
            with bare.wrapped(taps if number == 0 else []):
                np.save(spool, outputs_of(harness, item).values)
            progress("float", number + 1, len(samples))
        self.layers = {slot.name: slot.open() for slot in slots}
        harness.backend.move(harness.model, harness.backend.on_device("cpu"))

    def score(self, label: str, model: Module) -> Score:
        self.spool.seek(0)
        harness = Harness(model)
        agreement = Agreement()
        for number, item in enumerate(self.samples):
            agreement.add(outputs_of(harness, item), np.load(self.spool))
            self.progress(label, number + 1, len(self.samples))
        with without_adapters(model) as base:
            harness = Harness(base)
            layouts = [m.layout for m in map(packed_method, harness.modules.values()) if m]
            errors = dict(sorted(self._layer_errors(harness), key=lambda item: -item[1]))
        weights = sum(each.n * each.k * (each.experts or 1) for each in layouts)
        return Score(
            label,
            kl=agreement.mean("kl"),
            perplexity=agreement.perplexity("loss"),
            float_perplexity=agreement.perplexity("float_loss"),
            top1_agreement=agreement.mean("top1"),
            bits_per_weight=sum(map(_stored_bits, layouts)) / weights if layouts else None,
            layers=errors,
            cosine=agreement.cosine(),
            output_error=agreement.error(),
        )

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
