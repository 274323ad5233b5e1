"""Greedy texts by our decoding and by transformers' own."""

import pytest

from support import tiny_model

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

from qregistry_torch.transformers import decoding  # noqa: E402

PROMPT = [5, 17, 99, 3, 42]


def lively(kind="llama", **settings):
    """A model whose norms, biases and attention all matter, and that never ends its text."""
    model = tiny_model(kind, **{"initializer_range": 0.1, "eos_token_id": None} | settings)
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter.data += 0.3 * torch.randn_like(parameter)
    return model


def ours(model, count=12, prompt=PROMPT):
    tokens = []
    decoding.generate(model, prompt, count, tokens.append)
    return tokens


def theirs(model, count=12, prompt=PROMPT):
    ids = torch.tensor([prompt], device=model.device)
    options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": count, "do_sample": False}
    return model.generate(ids, **options)[0, len(prompt) :].tolist()
