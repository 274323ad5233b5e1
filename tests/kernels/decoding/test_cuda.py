"""The fused step's GPU kernels."""

from unittest.mock import Mock

import numpy as np
import pytest

import qregistry as qr
from generating import FAMILIES, lively
from stepping import stepped, words
from support import error

torch = pytest.importorskip("torch")
pytest.importorskip("triton")

from qregistry.decoding import check  # noqa: E402
from qregistry.kernels.cache.codec import CacheCodec  # noqa: E402
from qregistry.kernels.decoding.cuda import kernels  # noqa: E402
from qregistry.kernels.decoding.decoder import Routing, Sizes  # noqa: E402
from qregistry.kernels.decoding.operands import (  # noqa: E402
    AttentionOperands,
    Cached,
    Heads,
    RawNorm,
    Rows,
)
from qregistry.kernels.runtime import Device  # noqa: E402
from qregistry.numerics.scheme import CacheScheme  # noqa: E402
from qregistry_torch.transformers.decoding.library import STEP  # noqa: E402
from qregistry_torch_core import fusion  # noqa: E402


@pytest.mark.slow
@pytest.mark.parametrize(
    ("capability", "sizes", "cache"),
    [
        (90, Sizes(4096, 32, 8, 128, 128256, "bfloat16"), None),
        (80, Sizes(1152, 4, 1, 256, 1000, "float16"), None),
        (86, Sizes(576, 9, 3, 80, 1000, "bfloat16"), "int4_zp"),
        (89, Sizes(1152, 4, 1, 256, 1000, "bfloat16"), "int8"),
    ],
)
def test_they_compile(monkeypatch, capability, sizes, cache):
    def compile_only(function, device, dtype, warps, **constants):
        compiled = kernels.program(function, capability, dtype, warps, constants).compile(
            capability
        )
        assert compiled.metadata.shared <= 99 << 10  # the least that a GPU from sm_80 on offers
        assert ("griddepcontrol.wait" in compiled.asm["ptx"]) == (capability == 90)
        return Mock()

    monkeypatch.setattr(kernels, "_launcher", compile_only)
    runtime = Mock(device=lambda _: Device("cuda", 0, capability))
    step = kernels.CudaStepKernels(sizes, None, runtime)
    norm, heads, cached = RawNorm(16), [Heads(0, 0, 0)] * 3, [Cached(0, 0, 0)] * 2
    operands = AttentionOperands(*heads, norm, norm, 0, 0, 0, *cached, 0, 0, 0, 0, 0.0)
    scheme = cache and CacheScheme(cache)
    for skip in (0, 1):
        step.attend(
            operands, scheme and CacheCodec(scheme, sizes.head, 1 + scheme.zero_point), 2, skip, 0
        )
    step.norm(1, 0, 16, norm, norm, 0)
    step.gate("gelu_tanh", 1, 1500, Rows(0, 0), Rows(0, 0), 0)
    step.route(Routing(128, 8, 0.0, "float32"), 1, 0, 0, 0, 0)
    step.mix(8, 1, 0, 0, 16, 0)
    step.widen(1, 0, 0, 0, 0)


SMALL_HEADS = {"head_dim": 24, "hidden_size": 96, "intermediate_size": 600}
LLAMA_HEADS = {"head_dim": 128, "hidden_size": 4096, "num_attention_heads": 8}


def logits_of_both(model, length, mode=check.FUSED):
    """After a prompt in two pieces, and after each of two more tokens."""
    text, ends = words(length + 2), sorted({min(3, length), length, length + 1, length + 2})
    expected = model(torch.tensor([text]).cuda(), use_cache=True).logits[0].cpu()
    return stepped(model, STEP, text, ends, mode), expected[np.array(ends) - 1]


@pytest.fixture
def two_splits(monkeypatch):
    """So longer texts give a program two blocks, and then cross into the next program's."""
    monkeypatch.setattr(kernels, "SPLITS", 2)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("gpu", "kind", "settings", "dtype", "length", "bound"),
    [
        (80, "qwen3", SMALL_HEADS, "float32", 47, 1e-5),
        (90, "ernie4_5", {"num_key_value_heads": 4}, "float32", 1, 1e-5),
        (90, "llama", {"num_key_value_heads": 1}, "bfloat16", 191, 0.03),
        (90, "llama", LLAMA_HEADS | {"initializer_range": 0.02}, "float16", 63, 0.004),
        (89, "qwen3", SMALL_HEADS, "float16", 127, 0.004),
        (100, "qwen3", {}, "bfloat16", 63, 0.03),
        (120, "llama", {}, "bfloat16", 63, 0.03),
        (90, *FAMILIES["gemma3"], "float32", 47, 1e-5),
        (80, *FAMILIES["phi3"], "float16", 140, 0.004),
    ],
    indirect=["gpu"],
)
def test_a_step_matches_the_model(
    monkeypatch, gpu, two_splits, kind, settings, dtype, length, bound
):
    model = lively(kind, **settings).requires_grad_(False).to("cuda", getattr(torch, dtype))
    empty = STEP.projections.backend.empty

    def spoiled(like, shape, dtype=None):
        return empty(like, shape, dtype).fill_(-1 if dtype == "int32" else torch.nan)

    monkeypatch.setattr(STEP.projections.backend, "empty", spoiled)
    assert error(*logits_of_both(model, length)) < bound


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["qwen3_moe", "ernie4_5_moe"])
def test_experts_are_routed_inside_the_graph(gpu, two_splits, name):
    kind, settings = FAMILIES[name]
    model = lively(kind, **settings | {"num_hidden_layers": 2}).half().cuda()
    model = qr.quantize(model, "wint8").requires_grad_(False)
    assert error(*logits_of_both(model, 6, check.GRAPH)) < 0.004


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "cache"), [("gemma3", "int8"), ("qwen3", "int4_zp")])
def test_a_quantized_cache_is_filled_inside_the_graph(gpu, two_splits, name, cache):
    kind, settings = FAMILIES[name]
    model = lively(kind, **settings).requires_grad_(False).cuda()
    unquantized = model(torch.tensor([words(69)]).cuda()).logits[0, -3:].cpu()
    qr.quantize(model, {"kv_cache_quant_type": cache})
    found, expected = (each[-3:] for each in logits_of_both(model, 67, check.GRAPH))
    assert error(found, expected) < 0.4 * error(unquantized, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("spec", ["wint4", "tensor_wise_fp8", "block_wise_fp8"])
def test_the_gpus_products_take_fused_layers(gpu, launches, spec):
    names, x = ("q_proj", "k_proj", "v_proj"), torch.randn(1, 256).half().cuda()
    model = torch.nn.ModuleDict({name: torch.nn.Linear(256, 64).half() for name in names})
    model.requires_grad_(False).k_proj.weight *= 8
    fusion.arrange(qr.quantize(model.cuda(), spec, activations="a16"))
    expected = torch.cat(
        [x.float() @ each.dequantize().T + each.bias for each in model.values()], 1
    )
    (fused,) = fusion.PROJECTIONS.matmuls(list(model.values()), x)
    assert error(fused(x), expected) < 2e-3 and "few_rows" in dict(launches)
