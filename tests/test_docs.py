"""The manual's examples run, and its links lead somewhere."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from qregistry.config.base import METHODS
from support import DATA, ROOT, tiny_model

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TEXT = "the cat sat on the mat and the dog ran to the old house by the river . " * 120

PLAIN_COMMAND = re.compile(r"qregistry (\w+ my-model[^|>]*)")
# CI runs these by themselves, `make test-packages` installs, and `make test-vllm` serves.
RUN_ELSEWHERE = ("make ", "pip ", "vllm ", "python benchmarks/")
NOT_CODE = ("text", "json", "jsonl", "toml", "yaml")
NEEDS = {"export": "onnxruntime", "torchrun": "torch", "my-pipeline": "diffusers"}


def examples(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.M | re.S)


# A released page's examples must keep running, also once today's page has others.
CURRENT = [examples(page) for page in PAGES]
RELEASED = [
    page for page in sorted(DATA.glob("release-*/manual/*")) if examples(page) not in CURRENT
]


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    """What the examples call "my-model" and "text.txt"."""
    folder, model = tmp_path_factory.mktemp("docs"), tiny_model(max_position_embeddings=1024)
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = ["<pad>", "<s>", "</s>", "<unk>", *sorted(set(TEXT.split()))]
    words += [f"w{i}" for i in range(model.config.vocab_size - len(words))]
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    special = dict(zip(("pad_token", "bos_token", "eos_token", "unk_token"), words, strict=False))
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(
        folder / "my-model"
    )
    model.save_pretrained(folder / "my-model")
    (folder / "text.txt").write_text(TEXT)
    return folder


def save_pipeline(folder):
    """What the examples call "my-pipeline"."""
    import diffusers
    import transformers

    words = transformers.AutoTokenizer.from_pretrained("my-model", model_max_length=8)
    text = transformers.CLIPTextConfig(
        vocab_size=len(words), hidden_size=32, num_hidden_layers=1, num_attention_heads=2
    )
    unet = diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(32,),
        down_block_types=("CrossAttnDownBlock2D",),
        up_block_types=("CrossAttnUpBlock2D",),
        cross_attention_dim=32,
    )
    scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    parts = diffusers.AutoencoderKL(), transformers.CLIPTextModel(text), words, unet, scheduler
    diffusers.StableDiffusionPipeline(*parts, None, None, None, False).save_pretrained(folder)


def run_in_shell(line):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    done = subprocess.run(
        ["bash", "-o", "pipefail", "-c", line.removeprefix(".venv/bin/")],
        env=os.environ | {"PATH": path},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, (line, done.stderr[-2000:])


def case(page):
    downloads = page in PAGES and any("HuggingFaceTB/" in code for _, code in examples(page))
    marks = [pytest.mark.hub] if downloads else []
    return pytest.param(page, id=str(page.relative_to(ROOT)), marks=marks)


@pytest.mark.slow
@pytest.mark.parametrize("page", [case(page) for page in PAGES + RELEASED])
def test_examples_run(page, workspace, tmp_path, monkeypatch, cli):
    """All of today's pages. Of a released page's commands, those on "my-model"."""
    monkeypatch.chdir(shutil.copytree(workspace, tmp_path / "here"))
    Path("examples").symlink_to(ROOT / "examples")
    scope, known = {"__name__": "example"}, set(METHODS.names())
    for language, code in examples(page):
        libraries = (
            re.findall(r"^(?:import|from) (\w+)", code, re.M) if language == "python" else []
        )
        for library in [*libraries, *(NEEDS[word] for word in NEEDS if word in code)]:
            pytest.importorskip(library)
        if "my-pipeline" in code and not Path("my-pipeline").exists():
            save_pipeline("my-pipeline")
        if name := re.match(r"# (\S+\.(yaml|py))\n", code):
            Path(name[1]).write_text(code)
        elif language == "python":
            exec(compile(code, str(page), "exec"), scope)
        elif language == "sh":
            for line in code.replace("\\\n", "").splitlines():
                if command := PLAIN_COMMAND.fullmatch(line):
                    status, _, message = cli(*shlex.split(command[1], comments=True))
                    assert status == 0, (line, message)
                elif page in PAGES and not line.startswith(RUN_ELSEWHERE):
                    run_in_shell(line)
    for name in set(METHODS.names()) - known:
        METHODS.remove(name)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_example_escapes_being_run(page):
    assert {language for language, _ in examples(page)} <= {"python", "sh", *NOT_CODE}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
