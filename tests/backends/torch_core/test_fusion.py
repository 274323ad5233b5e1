import copy
import gc
import io
import pickle

import pytest

import qregistry as qr

torch = pytest.importorskip("torch")

from qregistry_torch_core.fusion import PROJECTIONS, arrange  # noqa: E402

NAMES = "q_proj", "k_proj", "v_proj"


def attention(spec, rows=(192, 64, 40), activations="auto"):
    torch.manual_seed(0)
    model = torch.nn.ModuleDict(zip(NAMES, (torch.nn.Linear(160, n) for n in rows), strict=True))
    model.k_proj.weight.data *= 50  # so that sharing one scale among the parts would show
    arrange(qr.quantize(model.requires_grad_(False), spec, activations=activations))
    return model


def launches(model):
    """How many products the layers take together. Their results must be exactly their own."""
    x = torch.randn(1, 160)
    results = [matmul(x) for matmul in PROJECTIONS.matmuls(list(model.values()), x)]
    expected = [layer(x) for layer in model.values()]
    assert torch.equal(torch.cat(results, 1), torch.cat(expected, 1))
    return len(results)


@pytest.mark.parametrize(
    "spec", ["wint4", "wint8", "nvfp4", "mxfp4", "tensor_wise_fp8", "block_wise_fp8", "w4a8"]
)
def test_fused_layers_give_the_same_bits(spec):
    assert launches(attention(spec, activations="native")) == 1


def test_layers_that_do_not_line_up_run_one_by_one():
    assert launches(attention("wint4", rows=(96, 64, 64))) == 3
    assert launches(attention({"quantization": "wint4", "rules": {"v_proj": "wint8"}})) == 3


def test_layers_with_different_input_scales_run_one_by_one():
    model = attention("wint8")
    for layer in model.values():
        weight = layer.quant_method.weight(layer)
        scheme = qr.Scheme(weight.scheme.weight, column_scale=True)
        scaled = weight.arrays() | {"column_scale": torch.full([160], 2.0).numpy()}
        layer.quant_method.store(layer, qr.QuantizedWeight(scheme, **scaled))
    arrange(model)
    assert launches(model) == 1
    model.v_proj.column_scale.view(torch.float32)[7] = 3
    assert launches(model) == 3


def test_there_is_one_copy_and_writes_reach_it():
    model, other = attention("wint4"), attention("wint4")
    x = torch.randn(1, 160)
    (fused,) = PROJECTIONS.matmuls(list(model.values()), x)
    addresses = [buffer.data_ptr() for buffer in model.buffers()]
    other.k_proj.codes ^= 0x1234
    model.load_state_dict(other.state_dict())
    arrange(model)
    gc.collect()
    assert [buffer.data_ptr() for buffer in model.buffers()] == addresses
    assert torch.equal(fused(x), torch.cat([layer(x) for layer in other.values()], 1))


def test_separated_buffers_are_noticed():
    model = attention("wint4")
    model.k_proj.codes = model.k_proj.codes ^ 0x1234
    assert launches(model) == 3


def test_savers_see_ordinary_tensors(tmp_path):
    model, file = attention("wint4"), io.BytesIO()
    pytest.importorskip("safetensors.torch").save_model(model, tmp_path / "model.safetensors")
    torch.save(model.k_proj.codes, file)
    assert file.tell() < 1.5 * model.k_proj.codes.nbytes


def test_copies_and_moves_stay_fused():
    model = attention("wint4")
    assert launches(copy.deepcopy(model)) == 1
    assert launches(copy.deepcopy(model).to(torch.bfloat16).float()) == 1
    state, other = model.state_dict(), pickle.loads(pickle.dumps(model))
    other.to("meta").to_empty(device="cpu").load_state_dict(state)
    assert launches(other) == 1


def test_a_copy_of_one_layer_leaves_its_siblings_alone():
    model, x = attention("wint4"), torch.randn(1, 160)
    addresses = [buffer.data_ptr() for buffer in model.buffers()]
    for clone in (copy.copy, copy.deepcopy):
        assert torch.equal(clone(model.k_proj)(x), model.k_proj(x))
    assert [buffer.data_ptr() for buffer in model.to("cpu").buffers()] == addresses


def test_shared_memory_stays_shared():
    model = attention("wint4").share_memory()
    assert all(buffer.is_shared() for buffer in model.buffers())
    launches(model)
