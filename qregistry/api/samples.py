"""The inputs on which a model is evaluated: the user's, the model's own, or synthetic ones."""

import zipfile
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from qregistry.base.arrays import Module, float_name, to_numpy
from qregistry.base.errors import QuantizationError
from qregistry.calibration import Calibration
from qregistry.calibration.data import sample
from qregistry.calibration.harness import Harness
from qregistry.calibration.text import tokenize
from qregistry.loading.state import QuantizationState

from . import synthetic

ANSWER_TOKENS = 32  # that a model with a decoder writes for each sample

Sample = dict[str, np.ndarray]  # the arguments of one forward pass, with a batch of one


class Samples(NamedTuple):
    items: list[Sample]
    description: str
    is_synthetic: bool = False


def is_language_model(harness: Harness) -> bool:
    """Whether it is a causal one, which predicts each next token of its input."""
    generates = hasattr(harness.model, "generate") and "input_ids" in harness.parameters
    return generates and not harness.setting("is_encoder_decoder")


def first_windows(model: Module, ids: np.ndarray, count: int, length: int) -> list[Sample]:
    """`count` windows of `length` tokens, or as many as the text and the model allow."""
    length = min(len(ids), _longest(Harness(model), length))
    if length < 2 or count < 1:
        raise QuantizationError("at least one window of two tokens is needed")
    count = min(count, len(ids) // length)
    return [{"input_ids": row} for row in ids[: count * length].reshape(count, 1, length)]


def from_text(harness: Harness, text: str, tokenizer: Any, count: int, length: int) -> list[Sample]:
    if "input_ids" not in harness.parameters:
        raise QuantizationError(
            f"a {type(harness.model).__name__} takes no text; leave out --text, or give --inputs"
        )
    text = text[: 32 * count * length]  # characters; tokenizing a whole corpus would take long
    if is_language_model(harness):
        return first_windows(harness.model, tokenize(text, tokenizer), count, length)
    # An encoder expects its special tokens, such as [CLS] and [SEP], around every window.
    length = min(_longest(harness, length), tokenizer.model_max_length)
    rows = tokenizer(text, truncation=True, max_length=length, return_overflowing_tokens=True)
    if not text.strip():
        raise QuantizationError("it is empty")
    return [{"input_ids": np.array([row], np.int64)} for row in rows["input_ids"][:count]]


def from_arrays(given: str | PathLike | Mapping[str, np.ndarray], count: int) -> list[Sample]:
    """Arrays by the names of the model's arguments, or an .npz file of them. A row is a sample."""
    if not isinstance(given, Mapping):
        try:
            with Path(given).expanduser().open("rb") as stream:
                given = dict(np.lib.npyio.NpzFile(stream))
        except (OSError, ValueError, zipfile.BadZipFile) as error:
            raise QuantizationError(f"{given} cannot be read as .npz: {error}") from error
    arrays = {name: np.asarray(array) for name, array in given.items()}
    sizes = {array.shape[:1] for array in arrays.values()}
    are_numbers = all(array.dtype.kind in "biuf" for array in arrays.values())
    if not are_numbers or len(sizes) != 1 or sizes & {(), (0,)}:
        shapes = {name: list(array.shape) for name, array in arrays.items()}
        raise QuantizationError(
            f"inputs are arrays of numbers with a row for each sample: {shapes}"
        )
    rows = range(min(count, sizes.pop()[0]))
    return [{name: array[row : row + 1] for name, array in arrays.items()} for row in rows]


def invented(harness: Harness, count: int, length: int, options: Calibration) -> Samples:
    """A language model writes its own text. Any other gets synthetic inputs."""
    length = _longest(harness, length)
    if is_language_model(harness):
        ids = sample(harness, count, length, options)
        return Samples([{"input_ids": row} for row in ids[:, None]], "the float model's own text")
    rng = np.random.default_rng(options.seed)
    folder = QuantizationState.of(harness.model).folder or Path()
    items: list[Sample] = [{} for _ in range(count)]
    kinds = []
    if "input_ids" in harness.parameters:
        kinds.append("random tokens")
        length = min(length, 128)  # longer noise tells no more
        for item in items:
            item["input_ids"] = rng.integers(harness.setting("vocab_size"), size=(1, length))
    if "pixel_values" in harness.parameters:
        kinds.append("pictures")
        for item in items:
            item["pixel_values"] = synthetic.picture(harness, folder, rng)
    if harness.parameters.keys() & {"input_values", "input_features"}:
        kinds.append("sounds")
        extractor = synthetic.feature_extractor(folder)
        for item in items:
            item.update(harness.accepted(**synthetic.sound(extractor, rng)))
    if not kinds:
        raise QuantizationError(
            f"a {type(harness.model).__name__} takes no tokens, pictures or sounds; give --inputs"
        )
    return Samples(items, f"synthetic inputs ({', '.join(kinds)})", is_synthetic=True)


def add_answer(harness: Harness, item: Sample) -> None:
    """Give a model's decoder what the float model itself writes, so that both read the same."""
    takes_answer = (
        harness.setting("is_encoder_decoder") and "decoder_input_ids" in harness.parameters
    )
    if not takes_answer or "decoder_input_ids" in item:
        return
    if not hasattr(harness.model, "generate"):
        rng = np.random.default_rng(0)
        item["decoder_input_ids"] = rng.integers(
            harness.setting("vocab_size"), size=(1, ANSWER_TOKENS)
        )
        return
    greedy = {"do_sample": False, "num_beams": 1, "return_dict_in_generate": True}
    try:
        answer = harness.model.generate(
            **tensors(harness, item), **greedy, max_new_tokens=ANSWER_TOKENS
        )
    except Exception as error:
        name = type(harness.model).__name__
        raise QuantizationError(f"{name} does not run on these inputs: {error}") from error
    item["decoder_input_ids"] = to_numpy(harness.backend.array(answer["sequences"]))


def tensors(harness: Harness, item: Sample) -> dict[str, object]:
    """Floats take the model's type."""
    backend = harness.backend
    dtype = float_name(getattr(harness.model, "dtype", None))
    return {
        name: backend.tensor(array, harness.anchor, dtype if array.dtype.kind == "f" else None)
        for name, array in item.items()
    }


def _longest(harness: Harness, length: int) -> int:
    return min(length, harness.setting("max_position_embeddings") or length)
