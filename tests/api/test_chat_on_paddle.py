"""Sampling, stop strings and conversations on a paddleformers model, against its own `generate`."""

import pytest

import qregistry as qr
from chatting import word_tokenizer
from qregistry.api.generation import TextGenerator
from qregistry.loading.generation import GREEDY, PrefixCache, Sampling
from support import TINY_SIZES

formers = pytest.importorskip("paddleformers.transformers")
paddle = pytest.importorskip("paddle")

TOKENIZER = word_tokenizer()


@pytest.fixture
def model():
    paddle.seed(0)
    settings = {"fuse_rms_norm": False, "eos_token_id": 159, "pad_token_id": 159}
    config = formers.LlamaConfig(**TINY_SIZES | settings)
    model = formers.LlamaForCausalLM(config)
    for parameter in model.parameters():
        if parameter.ndim == 2:
            parameter.set_value(0.1 * paddle.randn(parameter.shape))
    model.eval()
    return qr.quantize(model, "wint4", activations="a16")


def test_a_seeded_text_is_that_of_paddleformers_and_can_be_stopped(model):
    options = {"temperature": 1.5, "top_p": 0.9, "top_k": 20, "repetition_penalty": 1.2}
    paddle.seed(7)
    ids = paddle.to_tensor([[5, 17]])
    new, _ = model.generate(ids, max_new_tokens=8, decode_strategy="sampling", **options)
    words = TOKENIZER.decode(new[0].tolist()).split()
    options |= {"tokenizer": TOKENIZER, "seed": 7}
    paddle.seed(1)
    assert qr.generate(model, "w5 w17", 8, **options).split() == words
    drawn = paddle.rand([3]).tolist()
    paddle.seed(1)
    assert drawn == paddle.rand([3]).tolist()
    pieces = []
    stop = f" {words[3]} {words[4]}"
    qr.generate(model, "w5 w17", 8, stop=stop, on_text=pieces.append, **options)
    assert ("".join(pieces).split(), len(pieces)) == (words[:3], 5 + 1)


@pytest.mark.parametrize("sampling", [GREEDY, Sampling(top_k=3, seed=1)])
def test_a_turn_processes_only_its_new_tokens(model, sampling):
    counts = []
    embedding = model.get_input_embeddings()
    embedding.register_forward_pre_hook(lambda _, inputs: counts.append(inputs[0].shape[1]))
    fresh = TextGenerator(model, TOKENIZER, 4, sampling)
    generator = TextGenerator(model, TOKENIZER, 4, sampling, prefix=PrefixCache())
    messages = [{"role": "user", "content": "w5 w17"}]
    messages.append({"role": "assistant", "content": generator.generate(messages)})
    for question, new_tokens in (("w9", 4), ("w10 w11", 3)):  # the second replaces the first
        asked = [*messages, {"role": "user", "content": question}]
        expected = fresh.generate(asked)
        counts.clear()
        assert generator.generate(asked) == expected
        assert sum(counts) == new_tokens + 3
