"""Which layers are timed, beside which others, and whether each result is right."""

import copy
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from qregistry.backend import TimedLayer, backend_of
from qregistry.base.arrays import FLOATS, Array, Tensor, cast, to_numpy
from qregistry.base.errors import QuantizationError
from qregistry.checkpoint import Checkpoint
from qregistry.config.flags import Spec
from qregistry.config.resolution import resolve
from qregistry.kernels import problem_for
from qregistry.layers.linear import PackedLinearMethod, quantize_layer
from qregistry.loading import Plan
from qregistry.naming.names import ORDINARY
from qregistry.numerics.scheme import Scheme, Shape

from .peers import error_of, onnxruntime
from .testbed import Testbed
from .timing import cold_copies, time_calls

FLOAT = "float"
ROUNDING = 0.01  # the error that 16-bit arithmetic may leave
CHECKED_ROWS = 16
DEFAULT_SHAPES = {
    "cpu": [(4096, 4096)],
    "cuda": [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)],  # Llama-3-8B, fused
}


@dataclass(frozen=True)
class Case:
    """`count` layers of one shape, and the schemes to time on it by their labels."""

    shape: Shape
    schemes: Mapping[str, Scheme]
    count: int = 1


def cases_for(
    model: str | None, specs: Sequence[Spec], shapes: Sequence[Shape], device: str
) -> list[Case]:
    """The given shapes, or else a model's. Without specs: the model's own scheme, or `wint4`."""
    stored: dict[str, Scheme | None] = {}
    layers = [("layers.1.mlp.up_proj", shape) for shape in shapes or DEFAULT_SHAPES[device]]
    if model is not None:
        checkpoint = Checkpoint.of(model)
        own = resolve(None, checkpoint)
        entries = [e for e in Plan(checkpoint, own).entries.values() if e.layer.kind in ORDINARY]
        layers = [(entry.name, entry.shape) for entry in entries] or _from_config(checkpoint)
        if own and not specs:
            stored = {name: own.scheme_for(name, shape) for name, shape in layers}
            stored |= {entry.name: entry.scheme for entry in entries}
    if not specs and not any(stored.values()):
        specs = ["wint4"]
    configs = {str(spec): resolve(spec) for spec in specs}
    alike: Counter[tuple] = Counter()
    for name, shape in layers:
        schemes = {spec: c and c.scheme_for(name, shape) for spec, c in configs.items()}
        schemes["stored"] = stored.get(name)
        alike[shape, tuple((label, scheme) for label, scheme in schemes.items() if scheme)] += 1
    cases = [Case(shape, dict(schemes), n) for (shape, schemes), n in alike.items() if schemes]
    for spec in configs:
        if not any(spec in case.schemes for case in cases):
            raise QuantizationError(f"{spec} quantizes none of these layers; choose another method")
    return cases


def _from_config(checkpoint: Checkpoint) -> list[tuple[str, Shape]]:
    keys = "hidden_size", "intermediate_size", "num_attention_heads"
    hidden, inner, heads = sizes = [checkpoint.setting(key) for key in keys]
    if not all(isinstance(size, int) and size > 0 for size in sizes):
        raise QuantizationError(
            f"the model has no tensors, and its config lacks one of {', '.join(keys)}; pass --shape"
        )
    size = checkpoint.setting("head_dim") or hidden // heads
    groups = checkpoint.setting("num_key_value_heads") or heads
    return [
        ("layers.1.self_attn.qkv_proj", ((heads + 2 * groups) * size, hidden)),
        ("layers.1.self_attn.o_proj", (hidden, heads * size)),
        ("layers.1.mlp.gate_up_proj", (2 * inner, hidden)),
        ("layers.1.mlp.down_proj", (hidden, inner)),
    ]


def measure(
    testbed: Testbed,
    case: Case,
    rows: Sequence[int],
    activations: str = "auto",
    peers: tuple[str, ...] = ("",),
) -> Iterator[dict[str, Any]]:
    """A record for each layer and number of rows. `peers` are beginnings of their names.

    A record has `us`, or else the `problem` for which there is no time: a wrong result, or a peer's
    own refusal. `error` is the relative distance from the unquantized result.
    """
    n, k = case.shape
    with testbed.inference():
        weight = testbed.random(n, k) / math.sqrt(k)
        timed_layers = _timed_layers(testbed, weight, case, activations, peers)
        layers: dict[str, list] = {}
        for m in rows:
            x = testbed.random(m, k)
            calls, records = {}, {}
            for name, each in timed_layers.items():
                own = name == FLOAT or name in case.schemes
                record = {"shape": [n, k], "count": case.count, "rows": m, "name": name}
                records[name] = record | {"peer": not own, "bytes": each.nbytes}
                try:
                    if name not in layers:
                        copies = cold_copies(testbed, each.nbytes)
                        layers[name] = [each.build() for _ in range(copies)]
                    inputs = each.as_input(x)
                    records[name] |= _check(each, layers[name][-1](inputs), x, weight)
                except Exception as error:  # peers refuse shapes and devices in many ways
                    if own:
                        raise
                    records[name]["problem"] = f"refused: {str(error).strip():.80}".splitlines()[0]
                if "problem" not in records[name]:
                    calls[name] = [partial(layer, inputs) for layer in layers[name]]
            times = time_calls(testbed, calls)
            yield from (record | times.get(name, {}) for name, record in records.items())


def distance(found: Array | Tensor, expected: Array | Tensor) -> float:
    """The relative error, for arrays or any framework's tensors."""
    found, expected = (to_numpy(_as_array(each)) for each in (found, expected))
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))


def _as_array(values: Any) -> Array:
    is_tensor = hasattr(values, "data_ptr")  # CuPy's arrays are neither numpy's nor tensors
    return cast(backend_of(values).array(values) if is_tensor else values, "float32")


def _check(layer: TimedLayer, y: Array | Tensor, x: Array, weight: Array) -> dict[str, Any]:
    rows = np.linspace(0, len(x) - 1, min(len(x), CHECKED_ROWS)).astype(int).tolist()
    y = _as_array(y)[rows]
    x = x[rows]
    error = distance(y, x @ weight.T)
    own = error if layer.weight is None else distance(y, x @ layer.weight.T)
    if own <= layer.tolerance:
        return {"error": error}
    return {"problem": f"wrong: off by {own:.2g}, where {layer.tolerance:.2g} is allowed"}


def _timed_layers(
    testbed: Testbed, weight: Array, case: Case, activations: str, peers: tuple[str, ...]
) -> dict[str, TimedLayer]:
    found = [_float_layer(testbed, weight, FLOAT)]
    found += [_quantized(testbed, weight, *each, activations) for each in case.schemes.items()]
    for scheme in case.schemes.values():
        found += [each for each in _peers(testbed, weight, scheme) if each.name.startswith(peers)]
    return {each.name: each for each in found}


def _float_layer(testbed: Testbed, weight: Array, name: str) -> TimedLayer:
    nbytes = math.prod(weight.shape) * FLOATS[testbed.dtype].itemsize
    return TimedLayer(name, partial(testbed.linear, weight), nbytes, ROUNDING, testbed.tensor)


def _peers(testbed: Testbed, weight: Array, scheme: Scheme) -> Iterator[TimedLayer]:
    if not testbed.on_cpu:
        yield from testbed.backend.peers(weight, scheme, testbed.like)
        return
    usual = Testbed(device="cpu")  # any backend can run beside torch, whose matmul is threaded
    yield from usual.backend.peers(weight, scheme, usual.like)
    if (usual.backend, usual.dtype) != (testbed.backend, testbed.dtype):
        yield _float_layer(usual, weight, f"{usual.backend.name} {usual.dtype}")
    yield from onnxruntime(weight, scheme)


def _quantized(
    testbed: Testbed, weight: Array, label: str, scheme: Scheme, activations: str
) -> TimedLayer:
    """The layer that `qregistry.quantize` would make."""
    layer = testbed.linear(weight)
    method = PackedLinearMethod(scheme, testbed.backend, activations)
    quantize_layer(layer, method, testbed.backend)
    spec = problem_for(method.layout, testbed.device, testbed.dtype, activations)
    grid = scheme.input if spec.quantize_inputs else None
    return TimedLayer(
        label,
        partial(copy.deepcopy, layer),
        method.layout.nbytes,
        ROUNDING + (error_of(grid) if grid else 0),
        testbed.tensor,
        method.weight(layer).effective(),
    )
