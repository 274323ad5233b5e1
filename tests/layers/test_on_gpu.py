"""Packed layers on a GPU: moving there, looking up rows, and being offloaded from it."""

import copy
import gc

import pytest

import qregistry as qr
from qregistry.loading.state import quantized_layers
from support import MOE_MODELS, error, run_python, tiny_model

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.gpu

IDS = torch.tensor([[3, 14]])
SMALL = {"num_hidden_layers": 2, "intermediate_size": 128}


def test_q_k_and_v_stay_fused_on_the_way_to_the_gpu_and_back():
    from qregistry_torch_core.fusion import PROJECTIONS

    model = qr.quantize(tiny_model().bfloat16(), "wint4")
    for move in (lambda m: m.cuda(), copy.deepcopy, lambda m: m.to("cpu")):
        model = move(model)
        attention = model.model.layers[1].self_attn
        layers = [attention.q_proj, attention.k_proj, attention.v_proj]
        x = torch.randn(1, 128).to(model.device, torch.bfloat16)
        (fused,) = PROJECTIONS.matmuls(layers, x)
        weight = torch.cat([layer.dequantize() for layer in layers])
        assert error(fused(x), x.float() @ weight.T) < 0.01


def test_a_buffer_left_on_the_cpu_is_refused():
    layer = qr.quantize(torch.nn.Linear(128, 64), "wint4").cuda()
    layer.scales = layer.scales.cpu()
    with torch.no_grad(), pytest.raises(qr.QuantizationError, match="scales.* is on cpu"):
        layer(torch.ones(1, 128, device="cuda"))


def embedding(framework_nn, spec):
    rules = {"quantization": "wint4", "rules": {"embed_tokens": spec}}
    holder = getattr(framework_nn, "ModuleDict", None) or framework_nn.LayerDict
    model = holder({"embed_tokens": framework_nn.Embedding(100, 256)})
    return qr.quantize(model, rules)["embed_tokens"]


@pytest.mark.parametrize(
    "spec",
    ["wint4", "nvfp4", {"quantization": "block_wise_fp8", "weight_block_size": [24, 40]}],
    ids=str,
)
def test_a_graph_can_hold_an_embedding(spec):
    layer = embedding(torch.nn, spec)
    table, ids, graph = layer.dequantize(), IDS.cuda(), torch.cuda.CUDAGraph()
    layer.cuda()(ids)
    with torch.cuda.graph(graph):  # which refuses every wait and upload
        rows = layer(ids)
    ids.copy_(torch.tensor([[99, 0]]))
    graph.replay()
    assert torch.equal(rows.cpu(), table[torch.tensor([[99, 0]])])


def test_a_paddle_embedding_gives_its_rows():
    paddle = pytest.importorskip("paddle")
    before = paddle.get_device()
    paddle.set_device("gpu")
    try:
        layer = embedding(paddle.nn, "nvfp4")
        rows = layer(paddle.to_tensor([99, 0]))
        assert rows.place.is_gpu_place()
        assert (rows.numpy() == layer.dequantize().numpy()[[99, 0]]).all()
    finally:
        paddle.set_device(before)


def test_an_id_out_of_range_is_an_error():
    """In a process of its own, since a failed assertion leaves the GPU unusable."""
    program = """
import torch, qregistry as qr
model = torch.nn.ModuleDict({"embed_tokens": torch.nn.Embedding(100, 128)})
qr.quantize(model, {"quantization": "wint4", "rules": {"embed_tokens": "wint4"}}).cuda()
try:
    model.embed_tokens(torch.tensor([100], device="cuda")).cpu()
except RuntimeError as error:
    print(error)
"""
    output = run_python("-c", program)
    assert "outside that range" in output or "device-side assert" in output


def allocated():
    gc.collect()
    return torch.cuda.memory_allocated()


@pytest.mark.parametrize(
    ("model_type", "way", "place", "offload_buffers"),
    [
        ("llama", "load", "cpu", True),
        ("llama", "dispatch", "cpu", False),
        ("mixtral", "load", "disk", False),
        ("mixtral", "dispatch", "disk", True),
    ],
)
def test_offloaded_packed_weights_leave_the_gpu(tmp_path, model_type, way, place, offload_buffers):
    accelerate = pytest.importorskip("accelerate")
    settings = MOE_MODELS.get(model_type, {}) | SMALL
    tiny_model(model_type, **settings).bfloat16().save_pretrained(tmp_path / "float")
    spec = {"quantization": "wint4", "rules": {"embed_tokens": "wint8"}}
    model = qr.load(tmp_path / "float", spec, device="cuda")
    with torch.no_grad():
        expected = model(IDS.cuda()).logits.cpu()
    leaving = [model.model.embed_tokens, model.model.layers[1]]
    nbytes = sum(buffer.nbytes for part in leaving for buffer in part.buffers())
    del leaving
    resident = allocated()

    staying = "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"
    places = dict.fromkeys(staying, "cuda:0")
    places |= dict.fromkeys(("model.embed_tokens", "model.layers.1"), place)
    options = {"device_map": places, "offload_buffers": offload_buffers}
    if way == "load":
        model = qr.load(tmp_path / "float", spec, offload_folder=tmp_path / "offload", **options)
    else:
        accelerate.dispatch_model(model, offload_dir=tmp_path / "offload", **options)
    with torch.no_grad():
        assert torch.equal(model(IDS.cuda()).logits.cpu(), expected)
    assert all(layer.codes.is_cpu for _, layer in quantized_layers(model.model.layers[1]))
    assert allocated() <= resident - nbytes

    weight, layer = torch.randn(128, 128), model.model.layers[1].self_attn.o_proj
    qr.update_weights(model, {"model.layers.1.self_attn.o_proj.weight": weight})
    assert layer.codes.is_cpu and error(layer.dequantize(), weight) < 0.11
