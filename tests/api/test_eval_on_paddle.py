"""`eval` and model cards on Paddle, whose model library has only causal language models."""

import pytest

import qregistry as qr
from qregistry.checkpoint import Checkpoint

pytest.importorskip("paddleformers")


def test_the_model_writes_its_own_text_and_the_size_is_the_files(language_model, cli, tmp_path):
    options = {"windows": 2, "length": 16, "backend": "paddle"}
    four, eight = qr.evaluate(language_model, ["wint4", "wint8"], **options)
    assert "own text" in four.inputs and 0 < eight.kl < four.kl / 20
    assert cli("quantize", language_model, "-q", "wint4", "-o", tmp_path)[0] == 0
    assert four.bytes == sum(header.nbytes for header in Checkpoint.of(tmp_path).tensors.values())


def test_a_saved_model_has_a_card(language_model, tmp_path):
    qr.load(language_model, "wint4", backend="paddle").save_pretrained(tmp_path)
    assert "Method: `wint4`" in (tmp_path / "README.md").read_text()
