"""Packing, reading and multiplying by weights with no layer."""

import numpy as np
import pytest

import qregistry as qr
from support import DATA, error, read_tensors, to_numpy, write_checkpoint

PER_ROW = qr.Scheme(qr.Grid("int8", (1, -1)), algorithm="rtn")
ATTENTION, MLP = "model.layers.0.self_attn", "model.layers.0.mlp"


def exact(rng, *shape):
    """Weights that int8 with a scale per row holds exactly."""
    codes = rng.integers(-127, 128, shape)
    codes[..., 0] = 127
    return (codes / 64).astype(np.float32)


def addresses(packed):
    return [tensor.data_ptr() for tensor in packed.buffers.values()]


def reference(name):
    folder = DATA / "checkpoints" / name
    expected = read_tensors(folder / "expected.safetensors")
    return qr.WeightReader(folder), lambda layer: expected[f"weight.{layer}"]


def test_a_packed_weight_multiplies_as_numpy_does(framework, rng):
    weight, bias, x = exact(rng, 70, 200), exact(rng, 70), rng.standard_normal((2, 3, 200))
    packed = qr.pack_weight(framework.tensor(weight), PER_ROW)
    y = qr.multiply(framework.tensor(x), packed, framework.tensor(bias))
    assert error(y, x @ weight.T + bias) < 1e-5
    assert np.array_equal(to_numpy(packed.dequantize()), weight)


@pytest.mark.parametrize("activations", ["native", "a16"])
def test_a_flag_gives_the_bits_of_a_layer(framework, rng, activations):
    weight, x = exact(rng, 64, 256), framework.tensor(rng.standard_normal((3, 256)))
    layer = qr.quantize(framework.linear(weight), "w4a8", activations=activations)
    packed = qr.pack_weight(weight, "w4a8", like=x)
    y = qr.multiply(x, packed, activations=activations)
    assert np.array_equal(to_numpy(y), to_numpy(layer(x)))


def test_a_stack_applies_each_tokens_experts_and_gives_zeros_for_absent_ones(framework, rng):
    weights, bias, x = exact(rng, 3, 64, 128), exact(rng, 3, 64), rng.standard_normal((2, 128))
    packed = qr.pack_weight(framework.tensor(weights), PER_ROW)
    experts = framework.tensor(np.array([2, -1, 0, 3]), "int64")
    y = to_numpy(qr.multiply(framework.tensor(x), packed, framework.tensor(bias), experts))
    assert (
        error(y[::2], np.stack([weights[2] @ x[0] + bias[2], weights[0] @ x[1] + bias[0]])) < 1e-5
    )
    assert not y[1::2].any()


def test_an_update_moves_no_address_and_a_bad_one_changes_nothing(framework, rng):
    first, second, third = exact(rng, 3, 2, 64, 128)
    packed = qr.pack_weight(framework.tensor(first), PER_ROW)
    before = addresses(packed)
    packed.update(framework.tensor(second))
    assert np.array_equal(to_numpy(packed.dequantize()), second)
    packed.update([qr.quantize_weight(each, PER_ROW) for each in third])
    damaged = first.copy()
    damaged[1, 0, 0] = np.nan
    other_scheme = [qr.quantize_weight(first[0], PER_ROW), qr.quantize_weight(first[1], "wint4")]
    for bad in (damaged, other_scheme, first[:1], first[0], first[:, :32]):
        with pytest.raises(qr.QuantizationError):
            packed.update(bad)
    assert np.array_equal(to_numpy(packed.dequantize()), third)
    assert addresses(packed) == before


def test_an_engine_can_own_the_buffers_and_compile_the_call(rng):
    torch = pytest.importorskip("torch")
    first, second = exact(rng, 2, 64, 128)
    packed, owner = qr.pack_weight(first, PER_ROW), torch.nn.Module()
    for name, tensor in packed.buffers.items():
        owner.register_buffer(name, tensor.clone())
    packed.buffers = dict(owner.named_buffers())
    compiled = torch.compile(lambda x: qr.multiply(x, packed), backend="aot_eager", fullgraph=True)
    assert error(compiled(torch.eye(128)), first.T) < 1e-6
    owner.load_state_dict(qr.pack_weight(second, PER_ROW).buffers)
    assert error(compiled(torch.eye(128)), second.T) < 1e-6


@pytest.mark.parametrize(
    ("weight", "quantization", "name", "message"),
    [
        (np.ones((8, 32)), None, "fc", "needs a quantization"),
        (np.ones((8, 32)), "wint8", "lm_head", "leaves 'lm_head' in float"),
        (np.ones(8), "wint8", "fc", "a matrix"),
        ([], "wint8", "fc", "a matrix"),
        ([np.ones((8, 32)), np.ones((4, 32))], "wint8", "fc", "like experts"),
        (qr.QuantizedWeight.zero(PER_ROW, (8, 32)), "wint4", "fc", "quantized already"),
    ],
)
def test_what_cannot_be_packed_is_refused(weight, quantization, name, message):
    with pytest.raises(qr.QuantizationError, match=message):
        qr.pack_weight(weight, quantization, name=name)


@pytest.mark.parametrize("name", ["ct-w4a16", "fp8-block", "gptq-int4-desc-act"])
def test_a_rank_reads_its_slice_of_the_producers_weight(name, framework):
    reader, expected = reference(name)
    layer, like = f"{ATTENTION}.k_proj", framework.tensor(np.zeros(1))
    for axis, split in enumerate(("rows", "columns")):
        for rank, part in enumerate(np.split(expected(layer), 2, axis)):
            packed = qr.pack_weight(reader.read(layer, rank, 2, split), like=like)
            x = framework.tensor(np.eye(part.shape[1]))
            assert error(qr.multiply(x, packed, activations="a16"), part.T) < 1e-5


def test_chosen_experts_are_read_fused_and_sliced():
    reader, expected = reference("fp8-block-qwen3-moe")
    chosen = reader.read_experts(f"{MLP}.experts.gate_up_proj", [0, 2], rank=1, size=2)
    _, up = np.split(to_numpy(qr.pack_weight(chosen).dequantize())[1], 2)
    assert error(up, np.split(expected(f"{MLP}.experts.2.up_proj"), 2)[1]) < 1e-6


@pytest.mark.parametrize("stored_fused", [False, True])
@pytest.mark.parametrize("quantization", [None, "wint8"])
def test_ranks_that_outnumber_the_kv_heads_share_them(stored_fused, quantization, rng, tmp_path):
    q, k, v = exact(rng, 128, 64), exact(rng, 64, 64), exact(rng, 64, 64)
    parts = {"qkv": np.concatenate([q, k, v])} if stored_fused else {"q": q, "k": k, "v": v}
    tensors = {f"{ATTENTION}.{name}_proj.weight": part for name, part in parts.items()}
    write_checkpoint(tmp_path, {"num_attention_heads": 4, "num_key_value_heads": 2}, tensors)
    reader = qr.WeightReader(tmp_path, quantization)
    for rank, head in enumerate([0, 0, 1, 1]):
        found = reader.read(f"{ATTENTION}.qkv_proj", rank, 4, kv_heads=2)
        expected = [np.split(q, 4)[rank], np.split(k, 2)[head], np.split(v, 2)[head]]
        assert error(found.dequantize() if quantization else found, np.concatenate(expected)) < 1e-2
    with pytest.raises(qr.QuantizationError, match="2 heads cannot be divided over 3"):
        reader.read(f"{ATTENTION}.k_proj", 0, 3, kv_heads=2)
    with pytest.raises(qr.QuantizationError, match="q_proj: its width 128 is not 3 times"):
        reader.read(f"{ATTENTION}.q_proj", 0, 3)


@pytest.mark.parametrize("quantization", ["wint4", "tensor_wise_fp8", "nvfp4"])
def test_floats_are_quantized_alike_for_any_number_of_ranks(quantization, rng, tmp_path):
    layer = f"{MLP}.down_proj"
    write_checkpoint(tmp_path, {}, {f"{layer}.weight": rng.standard_normal((64, 256), "f")})
    reader = qr.WeightReader(tmp_path, quantization)
    parts = [reader.read(layer, rank, 4, "columns").dequantize() for rank in range(4)]
    assert np.array_equal(np.concatenate(parts, axis=1), reader.read(layer).dequantize())


@pytest.mark.gpu
def test_a_cuda_graph_holds_a_stacks_multiply_and_sees_an_update(rng):
    torch = pytest.importorskip("torch")
    first, second = exact(rng, 2, 2, 64, 128)
    x = torch.eye(128, dtype=torch.float16, device="cuda")[:2]
    experts = torch.tensor([1, 0], device="cuda")
    packed = qr.pack_weight(first, PER_ROW, like=x)
    qr.multiply(x, packed, experts=experts)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = qr.multiply(x, packed, experts=experts)
    packed.update(second)
    graph.replay()
    assert error(y, np.stack([second[1, :, 0], second[0, :, 1]])) < 1e-3


@pytest.mark.parametrize("in_place", [False, True])
def test_a_buffer_that_is_replaced_after_a_call_is_checked_again(in_place):
    torch = pytest.importorskip("torch")
    packed = qr.pack_weight(torch.randn(64, 128), "wint4")
    x = torch.randn(1, 128)
    expected = qr.multiply(x, packed)
    codes = packed.buffers["codes"]
    kept = codes.clone()
    if in_place:
        codes.data = kept[:, :, :1].clone()
    else:
        packed.buffers["codes"] = kept[:, :, :1].clone()
    with pytest.raises(qr.QuantizationError, match="the buffer `codes`"):
        qr.multiply(x, packed)
    packed.buffers["codes"] = kept
    assert torch.equal(qr.multiply(x, packed), expected)
