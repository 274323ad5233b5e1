"""The fused step's GPU kernels."""

import pytest

import qregistry as qr
from support import error, tiny_model

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")
pytest.importorskip("triton")

from qregistry.kernels.decoding import cuda  # noqa: E402
from qregistry.kernels.decoding.decoder import Sizes  # noqa: E402
from qregistry_torch.transformers import decoding  # noqa: E402
from qregistry_torch.transformers.decoding import step  # noqa: E402
from qregistry_torch_core import fusion  # noqa: E402


@pytest.mark.parametrize(
    ("capability", "sizes"),
    [
        (90, Sizes(4096, 14336, 32, 8, 128, 128256, False, "bfloat16")),
        (80, Sizes(576, 1500, 9, 3, 80, 1000, True, "float16")),
    ],
)
def test_they_compile(capability, sizes):
    for program in cuda.programs(sizes, capability).values():
        compiled = program.compile(capability)
        assert compiled.metadata.shared <= 99 << 10  # the least that a GPU from sm_80 on offers
        assert ("griddepcontrol.wait" in compiled.asm["ptx"]) == (capability == 90)


SMALL_HEADS = {"head_dim": 24, "hidden_size": 96, "intermediate_size": 600}
LLAMA_HEADS = {"head_dim": 128, "hidden_size": 4096, "num_attention_heads": 8}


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
    ],
    indirect=["gpu"],
)
def test_a_step_matches_the_model(monkeypatch, gpu, launches, kind, settings, dtype, length, bound):
    """The longer texts give a program two blocks, and then cross into the next program's."""
    model = tiny_model(kind, **{"initializer_range": 0.1} | settings).requires_grad_(False)
    for parameter in model.parameters():
        parameter += 0.3 * torch.randn_like(parameter) * (parameter.dim() == 1)
    model = model.to("cuda", getattr(torch, dtype))
    ids = torch.randint(160, (1, length + 2)).cuda()
    monkeypatch.setattr(cuda, "SPLITS", 2)
    monkeypatch.setattr(cuda, "_launchers", cuda._launchers.__wrapped__)
    _, past = step.prefill(model, ids[:, :-2])
    one = step.TorchStep(decoding.recognize(model, 0), past, length + 2)
    one.cache[:, :, :, length:] = torch.nan
    found = torch.cat([one(ids[:, i : i + 1]).clone() for i in (length, length + 1)])
    assert error(found, model(ids).logits[0, -2:]) < bound
    assert len(launches) == 2 * (2 * 5 + 1)  # run once, and captured once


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
    (found,), _ = fusion.Projections(list(model.values()), x)(x)
    assert error(found, expected) < 2e-3 and "few_rows" in dict(launches)
