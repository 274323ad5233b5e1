"""The kernels, on the framework's own tensors and stream, against plain arrays on the host."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache

import numpy as np

from qregistry.api.quantizing import quantize
from qregistry.base.arrays import Array, Tensor, asarray_like, to_numpy
from qregistry.base.errors import QuantizationError
from qregistry.bench import Testbed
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
from qregistry.loading.library import usual_library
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


def matmul(testbed: Testbed, method: str, rows: int, experts: int = 0) -> Found:
    spec, buffers = _weight(testbed, method, experts)
    n, k = SHAPE
    x = testbed.tensor(testbed.random(rows, k))
    bias = testbed.tensor(testbed.random(experts, n) if experts else testbed.random(n))
    owners = None
    if experts:
        numbers = np.random.default_rng(0).integers(0, experts, rows * EXPERTS_PER_TOKEN, np.int32)
        owners = testbed.backend.tensor(numbers, testbed.like)
    host_owners = None if owners is None else owners.cpu()
    expected = MatmulKernel(spec, testbed.backend)(
        x.cpu(), _on_host(buffers), bias.cpu(), host_owners
    )
    with _fast_kernels(testbed) as found:
        y = matmul_for(spec, testbed.backend, testbed.like)(x, buffers, bias, owners)
        _compare(testbed, [y], [expected])
    return found


def input_gradient(testbed: Testbed, method: str) -> Found:
    spec, buffers = _weight(testbed, method, 0)
    dy = testbed.tensor(testbed.random(TRAINING_ROWS, SHAPE[0]))
    expected = MatmulKernel(spec, testbed.backend).input_gradient(dy.cpu(), _on_host(buffers))
    with _fast_kernels(testbed) as found:
        dx = matmul_for(spec, testbed.backend, testbed.like).input_gradient(dy, buffers)
        _compare(testbed, [dx], [expected])
    return found


def kv_cache(testbed: Testbed, kind: CacheType) -> Found:
    """Appending, reading and attending."""
    scheme = CacheScheme(kind)
    codec = CacheCodec(scheme, HEAD_SIZE, 1 + scheme.zero_point)
    spec = cache_kernels.CacheSpec((codec, codec), QUERIES_PER_HEAD, testbed.device, testbed.dtype)
    floats = np.random.default_rng(0).normal(size=(2, 1, HEADS, CACHED_TOKENS, HEAD_SIZE))
    tables = tuple(dynamic_table(side[0]) for side in floats)
    keys, values = (testbed.tensor(side.astype(np.float32)) for side in floats)
    query = testbed.tensor(testbed.random(1, HEADS * QUERIES_PER_HEAD, 1, HEAD_SIZE))

    def run(kernel: cache_kernels.CacheKernel, keys: Tensor, values: Tensor, query: Tensor) -> list:
        tokens = Tokens.empty(kernel, tables, keys).extended(keys, values)
        # One value that rounds the other way is much of a token's error, so heads count whole.
        read = kernel.read(tokens, tokens.keys).reshape([HEADS, -1])
        return [read, kernel.attend(tokens, query, None, HEAD_SIZE**-0.5)]

    plain = cache_kernels.CacheKernel(spec, testbed.backend, keys.cpu())
    expected = run(plain, keys.cpu(), values.cpu(), query.cpu())
    with _fast_kernels(testbed) as found:
        kernel = cache_kernels.kernel_for(spec, testbed.backend, keys)
        _compare(testbed, run(kernel, keys, values, query), expected)
    return found


def decoding(testbed: Testbed) -> Found:
    try:
        library = usual_library(testbed.backend)
    except QuantizationError as error:  # it is not installed
        raise Unavailable(error) from error
    if not library.has_fused_step:
        raise Unavailable(f"the {testbed.backend.name} backend has no fused step")
    if reason := refusal(testbed):
        raise Unavailable(reason)
    model = quantize(random_model(testbed, MODEL), "wint4")
    with _fast_kernels(testbed) as found:
        library.check_step(model)
    step = "fused step" if testbed.device.type == "cpu" else "fused step in a CUDA graph"
    return {"kernels": [step, *found["kernels"]]}


def training(testbed: Testbed, recipe: str) -> Found:
    """The three products of a trainable layer."""
    _need_gpu(testbed)
    params, (n, k) = read_recipe(recipe), SHAPE
    assert params is not None
    shapes = (TRAINING_ROWS, k), (n, k), (TRAINING_ROWS, n)
    # Values of few bits, whose transforms are exact in any order, and so round alike everywhere.
    tensors = [testbed.tensor((testbed.random(*shape) * 8 // 1) / 8) for shape in shapes]

    def run(x: Tensor, weight: Tensor, dy: Tensor) -> list[Tensor]:
        matmuls = LinearMatmuls(params, testbed.backend, SHAPE, False, (0,))
        call = matmuls.call(x, weight, True, True)
        y, saved = matmuls.forward(call, x, weight, None)
        dx, dw = matmuls.backward(call, dy, saved)
        assert dx is not None and dw is not None
        return [y, dx, dw]

    expected = run(*(tensor.cpu() for tensor in tensors))
    with _fast_kernels(testbed) as found:
        _compare(testbed, run(*tensors), expected)
    return found


def scale_search(testbed: Testbed, method: str) -> Found:
    _need_gpu(testbed)
    weight, scheme = testbed.random(*SHAPE), _scheme(method)
    expected = quantize_weight(to_numpy(weight), scheme).values()
    with _fast_kernels(testbed) as found:
        values = quantize_weight(weight, scheme, loops=loops_for(weight)).values()
        compare("weights", to_numpy(values), expected, TOLERANCE)
    return found


def gptq(testbed: Testbed, method: str) -> Found:
    """One near tie changes the rest of a row, so the outputs' error is compared, not the codes."""
    _need_gpu(testbed)
    weight, scheme, k = testbed.random(*SHAPE), _scheme(method), SHAPE[1]
    x = to_numpy(testbed.random(2 * k, k)).cumsum(axis=1)  # neighbours are much alike
    moments = x.T @ x / len(x) + np.eye(k, dtype=np.float32)

    def error(values: Array) -> np.ndarray:
        return np.linalg.norm(x @ (to_numpy(values) - to_numpy(weight)).T).reshape(1, 1)

    expected = error(Compensator(moments)(to_numpy(weight), scheme).values())
    with _fast_kernels(testbed) as found:
        compensate = Compensator(asarray_like(weight, moments), loops_for(weight))
        compare("errors", error(compensate(weight, scheme).values()), expected, TOLERANCE)
    return found


@contextmanager
def _fast_kernels(testbed: Testbed) -> Iterator[Found]:
    """Check afresh each kernel that is used inside, and name them. Any fallback is no pass."""
    found: Found = {}
    with rechecking() as verdicts:
        yield found
    if reason := refusal(testbed):
        raise Unavailable(reason)
    for verdict in verdicts:
        if verdict.reason:
            raise KernelFailure(f"the {verdict.kernel} kernel failed: {verdict.reason}")
    found["kernels"] = list(dict.fromkeys(verdict.kernel for verdict in verdicts))
    if not verdicts or any(name in FALLBACKS for name in found["kernels"]):
        raise Unavailable("no fast kernel takes this case")


def _need_gpu(testbed: Testbed) -> None:
    if testbed.device.type == "cpu":
        raise Unavailable("it has kernels only for GPUs")


def _scheme(method: str) -> Scheme:
    config = resolve(method)
    scheme = config.scheme_for("proj", SHAPE) if config else None
    assert scheme is not None
    return scheme.for_dtype("bfloat16")


@cache
def _weight(testbed: Testbed, method: str, experts: int) -> tuple[MatmulSpec, Buffers]:
    """It is quantized on the host, so that no other kernel's fault is laid to this one."""
    floats = np.random.default_rng(0).standard_normal((experts or 1, *SHAPE), np.float32)
    weights = [quantize_weight(each / SHAPE[1] ** 0.5, _scheme(method)) for each in floats]
    layout = Layout.of(weights[0]).stacked(experts)
    arrays = pack_stack(layout, weights) if experts else layout.pack(weights[0])
    buffers = {name: testbed.backend.tensor(array, testbed.like) for name, array in arrays.items()}
    return problem_for(layout, testbed.device, testbed.dtype, "auto"), buffers


def _on_host(buffers: Buffers) -> Buffers:
    return {name: tensor.cpu() for name, tensor in buffers.items()}


def _compare(testbed: Testbed, found: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
    floats = testbed.backend.to_floats
    for ours, plain in zip(found, expected, strict=True):
        compare("results", floats(ours), floats(plain), TOLERANCE)
