"""A paddleformers model on a GPU."""

import pytest

import qregistry as qr
from qregistry.loading.library import language_library
from support import DATA

pytestmark = pytest.mark.gpu


def test_paddleformers_generates_on_the_gpu_what_it_does_on_the_cpu(paddle_gpu):
    texts = {"cpu": [], "cuda": []}
    for device, tokens in texts.items():
        folder = DATA / "checkpoints" / "ct-w4a16"
        model = qr.load(folder, backend="paddle", device=device, dtype="float32")
        language_library(model).generate(model, [5, 17, 42], 3, tokens.append)
    assert all(buffer.place.is_gpu_place() for buffer in model.buffers())
    assert len(texts["cuda"]) == 3 and texts["cuda"] == texts["cpu"]
