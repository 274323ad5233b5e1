import copy
import json
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import qregistry as qr
from qregistry import steps
from qregistry.loading.state import quantized_layers
from support import error

torch, diffusers = pytest.importorskip("torch"), pytest.importorskip("diffusers")

OFF = {"cosmos3_mixed_precision": {"enabled": False}}


def quiet(pipeline):
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def flux():
    torch.manual_seed(0)
    transformer = diffusers.FluxTransformer2DModel(
        patch_size=1,
        in_channels=16,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=32,
        pooled_projection_dim=32,
        axes_dims_rope=(4, 4, 8),
    )
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    return quiet(diffusers.FluxPipeline(scheduler, *[None] * 5, transformer.eval()))


def flux_call(seed=0, guided=False, **more):
    generator = torch.Generator().manual_seed(seed)
    call = {"height": 64, "width": 64, "num_inference_steps": 10, "output_type": "latent"}
    for prefix in ("", "negative_")[: 1 + guided]:
        call[f"{prefix}prompt_embeds"] = torch.randn(1, 8, 32, generator=generator)
        call[f"{prefix}pooled_prompt_embeds"] = torch.randn(1, 32, generator=generator)
    return call | {"true_cfg_scale": 1 + guided} | more


def latent(pipeline, **more):
    return pipeline(**flux_call(**more), generator=torch.Generator().manual_seed(0)).images


def dit(scheduler):
    torch.manual_seed(0)
    transformer = diffusers.DiTTransformer2DModel(
        num_attention_heads=2, attention_head_dim=16, num_layers=2, sample_size=8, out_channels=4
    )
    return quiet(diffusers.DiTPipeline(transformer.eval(), diffusers.AutoencoderKL(), scheduler))


def watch(denoiser):
    """A letter for each call of the denoiser, from what one of its layers really computes."""
    seen = []

    def note(layer, args, output):
        plain = torch.nn.functional.linear(args[0], layer.dequantize(), layer.bias)
        seen.append("a" if error(output, plain) < 1e-5 else "n")

    layers = dict(quantized_layers(denoiser))
    layers[next(name for name in layers if name.endswith("to_q"))].register_forward_hook(note)
    return seen


def prepared(pipeline, flag="fp8"):
    return steps.attach(qr.quantize(pipeline, flag, activations="native"))


@pytest.mark.parametrize("guided", [False, True])
def test_flux(guided):
    pipeline = prepared(flux())
    seen = watch(pipeline.transformer)
    for _ in range(2):
        latent(pipeline, guided=guided)
    assert "".join(seen) == "".join(letter * (1 + guided) for letter in "aaannnnaaa") * 2


@pytest.mark.parametrize(
    ("scheduler", "count", "expected"),
    [
        ("DDIMScheduler", 8, "aaannaaa"),
        ("HeunDiscreteScheduler", 5, "aaannnaaa"),
        ("UniPCMultistepScheduler", 7, "aaanaaa"),
        ("DDIMScheduler", 1, "a"),
    ],
)
def test_dit_with_a_scheduler_swapped_in(scheduler, count, expected):
    pipeline = prepared(dit(diffusers.DDPMScheduler()))
    pipeline.scheduler = getattr(diffusers, scheduler)()
    seen = watch(pipeline.transformer)
    pipeline([1], guidance_scale=4.0, num_inference_steps=count, output_type="np")
    assert "".join(seen) == expected


@pytest.mark.parametrize(
    ("scheduler", "expected"), [("DDIMScheduler", "annna"), ("HeunDiscreteScheduler", "annnnnnna")]
)
def test_a_loop_that_starts_partway(scheduler, expected):
    unet = diffusers.UNet2DConditionModel(
        sample_size=32,
        block_out_channels=(32,),
        down_block_types=("CrossAttnDownBlock2D",),
        up_block_types=("UpBlock2D",),
        layers_per_block=1,
        cross_attention_dim=32,
    )
    parts = diffusers.AutoencoderKL(), None, None, unet, getattr(diffusers, scheduler)(), None, None
    pipeline = quiet(diffusers.StableDiffusionImg2ImgPipeline(*parts, None, False))
    steps.attach(qr.quantize(pipeline, "fp8", activations="native"), steps.StepPolicy(1, 1))
    seen = watch(unet)
    given = {"prompt_embeds": torch.randn(1, 4, 32), "image": torch.rand(1, 4, 8, 8)}
    pipeline(**given, strength=0.5, num_inference_steps=10, guidance_scale=1, output_type="latent")
    assert "".join(seen) == expected


def test_an_exception_in_mid_loop_resets():
    pipeline = prepared(flux())
    before = latent(pipeline)

    def fail(*_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        latent(pipeline, callback_on_step_end=fail)
    assert {layer.quant_method.mode() for _, layer in quantized_layers(pipeline.transformer)} == {
        "native"
    }
    assert torch.equal(latent(pipeline), before)


def test_two_requests_share_one_denoiser():
    first = prepared(flux())
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    second = steps.attach(quiet(diffusers.FluxPipeline(scheduler, *[None] * 5, first.transformer)))
    expected, paused, resume = latent(first), threading.Event(), threading.Event()

    def pause(pipeline, step, *_):
        if step == 4:
            paused.set()
            resume.wait(60)
        return {}

    with ThreadPoolExecutor() as pool:
        slow = pool.submit(latent, first, callback_on_step_end=pause)
        paused.wait(60)
        meanwhile = latent(second)
        resume.set()
    assert torch.equal(meanwhile, expected)
    assert torch.equal(slow.result(), expected)


def test_copies_of_a_pipeline_keep_the_policy():
    pipeline = prepared(flux())
    expected = latent(pipeline)
    assert isinstance(pipeline, diffusers.FluxPipeline)
    for twin in (copy.deepcopy(pipeline), pickle.loads(pickle.dumps(pipeline))):
        assert torch.equal(latent(twin), expected)


@pytest.mark.parametrize("flag", ["fp8", "nvfp4"])
def test_the_policy_pays(flag):
    pipeline = flux()
    exact = latent(pipeline)
    all_native = error(latent(qr.quantize(pipeline, flag, activations="native")), exact)
    assert 0 < error(latent(steps.attach(pipeline)), exact) < all_native


def test_calibrate_save_and_load(tmp_path):
    pipeline, folder = flux(), tmp_path / "out"
    qr.quantize(pipeline, "tensor_wise_fp8", [flux_call(1)], activations="native")
    assert all(
        x.quant_method.scheme.input.static for _, x in quantized_layers(pipeline.transformer)
    )
    all_native = latent(pipeline)
    qr.save(steps.attach(pipeline, {"first_steps": 2}), folder, "modelopt")
    path = folder / "transformer" / "config.json"
    config = json.loads(path.read_text())
    block = config["quantization_config"]
    assert steps.resolve_step_policy(block) == (steps.StepPolicy(2, 3), "checkpoint")
    assert torch.equal(latent(qr.load(folder, activations="native")), latent(pipeline))
    assert steps.schedule_of(qr.load(path.parent)).policy == steps.StepPolicy(2, 3)
    with pytest.raises(qr.QuantizationError, match="is not empty"):
        qr.save(pipeline, folder)

    block["runtime"]["diffusion_step_policy"]["overlap"] = "native"
    path.write_text(json.dumps(config))
    with pytest.raises(qr.QuantizationError, match="transformer.*overlap: Input should be 'a16'"):
        qr.load(folder)
    plain = qr.load(folder, activations="native", additional_config=OFF)
    assert torch.equal(latent(plain), all_native)


@pytest.mark.parametrize(
    ("flag", "dtype"), [("wint4", "float32"), ("mixed_nvfp4", "bfloat16"), (None, "bfloat16")]
)
def test_loading_equals_quantizing(tmp_path, flag, dtype):
    dit(diffusers.DDIMScheduler()).to(getattr(torch, dtype)).save_pretrained(tmp_path)
    usual = diffusers.DiffusionPipeline.from_pretrained(tmp_path, dtype=getattr(torch, dtype))
    pipelines = qr.load(tmp_path, flag), qr.quantize(usual, flag)
    found, expected = (
        each([1], num_inference_steps=2, generator=torch.manual_seed(0), output_type="np").images
        for each in pipelines
    )
    assert (found == expected).all()
    assert pipelines[0].transformer.dtype == getattr(torch, dtype)
    assert any(quantized_layers(pipelines[0].transformer)) == bool(flag)
    assert not any(quantized_layers(pipelines[0].vae))


def test_diffusers_own_save_method_writes_a_checkpoint(tmp_path):
    pipeline = prepared(flux())
    pipeline.save_pretrained(tmp_path)
    assert torch.equal(latent(qr.load(tmp_path, activations="native")), latent(pipeline))


def test_a_pipeline_keeps_its_files_and_its_keywords(tmp_path):
    source, out = tmp_path / "float", tmp_path / "out"
    flux().save_pretrained(source)
    (source / "LICENSE").write_text("terms")
    (source / "flux1-dev.safetensors").write_text("the float model again")
    with pytest.raises(qr.QuantizationError, match="no KV cache"):
        qr.load(source, "wint8", kv_cache="int8")
    pipeline = qr.load(source, "wint8")
    with pytest.raises(qr.QuantizationError, match="is the source"):
        qr.save(pipeline, source, overwrite=True)
    qr.save(pipeline, out, shard_bytes=20_000)
    assert len(list(out.glob("transformer/*.safetensors"))) > 1
    qr.save(pipeline, out, overwrite=True)
    assert len(list(out.glob("transformer/*.safetensors*"))) == 1
    assert {path.name for path in out.glob("[!.]*") if path.is_file()} == {
        "LICENSE",
        "README.md",
        "model_index.json",
    }
    assert "MB in the quantized parts" in (out / "README.md").read_text()
    assert torch.equal(latent(qr.load(out)), latent(pipeline))


def test_a_hub_id_in_the_cache(tmp_path):
    repo, commit, pipeline = tmp_path / "models--someone--flux", "0" * 40, flux()
    pipeline.save_pretrained(repo / "snapshots" / commit)
    (repo / "refs").mkdir()
    (repo / "refs" / "main").write_text(commit)
    loaded = qr.load("someone/flux", "wint8", cache_dir=tmp_path, local_files_only=True)
    assert torch.equal(latent(loaded), latent(qr.quantize(pipeline, "wint8")))


def test_cosmos3_reasoner_is_the_understanding_path():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "head_dim": 16, "vocab_size": 16}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_hidden_layers": 1}
    model = diffusers.Cosmos3OmniTransformer(**sizes, **heads)
    steps.attach(qr.quantize(model, "fp8", activations="native"))
    fixed = {n for n, layer in quantized_layers(model) if layer.quant_method.mode() == "a16"}
    assert fixed == {
        *(f"layers.0.self_attn.to_{part}" for part in ("q", "k", "v", "out")),
        *(f"layers.0.mlp.{part}_proj" for part in ("gate", "up", "down")),
    }


def test_bad_input(tmp_path):
    with pytest.raises(qr.QuantizationError, match="no layer quantizes them"):
        steps.attach(flux())
    with pytest.raises(qr.QuantizationError, match="list of prompts"):
        qr.quantize(flux(), "fp8", calibration="self")
    config = {"_diffusers_version": "0.44.0", "_class_name": "utils"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(qr.QuantizationError, match="diffusers has no model 'utils'"):
        qr.load(tmp_path)
