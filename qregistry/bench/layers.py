"""Which layers are timed, who competes, and whether each result is right."""

import copy
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from qregistry.backend import backend_of
from qregistry.base.arrays import Array, cast, to_numpy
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
from .timing import Contestant, Stage, race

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
    specs = specs or ["wint4"] * (not any(stored.values()))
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
    stage: Stage,
    case: Case,
    rows: Sequence[int],
    activations: str = "auto",
    peers: tuple[str, ...] = ("",),
) -> Iterator[dict[str, Any]]:
    """A record for each contestant and number of rows. `peers` are beginnings of their names.

    A record has `us`, or else the `problem` for which there is no time: a wrong result, or a peer's
    own refusal. `error` is the relative distance from the unquantized product.
    """
    n, k = case.shape
    with stage.inference():
        weight = stage.random(n, k) / math.sqrt(k)
        contestants = _contestants(stage, weight, case, activations, peers)
        layers: dict[str, list] = {}
        for m in rows:
            x, calls, records = stage.random(m, k), {}, {}
            for name, each in contestants.items():
                own = name == FLOAT or name in case.schemes
                record = {"shape": [n, k], "count": case.count, "rows": m, "name": name}
                records[name] = record | {"peer": not own, "bytes": each.nbytes}
                try:
                    if name not in layers:
                        layers[name] = [each.build() for _ in range(stage.copies(each.nbytes))]
                    inputs = each.take(x)
                    records[name] |= _check(each, layers[name][-1](inputs), x, weight)
                except Exception as error:  # peers refuse shapes and devices in many ways
                    if own:
                        raise
                    records[name]["problem"] = f"refused: {str(error).strip():.80}".splitlines()[0]
                if "problem" not in records[name]:
                    calls[name] = [partial(layer, inputs) for layer in layers[name]]
            times = race(stage, calls)
            yield from (record | times.get(name, {}) for name, record in records.items())


def distance(found: Any, expected: Any) -> float:
    """The relative error, for arrays or any framework's tensors."""
    found, expected = (to_numpy(_as_array(each)) for each in (found, expected))
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))


def _as_array(values: Any) -> Array:
    is_tensor = hasattr(values, "data_ptr")
    return cast(backend_of(values).array(values) if is_tensor else values, "float32")


def _check(contestant: Contestant, y: Any, x: Array, weight: Array) -> dict[str, Any]:
    rows = np.linspace(0, len(x) - 1, min(len(x), CHECKED_ROWS)).astype(int).tolist()
    y, x = _as_array(y)[rows], x[rows]
    error = distance(y, x @ weight.T)
    own = error if contestant.weight is None else distance(y, x @ contestant.weight.T)
    if own <= contestant.tolerance:
        return {"error": error}
    return {"problem": f"wrong: off by {own:.2g}, where {contestant.tolerance:.2g} is allowed"}


def _contestants(
    stage: Stage, weight: Array, case: Case, activations: str, peers: tuple[str, ...]
) -> dict[str, Contestant]:
    nbytes = math.prod(case.shape) * (4 if stage.dtype == "float32" else 2)
    found = [Contestant(FLOAT, partial(stage.linear, weight), nbytes, ROUNDING, stage.tensor)]
    found += [_quantized(stage, weight, *each, activations) for each in case.schemes.items()]
    for scheme in case.schemes.values():
        others = list(stage.peers(weight, scheme))
        if stage.device.type == "cpu":
            others += onnxruntime(weight, scheme)
        found += [each for each in others if each.name.startswith(peers)]
    return {each.name: each for each in found}


def _quantized(
    stage: Stage, weight: Array, label: str, scheme: Scheme, activations: str
) -> Contestant:
    """The layer that `qregistry.quantize` would make."""
    layer, method = stage.linear(weight), PackedLinearMethod(scheme, stage.backend, activations)
    quantize_layer(layer, method, stage.backend)
    problem = problem_for(method.layout, stage.device, stage.dtype, activations)
    grid = scheme.input if problem.quantize_inputs else None
    return Contestant(
        label,
        partial(copy.deepcopy, layer),
        method.layout.nbytes,
        ROUNDING + (error_of(grid) if grid else 0),
        stage.tensor,
        method.weight(layer).effective(),
    )
