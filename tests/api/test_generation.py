"""The text of `qr.generate`, against what the tokenizer writes for the whole sequence."""

import pytest

import qregistry as qr
from qregistry.loading.library import NO_LIBRARY

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")

WORDS = ["<s>", "the", "cat", "sat", "don", "'", "t", "."]


def wrapped(tokenizer, **options):
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", **options
    )


def word_level(**options):
    vocabulary = {word: index for index, word in enumerate(WORDS)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<s>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return wrapped(tokenizer, **options)


def sentencepiece():
    """As Llama 2's: a piece holds its leading space, and rare characters come byte by byte."""
    pieces = ["<s>", "▁the", "▁cat", "s", "▁", *(f"<0x{byte:02X}>" for byte in range(256))]
    model = tokenizers.models.Unigram([(piece, -1.0) for piece in pieces], 0, byte_fallback=True)
    tokenizer, steps = tokenizers.Tokenizer(model), tokenizers.decoders
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    tokenizer.decoder = steps.Sequence(
        [steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1, 0)]
    )
    return wrapped(tokenizer)


@pytest.fixture
def generate(monkeypatch):
    """The text and its pieces, for a model that says these tokens."""

    def run(tokenizer, prompt, tokens, **options):
        say = lambda model, ids, count, emit, *_: any(map(emit, tokens))  # noqa: E731
        monkeypatch.setattr(NO_LIBRARY, "generate", say)
        pieces = []
        model = torch.nn.Identity()
        text = qr.generate(model, prompt, tokenizer=tokenizer, on_text=pieces.append, **options)
        return text, pieces

    return run


@pytest.mark.parametrize(
    ("make", "whole"),
    [
        (word_level, "the cat sat"),
        (word_level, "the <s> <s> cat <s> sat"),
        (sentencepiece, "the cats cat"),
        (sentencepiece, "the 猫猫 cat é"),
    ],
)
def test_prompt_and_continuation_read_as_the_whole(make, whole, generate):
    tokenizer = make()
    ids = tokenizer(whole)["input_ids"]
    text, pieces = generate(tokenizer, "the", ids[1:])
    assert "the" + text == tokenizer.decode(ids, skip_special_tokens=True)
    assert "".join(pieces) == text


def test_a_prompt_that_ends_in_special_tokens_keeps_the_space(generate):
    assert generate(word_level(), "the <s> <s>", [2])[0] == " cat"


def test_a_reply_starts_with_no_space(generate):
    tokenizer = word_level(chat_template="{{ messages[0].content }}")
    assert generate(tokenizer, "the", [2, 3], chat=True)[0] == "cat sat"


def test_spaces_that_are_tidied_later_cost_no_letter(generate):
    tokenizer = word_level(clean_up_tokenization_spaces=True)
    text, pieces = generate(tokenizer, "don '", [6, 3, 7])
    assert text == "".join(pieces) == "t sat."


def test_each_token_decodes_only_a_few(generate, monkeypatch):
    tokenizer, lengths = word_level(), []
    decode = tokenizer.decode

    def counted(ids, **options):
        lengths.append(len(ids))
        return decode(ids, **options)

    monkeypatch.setattr(tokenizer, "decode", counted)
    generate(tokenizer, "the", [2, 3] * 200)
    assert sum(lengths) < 5 * 400


@pytest.mark.parametrize(
    ("stop", "expected"),
    [
        ("ts ca", " ca"),  # it starts and ends inside tokens
        (["猫", "cat the"], " cats cat "),
        ([" cats cat dog"], " cats cat 猫 the"),  # what was held back is shown after all
        (["the end"], " cats cat 猫 the"),
        ([" "], ""),
    ],
)
def test_the_beginning_of_a_stop_string_is_never_shown(stop, expected, generate):
    tokenizer = sentencepiece()
    ids = tokenizer("the cats cat 猫 the")["input_ids"]
    text, pieces = generate(tokenizer, "the", ids[1:], stop=stop)
    assert text == "".join(pieces) == expected
