import pytest

pytest.importorskip("triton")
pytest.importorskip("cuda.bindings")
