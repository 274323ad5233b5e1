"""`qregistry bench` on torch, and the peers that run on torch's tensors."""

import copy
import importlib.util
import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial

import torch
from torch import Tensor, nn

from qregistry.backend import TimedLayer
from qregistry.base.arrays import Array
from qregistry.bench.peers import error_of, integer_bits, rounded
from qregistry.kernels.cpu import host
from qregistry.numerics.scheme import ROW, TENSOR, Grid, Scheme

from .runtime import RUNTIME, from_array

FP8 = torch.float8_e4m3fn
HUMMING_TYPES = {"e2m1": "float4e2m1", "e4m3": "float8e4m3", "e8m0": "float8e8m0"}


def capture(calls: Sequence[Callable[[], object]]) -> Callable[[], float]:
    graph = torch.cuda.CUDAGraph()
    stream = torch.cuda.Stream()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.synchronize()
    for context in (torch.cuda.stream(stream), torch.cuda.graph(graph, stream=stream)):
        with context:
            for call in calls:
                call()

    def replay() -> float:
        graph.replay()  # keeps the GPU busy while the timed replay is launched
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3

    return replay


def gpu_peers(weight: Array, scheme: Scheme, dtype: torch.dtype) -> Iterator[TimedLayer]:
    words = str(scheme).replace(",", "")
    if integer_bits(scheme) == 4 and not scheme.input:
        yield _peer("torch int4", _int4, weight, scheme, torch.bfloat16)
    if scheme.input and scheme.weight.element == scheme.input.element in ("e4m3", "int8"):
        make = partial(_eight_bit, grid=scheme.weight)
        yield _peer(f"torch {words}", make, weight, scheme, dtype)
    if importlib.util.find_spec("humming"):
        make = partial(humming_layer, scheme=scheme, dtype=dtype)
        yield _peer(f"humming {words}", make, weight, scheme, dtype)


def cpu_peers(weight: Array, scheme: Scheme) -> Iterator[TimedLayer]:
    """torch's operators get bfloat16 inputs, with which they are many times faster."""
    torch.set_num_threads(RUNTIME.threads())  # importing Paddle may have left one
    if bits := integer_bits(scheme):
        make = _int4 if bits == 4 else _int8
        yield _peer(f"torch int{bits}", make, weight, Scheme(scheme.weight), torch.bfloat16)
        if {"+avx512vnni", "+avxvnni"} & set(host.features()):  # without them, its sums saturate
            yield _onednn(from_array(weight))


def humming_layer(weight: Tensor, scheme: Scheme, dtype: torch.dtype) -> nn.Module:
    """Humming's nearest layer to a scheme, for a weight [N, K] or [experts, N, K]."""
    from humming.layer import HummingLayer

    def config(grid: Grid) -> dict[str, object]:
        options = {
            "dtype": HUMMING_TYPES.get(grid.element, grid.element),
            "group_size": max(grid.group[1], 0),
            "group_size_n": grid.group[0] > 1 and grid.group[0],
            "scale_dtype": HUMMING_TYPES.get(grid.scale),
            "scale_2_type": grid.second_scale and "tensor",
            "has_zero_point": grid.zero_point,
        }
        return {key: value for key, value in options.items() if value}

    *experts, n, k = weight.shape
    eight_bit = scheme.input and scheme.input.number.bits == 8  # Hopper has no narrower matmul
    layer = HummingLayer(
        n,
        k,
        weight_config=config(scheme.weight),
        input_config=config(scheme.input) if scheme.input and eight_bit else None,
        pad_n_to_multiple=256,
        pad_k_to_multiple=128,
        num_experts=next(iter(experts), None),
        torch_dtype=dtype,
    ).cuda()
    layer.load_from_unquantized(weight.to(dtype))
    layer.transform()
    return layer


def _peer(
    name: str, make: Callable, weight: Array, scheme: Scheme, dtype: torch.dtype
) -> TimedLayer:
    """`make` packs a float32 tensor into a callable, which is then copied."""
    first = cache(lambda: make(from_array(weight)))
    return TimedLayer(
        name,
        lambda: copy.deepcopy(first()),
        math.prod(weight.shape) * scheme.weight.number.bits // 8,
        math.hypot(*(error_of(grid) for grid in (scheme.weight, scheme.input) if grid)),
        lambda x: from_array(x).to(dtype),
    )


def _int4(weight: Tensor) -> Callable:
    quantized, group = rounded(weight if weight.is_cuda else weight.numpy(), 4)
    codes = from_array(quantized.codes).int() + 8
    scales = from_array(quantized.scales).T
    scales = torch.stack([scales, torch.zeros_like(scales)], -1).bfloat16().contiguous()
    if weight.is_cuda:
        pairs = (codes[:, ::2] << 4 | codes[:, 1::2]).to(torch.uint8)
        matmul = torch._weight_int4pack_mm
        packed = torch._convert_weight_to_int4pack(pairs, 8)
    else:
        matmul = torch._weight_int4pack_mm_for_cpu
        packed = torch._convert_weight_to_int4pack_for_cpu(codes, 1)
    return partial(matmul, mat2=packed, qGroupSize=group, qScaleAndZeros=scales)


def _int8(weight: Tensor) -> Callable:
    if weight.shape[1] % 16:  # it would read past each row
        raise ValueError("the input width is not a multiple of 16")
    codes, scales = _quantize(weight, ROW, torch.int8)
    return partial(torch._weight_int8pack_mm, mat2=codes, scales=scales.flatten().bfloat16())


def _onednn(weight: Tensor) -> TimedLayer:
    """The bare int8 matmul: its inputs, normal values, are quantized outside the timing."""
    step, zero = 4.5 / 127, 128
    quantized = cache(lambda: _quantize(weight, ROW, torch.int8))

    def build() -> Callable:  # a packed weight cannot be copied
        codes, scales = quantized()
        packed = torch.ops.onednn.qlinear_prepack(codes, [64, codes.shape[1]])
        operands = packed, scales.flatten(), torch.zeros(len(codes), dtype=torch.int64)
        output: tuple = None, 1.0, 0, torch.float32, "none", [], ""
        return lambda x: torch.ops.onednn.qlinear_pointwise(x, step, zero, *operands, *output)

    def as_input(x: Array) -> Tensor:
        return (from_array(x) / step + zero).round().clamp(0, 255).to(torch.uint8)

    return TimedLayer("oneDNN int8", build, weight.numel(), error_of(Grid("int8")), as_input)


def _quantize(values: Tensor, group: tuple[int, int], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Codes, and float32 scales for each group of rows and columns."""
    n, k = values.shape
    rows, columns = (
        size if extent == -1 else extent for extent, size in zip(group, (n, k), strict=True)
    )
    groups = values.float().reshape(n // rows, rows, k // columns, columns)
    scales = groups.abs().amax((1, 3), keepdim=True).clamp(min=1e-12)
    scales = scales / (448 if dtype == FP8 else 127)
    codes = groups / scales if dtype == FP8 else (groups / scales).round()
    return codes.to(dtype).reshape(n, k), scales[:, 0, :, 0]


def _eight_bit(weight: Tensor, grid: Grid) -> Callable:
    """cuBLAS behind an input quantizer that torch.compile fuses."""
    torch.compiler.reset()  # or else a few shapes would use up the recompilations
    group = ROW if grid.group == TENSOR else grid.group
    codes, scales = _quantize(weight, group, FP8 if grid.element == "e4m3" else torch.int8)
    matmul = torch.compile(_eight_bit_matmul, fullgraph=True)
    return partial(matmul, codes=codes, scales=scales, width=group[1])


def _eight_bit_matmul(x: Tensor, codes: Tensor, scales: Tensor, width: int) -> Tensor:
    inputs, input_scales = _quantize(x, (1, width), codes.dtype)
    if codes.dtype == torch.int8:
        return (torch._int_mm(inputs, codes.T) * input_scales * scales.T).to(x.dtype)
    if width > 0:
        input_scales = input_scales.T.contiguous().T
    return torch._scaled_mm(inputs, codes.T, input_scales, scales.T, out_dtype=x.dtype)
