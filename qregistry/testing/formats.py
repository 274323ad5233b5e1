"""A conformance check for formats, a plugin's or our own."""

import copy
import json
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from safetensors.numpy import save_file

from qregistry.api import conversion
from qregistry.base.errors import QuantizationError
from qregistry.checkpoint import Checkpoint
from qregistry.config.flags import Spec
from qregistry.config.resolution import resolve
from qregistry.formats import get_format
from qregistry.loading import Plan
from qregistry.writing.destination import Destination
from qregistry.writing.output import write

SHAPES = {"self_attn.o_proj": (256, 256), "mlp.up_proj": (384, 256), "mlp.down_proj": (256, 384)}


def check_format(
    name: str,
    quantization: Spec = None,
    model: str | PathLike | None = None,
    expected: Mapping[str, np.ndarray] | None = None,
) -> None:
    """Raise AssertionError if a format misreads a checkpoint, or accepts a damaged one.

    Args:
        quantization: A method whose weights the format holds. They are written and read back.
        model: The float model to quantize, by default a small one; or, with `expected`, a
            checkpoint from the format's own producer.
        expected: Its float weights as [out, in], by module, from the producer's own decoder.
    """
    if bool(quantization) == bool(expected):
        raise QuantizationError("pass either a quantization, or a model and its expected weights")
    with TemporaryDirectory() as scratch:
        if not expected:
            source = model or _float_model(Path(scratch))
            model = Path(scratch, "quantized")
            to = Destination.at(model)
            draft = conversion.quantized(str(source), to, name, quantization, "cpu")
            write(draft, to)
            expected = {key: m.read().effective() for key, m in draft.contents.matrices.items()}
        _check_reading(name, Checkpoint.of(model), expected)


def _check_reading(name: str, checkpoint: Checkpoint, expected: Mapping[str, np.ndarray]) -> None:
    format = get_format(name)
    plan = _plan(checkpoint)
    for layer, weight in expected.items():
        assert layer in plan.entries and plan.entries[layer].format, f"{layer} is not recognized"
        error = abs(plan.entries[layer].weight().effective() - weight).max() / abs(weight).max()
        assert error < 2**-10, f"{layer} is read with an error of {error:.2g}"  # float16 scales

    first = plan.entries[next(iter(expected))]
    tensors = first.module.tensors
    assert first.format and first.scheme
    assert tensors.keys() & format.markers, f"none of {list(tensors)} is among its markers"
    for stored in first.format.tensors(first.scheme, first.shape):
        if (suffix := stored.find(tensors)) and not stored.optional:
            damaged = copy.copy(checkpoint)
            damaged.tensors = dict(checkpoint.tensors)
            del damaged.tensors[tensors[suffix].name]
            assert not _holds(damaged, first.name), f"a layer without its {suffix} is accepted"

    if checkpoint.side_block():
        alone = copy.copy(checkpoint)
        alone.config = {**checkpoint.config, "quantization_config": None}
        assert _plan(alone).entries[first.name].scheme == first.scheme, "its side file disagrees"


def _plan(checkpoint: Checkpoint) -> Plan:
    return Plan(checkpoint, resolve(None, checkpoint))


def _holds(checkpoint: Checkpoint, layer: str) -> bool:
    try:
        return layer in _plan(checkpoint).entries
    except QuantizationError:
        return False


def _float_model(scratch: Path) -> Path:
    rng = np.random.default_rng(0)
    shapes = {f"model.layers.0.{leaf}": shape for leaf, shape in SHAPES.items()}
    tensors = {f"{key}.weight": rng.standard_normal(shapes[key], np.float32) for key in shapes}
    folder = scratch / "float"
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"hidden_size": 256}))
    return folder
