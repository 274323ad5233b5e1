"""The kernels, on the framework's own tensors and stream, against plain arrays on the host."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache

import numpy as np

from qregistry.api.models import quantize
from qregistry.base.arrays import Array, Tensor, asarray_like, to_numpy
from qregistry.bench import Stage
from qregistry.config.resolution import resolve
from qregistry.kernels import matmul_for, problem_for
from qregistry.kernels.cache import reference as cache_kernels
from qregistry.kernels.cache.codec import CacheCodec, dynamic_table
from qregistry.kernels.cache.store import Tokens
from qregistry.kernels.dispatch import KernelFailure, compare, rechecking
from qregistry.kernels.matmul.reference import Buffers, MatmulKernel, MatmulSpec
from qregistry.kernels.quantizing import loops_for
from qregistry.layers.stacking import pack_stack
from qregistry.layout import Layout
from qregistry.numerics.quantizers import quantize_weight
from qregistry.numerics.quantizers.gptq import Compensator
from qregistry.numerics.scheme import CacheScheme, CacheType, Scheme
from qregistry.training import read_recipe
from qregistry.training.matmuls import LinearMatmuls

from .checks import Found, Unavailable
from .setup import random_model, refusal

SHAPE = 1024, 1024
EXPERTS, EXPERTS_PER_TOKEN = 8, 2
HEADS, QUERIES_PER_HEAD, HEAD_SIZE, CACHED_TOKENS = 2, 4, 128, 300
TRAINING_ROWS = 160
MODEL = {
    "hidden_size": 1024,
    "intermediate_size": 2048,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "vocab_size": 1024,
}
TOLERANCE = 0.03  # of a row's length: 16-bit rounding, and inputs that round to another code
FALLBACKS = "plain", "dequantize", "reference"


def matmul(stage: Stage, method: str, rows: int, experts: int = 0) -> Found:
    spec, buffers = _weight(stage, method, experts)
    n, k = SHAPE
    x = stage.tensor(stage.random(rows, k))
    bias = stage.tensor(stage.random(experts, n) if experts else stage.random(n))
    owners = None
    if experts:
        numbers = np.random.default_rng(0).integers(0, experts, rows * EXPERTS_PER_TOKEN, np.int32)
        owners = stage.backend.tensor(numbers, stage.like)
    host_owners = None if owners is None else owners.cpu()
    expected = MatmulKernel(spec, stage.backend)(
        x.cpu(), _on_host(buffers), bias.cpu(), host_owners
    )
    with _fast_kernels(stage) as found:
        y = matmul_for(spec, stage.backend, stage.like)(x, buffers, bias, owners)
        _compare(stage, [y], [expected])
    return found


def input_gradient(stage: Stage, method: str) -> Found:
    spec, buffers = _weight(stage, method, 0)
    dy = stage.tensor(stage.random(TRAINING_ROWS, SHAPE[0]))
    expected = MatmulKernel(spec, stage.backend).input_gradient(dy.cpu(), _on_host(buffers))
    with _fast_kernels(stage) as found:
        dx = matmul_for(spec, stage.backend, stage.like).input_gradient(dy, buffers)
        _compare(stage, [dx], [expected])
    return found


def kv_cache(stage: Stage, kind: CacheType) -> Found:
    """Appending, reading and attending."""
    scheme = CacheScheme(kind)
    codec = CacheCodec(scheme, HEAD_SIZE, 1 + scheme.zero_point)
    spec = cache_kernels.CacheSpec((codec, codec), QUERIES_PER_HEAD, stage.device, stage.dtype)
    floats = np.random.default_rng(0).normal(size=(2, 1, HEADS, CACHED_TOKENS, HEAD_SIZE))
    tables = tuple(dynamic_table(side[0]) for side in floats)
    keys, values = (stage.tensor(side.astype(np.float32)) for side in floats)
    query = stage.tensor(stage.random(1, HEADS * QUERIES_PER_HEAD, 1, HEAD_SIZE))

    def run(kernel: cache_kernels.CacheKernel, keys: Tensor, values: Tensor, query: Tensor) -> list:
        tokens = Tokens.empty(kernel, tables, keys).extended(keys, values)
        # One value that rounds the other way is much of a token's error, so heads count whole.
        read = kernel.read(tokens, tokens.keys).reshape([HEADS, -1])
        return [read, kernel.attend(tokens, query, None, HEAD_SIZE**-0.5)]

    plain = cache_kernels.CacheKernel(spec, stage.backend, keys.cpu())
    expected = run(plain, keys.cpu(), values.cpu(), query.cpu())
    with _fast_kernels(stage) as found:
        kernel = cache_kernels.kernel_for(spec, stage.backend, keys)
        _compare(stage, run(kernel, keys, values, query), expected)
    return found


def decoding(stage: Stage) -> Found:
    if not stage.has_fused_step:
        raise Unavailable(f"the {stage.backend.name} backend has no fused step")
    if reason := refusal(stage):
        raise Unavailable(reason)
    model = quantize(random_model(stage, MODEL), "wint4")
    with _fast_kernels(stage) as found:
        stage.check_step(model)
    step = "fused step" if stage.device.type == "cpu" else "fused step in a CUDA graph"
    return {"kernels": [step, *found["kernels"]]}


def training(stage: Stage, recipe: str) -> Found:
    """The three products of a trainable layer."""
    _need_gpu(stage)
    params, (n, k) = read_recipe(recipe), SHAPE
    assert params is not None
    shapes = (TRAINING_ROWS, k), (n, k), (TRAINING_ROWS, n)
    # Values of few bits, whose transforms are exact in any order, and so round alike everywhere.
    tensors = [stage.tensor((stage.random(*shape) * 8 // 1) / 8) for shape in shapes]

    def run(x: Tensor, weight: Tensor, dy: Tensor) -> list[Tensor]:
        products = LinearMatmuls(params, stage.backend, SHAPE, False, (0,))
        call = products.call(x, weight, True, True)
        y, saved = products.forward(call, x, weight, None)
        return [y, *products.backward(call, dy, saved)]

    expected = run(*(tensor.cpu() for tensor in tensors))
    with _fast_kernels(stage) as found:
        _compare(stage, run(*tensors), expected)
    return found


def scale_search(stage: Stage, method: str) -> Found:
    _need_gpu(stage)
    weight, scheme = stage.random(*SHAPE), _scheme(method)
    expected = quantize_weight(to_numpy(weight), scheme).values()
    with _fast_kernels(stage) as found:
        values = quantize_weight(weight, scheme, loops=loops_for(weight)).values()
        compare("weights", to_numpy(values), expected, TOLERANCE)
    return found


def gptq(stage: Stage, method: str) -> Found:
    """One near tie changes the rest of a row, so the outputs' error is compared, not the codes."""
    _need_gpu(stage)
    weight, scheme, k = stage.random(*SHAPE), _scheme(method), SHAPE[1]
    x = to_numpy(stage.random(2 * k, k)).cumsum(axis=1)  # neighbours are much alike
    moments = x.T @ x / len(x) + np.eye(k, dtype=np.float32)

    def error(values: Array) -> np.ndarray:
        return np.linalg.norm(x @ (to_numpy(values) - to_numpy(weight)).T).reshape(1, 1)

    expected = error(Compensator(moments)(to_numpy(weight), scheme).values())
    with _fast_kernels(stage) as found:
        compensate = Compensator(asarray_like(weight, moments), loops_for(weight))
        compare("errors", error(compensate(weight, scheme).values()), expected, TOLERANCE)
    return found


@contextmanager
def _fast_kernels(stage: Stage) -> Iterator[Found]:
    """Check afresh each kernel that is used inside, and name them. Any fallback is no pass."""
    found: Found = {}
    with rechecking() as verdicts:
        yield found
    if reason := refusal(stage):
        raise Unavailable(reason)
    for verdict in verdicts:
        if verdict.reason:
            raise KernelFailure(f"the {verdict.kernel} kernel failed: {verdict.reason}")
    found["kernels"] = list(dict.fromkeys(verdict.kernel for verdict in verdicts))
    if not verdicts or any(name in FALLBACKS for name in found["kernels"]):
        raise Unavailable("no fast kernel takes this case")


def _need_gpu(stage: Stage) -> None:
    if stage.device.type == "cpu":
        raise Unavailable("it has kernels only for GPUs")


def _scheme(method: str) -> Scheme:
    config = resolve(method)
    scheme = config.scheme_for("proj", SHAPE) if config else None
    assert scheme is not None
    return scheme.for_dtype("bfloat16")


@cache
def _weight(stage: Stage, method: str, experts: int) -> tuple[MatmulSpec, Buffers]:
    """It is quantized on the host, so that no other kernel's fault is laid to this one."""
    floats = np.random.default_rng(0).standard_normal((experts or 1, *SHAPE), np.float32)
    weights = [quantize_weight(each / SHAPE[1] ** 0.5, _scheme(method)) for each in floats]
    layout = Layout.of(weights[0]).stacked(experts)
    arrays = pack_stack(layout, weights) if experts else layout.pack(weights[0])
    buffers = {name: stage.backend.tensor(array, stage.like) for name, array in arrays.items()}
    return problem_for(layout, stage.device, stage.dtype, "auto"), buffers


def _on_host(buffers: Buffers) -> Buffers:
    return {name: tensor.cpu() for name, tensor in buffers.items()}


def _compare(stage: Stage, found: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
    floats = stage.backend.to_floats
    for ours, plain in zip(found, expected, strict=True):
        compare("results", floats(ours), floats(plain), TOLERANCE)
