"""Looking into a checkpoint that has been written."""

import json
import re

import numpy as np
import pytest
from packaging.version import Version

import qregistry as qr
from qregistry.checkpoint import Checkpoint
from qregistry.checkpoint.staging import STAGING
from qregistry.loading import Plan
from qregistry.writing.readers import RELEASES


def block_of(folder):
    return json.loads((folder / "config.json").read_text()).get("quantization_config")


def plan_of(folder, flag=None):
    return Plan(Checkpoint.of(folder), qr.resolve(flag, folder))


def tensors_of(folder):
    return {name: header.read() for name, header in Checkpoint.of(folder).tensors.items()}


def weights_of(folder, flag=None):
    """Every matrix as float32 [out, in], after the flag has quantized it."""
    return {
        name: e.weight().effective() if e.scheme else e.module.read_weight().astype(np.float32)
        for name, e in plan_of(folder, flag).entries.items()
    }


def assert_same_weights(found, expected, rtol=0):
    assert found.keys() == expected.keys()
    for name, weight in expected.items():
        np.testing.assert_allclose(found[name], weight, rtol=rtol, err_msg=name)


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def tree_of(folder):
    """Every file at any depth, but for unfinished work."""
    paths = [path for path in folder.rglob("*") if path.is_file() and STAGING not in path.parts]
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def require_logits(found):
    """What plain transformers gave. A release older than the verdicts may raise, but not err."""
    import transformers

    described = re.search(r"transformers ([\d.]+)", RELEASES)[1]
    if isinstance(found, str) and Version(transformers.__version__) < Version(described):
        pytest.skip(f"this release of transformers raises {found}")
    assert not isinstance(found, str), found
