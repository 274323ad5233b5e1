import pytest

pytest.importorskip("triton")
pytest.importorskip("cuda.bindings")

from cuda.interpreter import interpreted


@pytest.fixture
def gpu(tmp_path, monkeypatch):
    """The interpreter as a GPU of four multiprocessors, with a cache of its own."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    with interpreted(processors=4) as gpu:
        gpu.strict = True
        yield gpu
