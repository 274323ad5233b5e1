"""The manual's examples run, and its links lead somewhere."""

import re
import shlex
import shutil

import pytest

from qregistry.config.base import METHODS
from support import DATA, ROOT, tiny_model

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TEXT = "the cat sat on the mat and the dog ran to the old house by the river . " * 120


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


@pytest.mark.parametrize("page", PAGES + RELEASED, ids=lambda page: str(page.relative_to(ROOT)))
def test_examples_run(page, workspace, tmp_path, monkeypatch, cli):
    """Python blocks, YAML blocks that name their file, and the commands on "my-model"."""
    monkeypatch.chdir(shutil.copytree(workspace, tmp_path / "here"))
    scope, known = {"__name__": "example"}, set(METHODS.names())
    for language, code in examples(page):
        for library in re.findall(r"^(?:import|from) (\w+)", code, re.M) * (language == "python"):
            pytest.importorskip(library)
        if "export" in code:
            pytest.importorskip("onnxruntime")
        if language == "python":
            exec(compile(code, str(page), "exec"), scope)
        elif language == "yaml" and (name := re.match(r"# (\S+\.yaml)", code)):
            (tmp_path / "here" / name[1]).write_text(code)
        elif language in ("sh", "bash", "console"):
            for line in re.findall(r"^qregistry (\w+ my-model.*)", code.replace("\\\n", ""), re.M):
                status, _, message = cli(*shlex.split(line, comments=True))
                assert status == 0, (line, message)
    for name in set(METHODS.names()) - known:
        METHODS.remove(name)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
