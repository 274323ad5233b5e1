"""What other quantizers export from an architecture computes what it does in their own hands."""

import pytest

import qregistry as qr
from architectures.catalog import TRANSLATION
from qregistry.loading.state import quantized_layers
from support import error

torch = pytest.importorskip("torch")

NOT_EXPORTABLE = {
    "FalconForCausalLM": "ModelOpt quantizes no FalconLinear",
    "DbrxForCausalLM": "ModelOpt exports no DbrxExperts",
    "RwkvForCausalLM": "ModelOpt exports the weights as the forward pass has divided them",
    "HYV4ForCausalLM": "ModelOpt gives the hyper-connections names that the class does not load",
}
NOT_COMPRESSIBLE = {
    "GPT2LMHeadModel": "compressed-tensors quantizes no Conv1D",
    "InklingForConditionalGeneration": "transformers cannot join packed layers to save them",
    "Kimi_K25ForConditionalGeneration": "transformers cannot reorder packed layers to save them",
}

# They also quantize routers and other modules that have their own forward pass.
pytestmark = pytest.mark.filterwarnings("ignore:.*they are dequantized")


def load(folder):
    model = qr.load(folder, backend="torch", device="cpu", activations="a16")
    assert list(quantized_layers(model))
    return model


def test_modelopt_fp8(architecture, tmp_path):
    mtq = pytest.importorskip("modelopt.torch.quantization")
    export = pytest.importorskip("modelopt.torch.export")
    if not architecture.inputs.keys() <= TRANSLATION.keys():
        pytest.skip("ModelOpt exports only models that run on tokens")
    if architecture.model_class in NOT_EXPORTABLE:
        pytest.skip(NOT_EXPORTABLE[architecture.model_class])
    model = architecture.build()
    model.config.architectures = [architecture.model_class]
    mtq.quantize(model, mtq.FP8_DEFAULT_CFG, architecture.run)
    exact_inputs = [{"quantizer_name": "*input_quantizer*", "enable": False}]
    with mtq.set_quantizer_by_cfg_context(model, exact_inputs):
        expected = architecture.run(model)
    export.export_hf_checkpoint(model, export_dir=tmp_path)
    # Its export divides where its forward pass multiplies, so a few ties round the other way.
    assert error(architecture.run(load(tmp_path)), expected) < 1e-3


def test_compressed_tensors_int4(architecture, tmp_path):
    ct = pytest.importorskip("compressed_tensors.quantization")
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization.utils import calculate_qparams

    model = architecture.build()
    weights = ct.QuantizationArgs(num_bits=4, strategy="group", group_size=32)
    head = model.get_output_embeddings()
    config = ct.QuantizationConfig(
        config_groups={"group_0": ct.QuantizationScheme(targets=["Linear"], weights=weights)},
        ignore=[
            name
            for name, each in model.named_modules()
            if each is head or getattr(each, "in_features", 0) % 32
        ],
    )
    if architecture.model_class in NOT_COMPRESSIBLE:
        pytest.skip(NOT_COMPRESSIBLE[architecture.model_class])
    ct.apply_quantization_config(model, config)
    for layer in model.modules():
        if hasattr(layer, "weight_scale"):
            groups = layer.weight.detach().unflatten(1, (-1, 32))
            layer.weight_scale.data = calculate_qparams(*groups.aminmax(dim=-1), weights)[0]
    compressor = ModelCompressor.from_pretrained_model(model, "pack-quantized")
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    compressor.decompress_model(model)
    assert error(architecture.run(load(tmp_path)), architecture.run(model)) < 1e-4
