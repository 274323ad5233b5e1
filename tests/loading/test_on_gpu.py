"""What loading on a GPU must not do: run the Hub's kernels unasked, or crowd ranks on one GPU."""

import importlib
import json

import pytest

import qregistry as qr
from generating import PROMPT, lively
from support import error

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.gpu

from qregistry.decoding.describe import describe  # noqa: E402
from qregistry_torch.transformers import decoding  # noqa: E402
from qregistry_torch.transformers.decoding.library import STEP  # noqa: E402
from qregistry_torch_core.backend import BACKEND  # noqa: E402


@pytest.fixture
def folder(tmp_path):
    lively().half().save_pretrained(tmp_path)
    return tmp_path


@pytest.fixture
def downloads(monkeypatch):
    """What is asked of the Hub. Each layer that comes back computes as the one it replaces."""
    if not transformers.utils.is_kernels_available():
        pytest.skip("this transformers downloads no kernels")
    layers = importlib.import_module("kernels._internals.layer.layer")
    asked = []

    def fetch_layer(repository, cls):
        asked.append(repository)
        forward = {"forward": lambda *arguments, **options: cls.forward(*arguments, **options)}
        return type("HubLayer", (torch.nn.Module,), forward)

    def fetch_kernel(repository, **options):
        asked.append(repository)
        raise FileNotFoundError(repository)

    monkeypatch.setattr(layers, "_get_layer_memoize", fetch_layer)
    monkeypatch.setattr(transformers.integrations.hub_kernels, "get_kernel_hub", fetch_kernel)
    return asked


@pytest.mark.parametrize("options", [{}, {"quantization": "wint8"}, {"trust_remote_code": True}])
def test_no_kernel_is_downloaded_unasked(folder, downloads, options):
    model = qr.load(folder, device="cuda", **options).train().eval()
    assert not downloads and describe(model, STEP, 10)


def ask_for_attention(folder, attention):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"attn_implementation": attention}))


@pytest.mark.parametrize("empty", [False, True])
@pytest.mark.parametrize("attention", ["kernels-community/flash-attn2", "flash_attention_2"])
def test_a_checkpoint_cannot_ask_for_a_kernel(folder, downloads, attention, empty):
    ask_for_attention(folder, attention)
    model = qr.load(folder, "wint8", device="cuda", dynamic_load_weight=empty)
    assert not downloads and model.config._attn_implementation == "sdpa"


def test_the_quantize_command_downloads_no_kernel(folder, downloads, cli, tmp_path_factory):
    ask_for_attention(folder, "kernels-community/flash-attn2")
    code, _, err = cli("quantize", folder, "-q", "wint8", "-o", tmp_path_factory.mktemp("o") / "o")
    assert code == 0 and not downloads, err


def test_a_sub_model_cannot_ask_for_a_kernel_either(tmp_path, downloads):
    attention = {"": "sdpa", "text_config": "kernels-community/flash-attn2"}
    sizes = {"num_hidden_layers": 1, "hidden_size": 32, "num_attention_heads": 2}
    config = transformers.CLIPConfig(text_config=sizes, vision_config=sizes)
    transformers.CLIPModel(config).save_pretrained(tmp_path)
    ask_for_attention(tmp_path, attention)
    with pytest.raises(qr.QuantizationError, match="flash-attn2.*trust_remote_code"):
        qr.load(tmp_path, device="cuda")
    assert not downloads


def test_the_users_choice_of_attention_is_honoured(folder, downloads):
    with pytest.raises(ValueError, match="kernels-community/flash-attn2"):
        qr.load(folder, device="cuda", attn_implementation="kernels-community/flash-attn2")
    assert downloads


def test_a_pipelines_text_encoder_downloads_no_kernel(tmp_path, downloads):
    diffusers = pytest.importorskip("diffusers")
    parts = dict.fromkeys(("scheduler", "vae", "tokenizer", "transformer"))
    diffusers.QwenImagePipeline(text_encoder=lively("qwen2"), **parts).save_pretrained(tmp_path)
    qr.load(tmp_path, device="cuda").text_encoder.train()
    assert not downloads
    qr.load(tmp_path, device="cuda", use_kernels=True)
    assert downloads


@pytest.mark.parametrize(
    "load",
    [
        lambda folder: qr.load(folder, device="cuda", use_kernels=True),
        lambda folder: transformers.AutoModelForCausalLM.from_pretrained(
            folder, device_map="cuda", use_kernels=True
        ),
    ],
)
def test_a_model_with_the_hubs_kernels_keeps_the_fused_step(folder, downloads, load):
    model = load(folder)
    assert downloads and "forward" in vars(model.model.norm)
    decoding.check_step(model)
    model.model.norm.forward = lambda x: x
    with pytest.raises(qr.QuantizationError, match="LlamaRMSNorm is replaced"):
        decoding.check_step(model)


@pytest.mark.parametrize("device_map", ["auto", {"": 0}], ids=str)
def test_a_device_map_is_honoured(folder, device_map):
    ids = torch.tensor([PROMPT], device="cuda")
    expected = qr.load(folder, "wint4", device="cpu", activations="a16")(ids.cpu()).logits
    assert error(qr.load(folder, "wint4", device_map=device_map)(ids).logits, expected) < 5e-3


@pytest.mark.parametrize("launcher", [True, False])
@pytest.mark.parametrize("device", [None, "cuda", torch.device("cuda")], ids=repr)
def test_each_rank_takes_its_own_gpu(folder, monkeypatch, device, launcher):
    monkeypatch.setattr(type(BACKEND), "rank", lambda self, size: 1)
    if launcher:
        monkeypatch.setenv("LOCAL_RANK", "1")
    own = 1 % torch.cuda.device_count()
    with torch.cuda.device(0):
        model = qr.load(folder, "wint8", device=device, tensor_parallel_size=2)
        assert torch.cuda.current_device() == own
    assert {tensor.device.index for tensor in model.state_dict().values()} == {own}
