"""A checkpoint's tensors by module, and their layout."""

import numpy as np

import qregistry as qr
from qregistry.checkpoint import Checkpoint
from qregistry.checkpoint.modules import has_paddle_layout
from support import write_checkpoint


def test_a_connector_does_not_decide_the_layout(tmp_path):
    tensors = {f"model.layers.{n}.mlp.down_proj.weight": np.zeros((8, 16), "i1") for n in (0, 1)}
    tensors["connector.0.down_proj.weight"] = np.zeros((32, 8), np.float32)
    write_checkpoint(tmp_path, {"hidden_size": 8}, tensors)
    assert not has_paddle_layout(Checkpoint.of(tmp_path))


def test_an_experts_number_may_follow_its_projection(tmp_path, rng):
    weight = rng.standard_normal((4, 8), np.float32)
    write_checkpoint(tmp_path, {}, {"mlp.experts.up_proj.1.weight": weight})
    np.testing.assert_array_equal(qr.read_weight(tmp_path, "mlp.experts.1.up_proj"), weight)
