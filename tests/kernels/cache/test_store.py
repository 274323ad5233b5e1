"""The packed storage and its kernels, on both frameworks' tensors."""

import copy
import pickle
from typing import get_args

import ml_dtypes
import numpy as np
import pytest

import qregistry as qr
from gpu_fixtures import sized
from qregistry.backend import get_backend
from qregistry.kernels.cache.codec import CacheCodec, dynamic_table, static_table
from qregistry.kernels.cache.reference import CacheKernel, CacheSpec, kernel_for
from qregistry.kernels.cache.store import Tokens
from qregistry.numerics.scheme import CacheScheme, CacheType
from support import error, to_numpy

TYPES = get_args(CacheType)
STATIC = [kind for kind in TYPES if kind != "block_wise_fp8"]
FORMS = [*((kind, True) for kind in STATIC), *((kind, False) for kind in TYPES)]
HEADS, GROUP = 2, 3


class Engine:
    """Makes tokens with one kind of kernel."""

    def __init__(self, name, backend, dtype="float32"):
        pytest.importorskip(backend)
        self.name, self.runtime, self.dtype = name, get_backend(backend), dtype
        library = __import__(backend)
        self.like = library.zeros([1]).cuda() if name == "gpu" else library.zeros([1]).cpu()
        self.device = self.runtime.device(self.like)

    def tensor(self, array):
        return self.runtime.tensor(array, self.like, None if array.dtype == bool else self.dtype)

    def empty(self, kind, table, batch, static=False):
        scheme, tables = CacheScheme(kind), table if isinstance(table, tuple) else (table, table)
        fields = 0 if static else 1 + scheme.zero_point
        codecs = tuple(CacheCodec(scheme, each.shape[-1], fields) for each in tables)
        make = CacheKernel if self.name == "plain" else kernel_for
        kernel = make(CacheSpec(codecs, GROUP, self.device, self.dtype), self.runtime, self.like)
        assert kernel.attends == (self.name != "plain")
        return Tokens.empty(kernel, tables, self.runtime.empty(self.like, (batch,)))

    def extend(self, tokens, keys, values=None):
        return tokens.extended(self.tensor(keys), self.tensor(keys if values is None else values))


ON_CPU = [("plain", "torch"), ("cpu", "torch"), ("cpu", "paddle")]


@pytest.fixture(
    params=[*ON_CPU, pytest.param(("gpu", "torch"), marks=pytest.mark.gpu)], ids="-".join
)
def engine(request):
    return Engine(*request.param)


def floats(tokens):
    return [to_numpy(tokens.kernel.read(tokens, side)) for side in (tokens.keys, tokens.values)]


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def table_for(kind, static, samples):
    if not static:
        return dynamic_table(samples[0])
    scheme, size = CacheScheme(kind), samples.shape[-1]
    steps = abs(samples).max((0, 2)).ravel() / scheme.number.max
    return static_table(steps, np.float32([1, -1]) if scheme.zero_point else None, HEADS, size)


def fastdeploy(kind, x, step, zero):
    """What FastDeploy's documented formulas store, without its extra rounding before FP8."""
    scaled = x / step + zero
    if kind.startswith("float8"):
        codes = scaled.clip(-448, 448).astype(ml_dtypes.float8_e4m3fn).astype(np.float32)
    else:
        limits = {"int8": (-127, 127), "int8_zp": (-128, 127), "int4_zp": (-8, 7)}[kind]
        codes = np.rint(scaled).clip(*limits)
    return (codes - zero) * step


def check_static(engine, rng, kind, count):
    x = normal(rng, 2, HEADS, 9, 16) * np.logspace(-3, 3, 9, dtype=np.float32)[:, None]
    x[0, :, 0] = np.arange(-8, 8) / 8 + 1 / 16  # ties
    step = rng.choice(np.float32([0.125, 0.3, 0.04]), count)
    zero = rng.integers(-3, 4, count).astype(np.float32) * kind.endswith("_zp")
    tokens = engine.empty(kind, static_table(step, zero, HEADS, 16), 2, static=True)
    shape = (min(count, HEADS), 1, -1)
    for found, given in zip(floats(engine.extend(tokens, x, -x)), (x, -x), strict=True):
        expected = fastdeploy(kind, given, step.reshape(shape), zero.reshape(shape))
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("count", [1, HEADS, HEADS * 16], ids=["tensor", "head", "channel"])
@pytest.mark.parametrize("kind", STATIC)
def test_static_scales_follow_fastdeploy(engine, rng, kind, count):
    check_static(engine, rng, kind, count)


# The relative noise of rounding 64 normal values: their span over the codes, over 12 ** 0.5.
NOISE = {"int8": 2.6 / 127, "int8_zp": 4.8 / 255, "int4_zp": 4.8 / 15}


@pytest.mark.parametrize("kind", TYPES)
def test_dynamic_scales_follow_each_token(engine, rng, kind):
    x = normal(rng, 2, HEADS, 40, 64)
    sizes = np.logspace(-20, 20, 40, dtype=np.float32)[:, None]
    tokens = engine.empty(kind, dynamic_table(normal(rng, HEADS, 64, 64)), 2)
    found, zeros = floats(engine.extend(tokens, x * sizes, 0 * x))
    assert error(found / sizes, x) < 1.1 * NOISE.get(kind, 0.092) / 12**0.5
    assert not zeros.any()


def test_outlier_channels_and_a_large_mean_cost_little(engine, rng):
    keys, queries = normal(rng, 1, HEADS, 200, 64), normal(rng, HEADS, 200, 64)
    logits = queries @ keys[0].swapaxes(1, 2)
    gain, mean = np.ones(64, np.float32), np.zeros(64, np.float32)
    gain[[3, 40]], mean[[7, 8]] = 100, 30
    keys, queries = (keys + mean) * gain, queries / gain
    tokens = engine.empty("int4_zp", dynamic_table(keys[0, :, :64], queries[:, :64]), 1)
    noise = floats(engine.extend(tokens, keys))[0] - keys
    assert (
        error(logits + queries @ noise[0].swapaxes(1, 2), logits) < 1.5 * NOISE["int4_zp"] / 12**0.5
    )


@pytest.mark.parametrize("kind", ["int8", "int4_zp", "block_wise_fp8"])
def test_a_token_depends_on_no_other(engine, rng, kind):
    if engine.name == "plain":
        pytest.skip("BLAS rounds the rotation differently for each number of tokens")
    x, table = normal(rng, 3, HEADS, 50, 32), dynamic_table(normal(rng, HEADS, 9, 32))
    together = floats(engine.extend(engine.empty(kind, table, 3), x))[0]
    alone = engine.empty(kind, table, 1)
    for t in range(50):
        alone = engine.extend(alone, x[1:2, :, t : t + 1])
    np.testing.assert_array_equal(floats(alone)[0], together[1:2])


def attention(query, keys, values, mask, scale):
    keys, values = (each.repeat(GROUP, 1).astype(np.float64) for each in (keys, values))
    logits = query @ keys.swapaxes(2, 3) * scale
    if mask is not None:
        logits = np.where(mask, logits, -np.inf) if mask.dtype == bool else logits + mask
    weights = np.exp(logits - logits.max(-1, keepdims=True))
    return (weights / weights.sum(-1, keepdims=True) @ values).swapaxes(1, 2)


def check_attention(engine, rng, kind, static, size, count, tolerance):
    x = normal(rng, 2, 2, HEADS, count + 5, size) + 0.5
    tokens = engine.empty(kind, table_for(kind, static, np.concatenate(x)), 2, static)
    tokens = engine.extend(tokens, *x).last(count)
    query = engine.tensor(normal(rng, 2, HEADS * GROUP, 1, size))
    padding = np.arange(count) >= np.array([0, count - 3]).reshape(2, 1, 1, 1)
    lowest = ml_dtypes.finfo(getattr(ml_dtypes, engine.dtype, engine.dtype)).min
    added = np.where(padding, normal(rng, count), np.float32(lowest))
    stored = floats(tokens)
    assert error(stored[1], x[1, :, :, 5:]) < (0.17 if "4_" in kind else 0.06)
    for mask in (None, padding, padding[1:], added):
        given = None if mask is None else engine.tensor(mask)
        mask = to_numpy(given) if mask is added else mask
        expected = attention(to_numpy(query), *stored, mask, 0.3)
        assert error(tokens.kernel.attend(tokens, query, given, 0.3), expected) < tolerance


SHAPES = [(64, 1100), (24, 1), (80, 37)]
ATTENTION = [(*form, *shape) for form in FORMS for shape in SHAPES]


@pytest.mark.parametrize("engine", ON_CPU, indirect=True, ids="-".join)
@pytest.mark.parametrize(("kind", "static", "size", "count"), ATTENTION)
def test_attention_over_packed_tokens(engine, rng, kind, static, size, count):
    check_attention(engine, rng, kind, static, size, count, 1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "static", "size", "count"), sized(ATTENTION, ATTENTION[::2]))
def test_attention_on_a_gpu(rng, kind, static, size, count):
    check_attention(Engine("gpu", "torch"), rng, kind, static, size, count, 3e-3)


@pytest.mark.parametrize("name", ["plain", "cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.015), ("float16", 3e-3)])
def test_sixteen_bit_models(rng, name, dtype, tolerance):
    check_attention(Engine(name, "torch", dtype), rng, "int8_zp", False, 128, 70, tolerance)


def test_keys_and_values_of_different_sizes(rng):
    engine = Engine("cpu", "torch")
    keys, values = normal(rng, 1, HEADS, 9, 48), normal(rng, 1, HEADS, 9, 32)
    tables = dynamic_table(keys[0]), dynamic_table(values[0])
    tokens = engine.extend(engine.empty("int8", tables, 1), keys, values)
    query = normal(rng, 1, HEADS * GROUP, 1, 48)
    found = tokens.kernel.attend(tokens, engine.tensor(query), None, 0.1)
    assert error(found, attention(query, keys, values, None, 0.1)) < 0.02


@pytest.mark.parametrize(("kind", "ratio"), [("int8", 1.88), ("int4_zp", 3.6)])
def test_growth_is_amortized_and_wastes_little(rng, kind, ratio):
    engine, x = Engine("cpu", "torch"), normal(rng, 1, HEADS, 1, 128)
    tokens, copied = engine.empty(kind, dynamic_table(x[0]), 1), 0
    for count in range(4000):
        before, tokens = tokens.capacity, engine.extend(tokens, x)
        copied += count * (tokens.capacity != before)
    held = sum(each.nbytes for side in tokens[1:3] for each in (side.codes, side.fields))
    assert copied < 33 * 4000
    assert held == tokens.nbytes < 4000 * 2 * x.size * 2 / ratio


def test_rows_windows_and_copies(engine, rng):
    x = normal(rng, 3, HEADS, 200, 16)
    tokens = engine.extend(engine.empty("int4_zp", dynamic_table(x[0]), 3), x)
    whole, window = floats(tokens)[0], tokens.without_last(10).last(20).trimmed()
    assert window.capacity == 32
    assert error(floats(window.rows([2, 2, 0]))[0], whole[[2, 2, 0], :, 170:190]) < 1e-6
    for twin in (copy.deepcopy(tokens), pickle.loads(pickle.dumps(tokens))):
        assert error(floats(twin)[0], whole) < 1e-6
        engine.extend(twin.without_last(200), -x)
    np.testing.assert_array_equal(floats(tokens)[0], whole)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("gpu", "kind", "static", "size", "dtype"),
    [
        (90, "int8", False, 128, "bfloat16"),
        (80, "float8_e4m3fn_zp", True, 32, "float32"),
        (89, "float8_e4m3fn", True, 16, "float16"),
        (100, "block_wise_fp8", False, 32, "bfloat16"),
        (120, "int4_zp", False, 48, "float16"),
    ],
    indirect=["gpu"],
)
def test_a_program_attends_to_several_tiles(
    monkeypatch, gpu, launches, rng, kind, static, size, dtype
):
    engine = Engine("gpu", "torch", dtype)
    monkeypatch.setattr(
        pytest.importorskip("qregistry.kernels.cache.cuda"), "PROGRAMS_PER_PROCESSOR", 0
    )
    check_attention(engine, rng, kind, static, size, 270, 0.015 if dtype == "bfloat16" else 3e-3)
    assert dict(launches)["attend"] == (2 * HEADS, 1, 1)
    if static and dtype == "float32":
        check_static(engine, rng, kind, HEADS * 16)


@pytest.mark.gpu
def test_a_gpu_appends_in_one_launch(gpu, launches, rng):
    check_static(Engine("gpu", "torch"), rng, "int8", HEADS)
    names = [name for name, _ in launches]
    assert names[-4:] == ["merge", "append", "read", "read"]  # the first-use check ends in a merge


@pytest.mark.gpu
def test_a_wrong_gpu_kernel_is_replaced(gpu, monkeypatch):
    from qregistry.kernels.cache.cuda import CacheConstants

    engine, codec, right = (
        Engine("gpu", "torch"),
        CacheCodec(CacheScheme("int8"), 16, 0),
        CacheConstants.of,
    )
    monkeypatch.setattr(CacheConstants, "of", lambda problem: right(problem)._replace(highest=50.0))
    with pytest.warns(qr.QuantizationWarning, match="keys differ.*falling back"):
        problem = CacheSpec((codec, codec), 1, gpu, "float32")
        assert type(kernel_for(problem, engine.runtime, engine.like)) is CacheKernel
