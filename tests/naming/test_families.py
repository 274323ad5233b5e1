"""A model family is one row of data."""

import json

import numpy as np
from safetensors.numpy import save_file

import qregistry as qr
from qregistry.naming import families


def test_one_row_teaches_a_familys_stacks_and_transposed_layers(tmp_path, monkeypatch, rng):
    row = families.Family(
        ("novel",), stacks={"moe_in": "experts.gate_up_proj"}, transposed_layers=("attn_in",)
    )
    monkeypatch.setattr(families, "FAMILIES", (*families.FAMILIES, row))
    stack, dense = (rng.standard_normal(shape, np.float32) for shape in ((3, 8, 4), (4, 6)))
    tensors = {"h.0.mlp.moe_in.weight": stack, "h.0.attn_in.weight": dense}
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "novel"}))
    expert = qr.read_weight(tmp_path, "h.0.mlp.experts.2.gate_up_proj")
    np.testing.assert_array_equal(expert, stack[2])
    np.testing.assert_array_equal(qr.read_weight(tmp_path, "h.0.attn_in"), dense.T)


def test_a_wrapped_language_model_keeps_its_family():
    wrapped = {"model_type": "llava", "text_config": {"model_type": "phi3"}}
    assert families.family_of(wrapped).fused_on_disk
    assert families.family_of({"model_type": "llava"}) is families.USUAL
