"""Plain transformers loads an architecture's output rightly if we say so, and else raises."""

import warnings
from pathlib import Path

import pytest

import qregistry as qr
from architectures.catalog import ARCHITECTURES, SAMPLE
from qregistry.api import conversion
from qregistry.writing.destination import Destination
from qregistry.writing.output import write
from support import error, run_python
from written import require_logits

torch = pytest.importorskip("torch")
pytest.importorskip("compressed_tensors")

pytestmark = pytest.mark.slow

FIRST_BLOCK = r"re:.*\.0\.(?!.*experts).*"
# Under the last two, a model's layers have to be told apart by name.
SPECS = {
    "whole": "wint8",
    "partly": {"quantization": "wfp8afp8", "skip": [FIRST_BLOCK]},
    "mixed": {"quantization": "wint8", "rules": {FIRST_BLOCK: "wint4"}},
}
# Some whose classes rename layers, or initialize them in a way of their own.
BY_NAME = (
    "gemma3",
    "llava",
    "mistral3",
    "qwen2_5_vl",
    "ernie4_5_vl_moe",
    "nemotron_h",
    "vit",
    "t5",
)


def cases_of(config):
    names = ARCHITECTURES if config.getoption("all_architectures") else SAMPLE
    return [(n, spec) for n in names for spec in SPECS if spec == "whole" or n in BY_NAME]


def pytest_generate_tests(metafunc):
    metafunc.parametrize("case", cases_of(metafunc.config), ids="-".join)


@pytest.fixture(scope="module")
def outputs(pytestconfig, tmp_path_factory):
    """By case: its folder, and the verdict on transformers."""
    sources, root = tmp_path_factory.mktemp("float"), tmp_path_factory.mktemp("outputs")
    found = {}
    for name, spec in cases_of(pytestconfig):
        architecture = ARCHITECTURES[name]
        if not architecture.is_installed:
            continue
        if not (sources / name).exists():
            architecture.build().save_pretrained(sources / name)
        to = Destination.at(root / f"{name}-{spec}", False, "1GB")
        with warnings.catch_warnings(action="ignore", category=qr.QuantizationWarning):
            draft = conversion.quantized(str(sources / name), to, None, SPECS[spec], "cpu")
        write(draft, to)
        torch.save(architecture.inputs, to.folder / "inputs.pt")
        found[name, spec] = to.folder, draft.verdicts["transformers"]
    script = Path(__file__).parents[1] / "writing" / "plain_transformers.py"
    run_python(script, root, env={"USE_HUB_KERNELS": "NO"})
    return found


def test_plain_transformers_does_what_we_say(case, outputs):
    if case not in outputs:
        pytest.skip("this release of transformers has no such model")
    folder, verdict = outputs[case]
    found = torch.load(folder / "found.pt")
    if not verdict.loads:
        assert isinstance(found, str)
        return
    require_logits(found)
    ours = qr.load(folder, backend="torch", device="cpu", activations="a16")
    assert error(found, ARCHITECTURES[case[0]].run(ours)) < 2**-6  # it decodes in bfloat16
