"""`qregistry bench` on torch, and the peers that run on torch's tensors."""

import copy
import importlib.util
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from qregistry import bench
from qregistry.backend import Backend
from qregistry.base.arrays import Array
from qregistry.base.errors import QuantizationError
from qregistry.bench import Contestant
from qregistry.bench.layers import ROUNDING
from qregistry.bench.peers import error_of, integer_bits, rounded
from qregistry.bench.timing import Generate
from qregistry.numerics.scheme import ROW, TENSOR, Grid, Scheme

from .runtime import from_array

FP8 = torch.float8_e4m3fn
HUMMING_TYPES = {"e2m1": "float4e2m1", "e4m3": "float8e4m3", "e8m0": "float8e8m0"}


class Stage(bench.Stage):
    has_fused_step = True

    def __init__(self, backend: Backend, device: str | None, dtype: str | None) -> None:
        super().__init__(backend, device, dtype)
        self.on_gpu = self.device.type == "cuda"
        if self.on_gpu and not torch.cuda.is_available():
            raise QuantizationError("this build of torch cannot use a GPU; pass --device cpu")
        place = f"cuda:{self.device.index}" if self.on_gpu else "cpu"
        self.like = torch.empty(0, dtype=getattr(torch, self.dtype), device=place)

    def linear(self, weight: Array) -> nn.Linear:
        layer = nn.Linear(*weight.shape[::-1], bias=False, device="meta")
        layer.weight = nn.Parameter(self.tensor(weight).clone(), requires_grad=False)
        return layer

    def random(self, *shape: int) -> Array:
        if not self.on_gpu:
            return super().random(*shape)
        generator = torch.Generator(self.like.device).manual_seed(math.prod(shape))
        return torch.randn(shape, generator=generator, device=self.like.device)

    @contextmanager
    def inference(self) -> Iterator[None]:
        with torch.no_grad(), torch.cuda.device(self.like.device) if self.on_gpu else nullcontext():
            yield

    def capture(self, calls: Sequence[Callable]) -> Callable[[], float]:
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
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

    def synchronize(self) -> None:
        if self.on_gpu:
            torch.cuda.synchronize()

    def gpu_name(self) -> str:
        return torch.cuda.get_device_name(self.like.device)

    def peers(self, weight: Array, scheme: Scheme) -> Iterator[Contestant]:
        if not self.on_gpu:
            yield from cpu_peers(weight, scheme)
            if self.dtype != "float32":
                yield float32_peer(weight)
            return
        if integer_bits(scheme) == 4 and not scheme.input:
            yield _peer("torch int4", _int4, weight, scheme, torch.bfloat16)
        if scheme.input and scheme.weight.element == scheme.input.element in ("e4m3", "int8"):
            make = partial(_eight_bit, grid=scheme.weight)
            yield _peer(f"torch {_words(scheme)}", make, weight, scheme, self.like.dtype)
        if importlib.util.find_spec("humming"):
            make = partial(humming_layer, scheme=scheme, dtype=self.like.dtype)
            yield _peer(f"humming {_words(scheme)}", make, weight, scheme, self.like.dtype)

    def check_step(self, model: nn.Module) -> None:
        from qregistry_torch.transformers.decoding import (
            check_step,  # imports transformers, which timing a layer does not need
        )

        check_step(model)

    def decoding_peers(self, model: nn.Module) -> dict[str, Generate]:
        return {"transformers": partial(_library_generate, model)}


def _library_generate(
    model: Any, prompt: list[int], max_new_tokens: int, emit: Callable[[int], None]
) -> None:
    streamer = SimpleNamespace(put=lambda tokens: emit(int(tokens.flatten()[-1])), end=lambda: None)
    ids = torch.tensor([prompt], device=model.device)
    model.generate(ids, max_new_tokens=max_new_tokens, do_sample=False, streamer=streamer)


def cpu_peers(weight: Array, scheme: Scheme) -> Iterator[Contestant]:
    """torch's operators get bfloat16 inputs, with which they are many times faster."""
    if bits := integer_bits(scheme):
        make = _int4 if bits == 4 else _int8
        yield _peer(f"torch int{bits}", make, weight, Scheme(scheme.weight), torch.bfloat16)


def float32_peer(weight: Array) -> Contestant:
    stage = bench.open_stage("torch", "cpu", "float32")
    build = partial(stage.linear, weight)
    return Contestant("torch float32", build, weight.nbytes, ROUNDING, stage.tensor)


def humming_layer(weight: Tensor, scheme: Scheme, dtype: torch.dtype) -> nn.Module:
    """Humming's nearest layer to a scheme, for a weight [N, K] or [experts, N, K]."""
    from humming.layer import HummingLayer

    def config(grid: Grid) -> dict[str, Any]:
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
    eight_bit = scheme.input and scheme.input.number.bits == 8  # Hopper has no narrower product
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


def _words(scheme: Scheme) -> str:
    return str(scheme).replace(",", "")


def _peer(name: str, make: Callable, weight: Array, scheme: Scheme, dtype: Any) -> Contestant:
    """`make` packs a float32 tensor into a callable, which is then copied."""
    first = cache(lambda: make(from_array(weight)))
    return Contestant(
        name,
        lambda: copy.deepcopy(first()),
        math.prod(weight.shape) * scheme.weight.number.bits // 8,
        math.hypot(*(error_of(grid) for grid in (scheme.weight, scheme.input) if grid)),
        lambda x: from_array(x).to(dtype),
    )


def _int4(weight: Tensor) -> Callable:
    quantized, group = rounded(weight if weight.is_cuda else weight.numpy(), 4)
    codes, scales = from_array(quantized.codes).int() + 8, from_array(quantized.scales).T
    scales = torch.stack([scales, torch.zeros_like(scales)], -1).bfloat16().contiguous()
    if weight.is_cuda:
        pairs = (codes[:, ::2] << 4 | codes[:, 1::2]).to(torch.uint8)
        product, packed = torch._weight_int4pack_mm, torch._convert_weight_to_int4pack(pairs, 8)
    else:
        product = torch._weight_int4pack_mm_for_cpu
        packed = torch._convert_weight_to_int4pack_for_cpu(codes, 1)
    return partial(product, mat2=packed, qGroupSize=group, qScaleAndZeros=scales)


def _int8(weight: Tensor) -> Callable:
    if weight.shape[1] % 16:  # it would read past each row
        raise ValueError("the input width is not a multiple of 16")
    codes, scales = _quantize(weight, ROW, torch.int8)
    return partial(torch._weight_int8pack_mm, mat2=codes, scales=scales.flatten().bfloat16())


def _quantize(values: Tensor, group: tuple[int, int], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Codes, and float32 scales for each group of rows and columns."""
    n, k = values.shape
    rows, columns = (size if side == -1 else side for side, size in zip(group, (n, k), strict=True))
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
    product = torch.compile(_eight_bit_product, fullgraph=True)
    return partial(product, codes=codes, scales=scales, width=group[1])


def _eight_bit_product(x: Tensor, codes: Tensor, scales: Tensor, width: int) -> Tensor:
    inputs, input_scales = _quantize(x, (1, width), codes.dtype)
    if codes.dtype == torch.int8:
        return (torch._int_mm(inputs, codes.T) * input_scales * scales.T).to(x.dtype)
    if width > 0:
        input_scales = input_scales.T.contiguous().T
    return torch._scaled_mm(inputs, codes.T, input_scales, scales.T, out_dtype=x.dtype)
