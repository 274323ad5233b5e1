"""How far a quantized model's outputs agree with the float model's."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from qregistry.base.arrays import to_numpy
from qregistry.base.errors import QuantizationError
from qregistry.calibration.harness import Harness
from qregistry.loading.state import QuantizationState

from .samples import Sample, is_language_model, tensors

# The first of these that a model gives is compared, or else its first output.
_LOGITS = ("logits", "start_logits")
_VECTORS = ("image_embeds", "text_embeds", "last_hidden_state")


class Outputs(NamedTuple):
    """Of one sample.

    Attributes:
        values: [rows, width], such as a row for each token.
        are_logits: Each row scores classes or tokens.
        next_tokens: What a causal language model's rows predict, but for the last.
    """

    values: np.ndarray
    are_logits: bool
    next_tokens: np.ndarray | None


def outputs_of(harness: Harness, item: Sample) -> Outputs:
    """A quantized cache is used, so its error counts."""
    with harness.backend.evaluating(harness.model):
        cached = bool(QuantizationState.of(harness.model).cache)
        output = harness.call(tensors(harness, item), return_dict=True, use_cache=cached)
    given = output if isinstance(output, Mapping) else {}
    found = {name: each for name, each in given.items() if harness.backend.is_tensor(each)}
    name = next((name for name in (*_LOGITS, *_VECTORS, *found) if name in found), None)
    if name is None:
        raise QuantizationError(f"a {type(harness.model).__name__} gives no tensor to compare")
    values = to_numpy(harness.array(found[name]))
    if not np.isfinite(values).all():
        raise QuantizationError("the model's outputs hold NaN or infinity; try --dtype float32")
    if values.ndim == 4:  # a map of features or classes, [batch, channels, height, width]
        values = np.moveaxis(values, 1, -1)
    values = values.reshape(-1, values.shape[-1])
    next_tokens = item["input_ids"][0, 1:] if is_language_model(harness) else None
    return Outputs(values, name in _LOGITS and values.shape[1] > 1, next_tokens)


class Agreement:
    """Gathers measures, a number for each row, sample by sample."""

    def __init__(self) -> None:
        self.rows: dict[str, list[np.ndarray]] = defaultdict(list)

    def add(self, outputs: Outputs, expected: np.ndarray) -> None:
        found = outputs.values
        if found.shape != expected.shape:
            raise QuantizationError("its outputs have another shape than the reference model's")
        if outputs.next_tokens is None:
            self._add_vectors(found.astype(np.float64), expected.astype(np.float64))
        if outputs.are_logits:
            self._add_predictions(_log_softmax(found), _log_softmax(expected), outputs.next_tokens)

    def mean(self, measure: str) -> float | None:
        return float(self._all(measure).mean()) if measure in self.rows else None

    def perplexity(self, measure: str) -> float | None:
        loss = self.mean(measure)
        return None if loss is None else float(np.exp(loss))

    def cosine(self) -> float | None:
        """The scores of a model that gives one number count as one vector, over all samples."""
        if "scores" not in self.rows:
            return self.mean("cosine")
        found, expected = self._all("scores").T
        return float(_cosines(found[None], expected[None])[0])

    def error(self) -> float | None:
        if "missed" not in self.rows:
            return None
        return float(np.sqrt(self._all("missed").sum() / (self._all("energy").sum() or 1)))

    def _add_vectors(self, found: np.ndarray, expected: np.ndarray) -> None:
        self.rows["missed"].append(np.square(found - expected).sum(axis=1))
        self.rows["energy"].append(np.square(expected).sum(axis=1))
        if found.shape[1] == 1:
            self.rows["scores"].append(np.hstack([found, expected]))
        else:
            self.rows["cosine"].append(_cosines(found, expected))

    def _add_predictions(
        self, found: np.ndarray, expected: np.ndarray, next_tokens: np.ndarray | None
    ) -> None:
        self.rows["kl"].append(np.einsum("tv,tv->t", np.exp(expected), expected - found))
        self.rows["top1"].append(found.argmax(axis=1) == expected.argmax(axis=1))
        if next_tokens is not None:
            right = np.arange(len(next_tokens)), next_tokens
            self.rows["loss"].append(-found[right])
            self.rows["float_loss"].append(-expected[right])

    def _all(self, measure: str) -> np.ndarray:
        return np.concatenate(self.rows[measure], dtype=np.float64)


def _cosines(found: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Of each row. Two rows of zeros agree."""
    lengths = np.linalg.norm(found, axis=1) * np.linalg.norm(expected, axis=1)
    equal = (found == expected).all(axis=1).astype(np.float64)
    return np.divide((found * expected).sum(axis=1), lengths, out=equal, where=lengths > 0)


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    logits = logits - logits.max(axis=1, keepdims=True)
    logits -= np.log(np.exp(logits).sum(axis=1, keepdims=True))
    return logits
