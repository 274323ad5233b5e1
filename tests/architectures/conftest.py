"""Each test runs on a sample of the architectures, or with `--all-architectures` on all."""

import pytest

from architectures.catalog import ARCHITECTURES, SAMPLE


def pytest_generate_tests(metafunc):
    if "architecture" in metafunc.fixturenames:
        names = ARCHITECTURES if metafunc.config.getoption("all_architectures") else SAMPLE
        metafunc.parametrize("architecture", names, indirect=True, scope="module")


@pytest.fixture(scope="module")
def architecture(request):
    return ARCHITECTURES[request.param]


@pytest.fixture(scope="module")
def source(architecture, tmp_path_factory):
    """The float model, as transformers saves it."""
    folder = tmp_path_factory.mktemp("float")
    architecture.build().save_pretrained(folder)
    return folder
