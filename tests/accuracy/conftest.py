import numpy as np
import pytest

from support import tiny_model

WORDS = [f"w{number}" for number in range(160)]


@pytest.fixture(scope="session")
def language_model(tmp_path_factory):
    """A folder with a tiny float Llama, a tokenizer in which w17 is token 17, and two texts."""
    transformers, tokenizers = map(pytest.importorskip, ("transformers", "tokenizers"))
    folder = tmp_path_factory.mktemp("language_model")
    tiny_model(initializer_range=0.05).save_pretrained(folder)
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, unk_token="w0")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    for seed, name in enumerate(("test.txt", "other.txt")):
        (folder / name).write_text(" ".join(np.random.default_rng(seed).choice(WORDS[3:], 600)))
    return folder


@pytest.fixture
def correlated(rng):
    """Makes inputs [tokens, width] with a few strong directions and a few loud channels."""

    def make(tokens, width):
        fixed = np.random.default_rng(width)
        loud = np.where(fixed.random(width) < 0.05, 20, 1)
        shared = rng.normal(size=(tokens, 12)) @ fixed.normal(size=(12, width))
        return ((shared / 2 + rng.normal(size=(tokens, width))) * loud).astype(np.float32)

    return make
