"""Sampling, stop strings and conversations on a transformers model, against its own `generate`."""

import io
import json
import re
from unittest.mock import Mock

import pytest

import qregistry as qr
from chatting import word_tokenizer
from generating import lively
from qregistry.api.generation import TextGenerator
from qregistry.loading.generation import GREEDY, PrefixCache
from support import ROOT, SMOLLM

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

TOKENIZER = word_tokenizer()
PROMPT = "w5 w17 w99"
SAMPLINGS = [
    {"temperature": 2},
    {"top_k": 3},
    {"temperature": 0.8, "top_p": 0.6, "top_k": 0, "repetition_penalty": 1.5},
]


def quantized(kind="llama", flag="wint4", **settings):
    return qr.quantize(lively(kind, **settings), flag, activations="a16")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("chat")
    lively(max_position_embeddings=64).save_pretrained(path)
    TOKENIZER.save_pretrained(path)
    return path


def ours(model, prompt=PROMPT, count=10, **options):
    return qr.generate(model, prompt, count, tokenizer=TOKENIZER, **options)


def theirs(model, prompt=PROMPT, count=10, **options):
    ids = TOKENIZER(prompt, return_tensors="pt").input_ids
    text = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, **options)
    return TOKENIZER.decode(text[0, ids.shape[1] :])


def user(text):
    return {"role": "user", "content": text}


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize("options", SAMPLINGS)
def test_a_seeded_text_is_that_of_transformers(fast, kind, options):
    model = quantized(kind)
    torch.manual_seed(7)
    floats = options | {"temperature": float(options.get("temperature", 1))}
    expected = theirs(model, do_sample=True, **floats)
    state = torch.get_rng_state()
    assert ours(model, [PROMPT, PROMPT], seed=7, **options) == [" " + expected] * 2
    assert torch.equal(state, torch.get_rng_state())
    assert ours(model, seed=8, **options) != " " + expected
    assert bool(fast) == (kind == "llama")


def test_it_is_greedy_unless_the_caller_asks_to_sample():
    model = quantized()
    expected = " " + theirs(model, repetition_penalty=0.5)
    model.generation_config.update(do_sample=True, temperature=5.0)
    assert ours(model, repetition_penalty=0.5, seed=1) == expected != ours(model)
    assert ours(model, repetition_penalty=0.5, temperature=0, top_k=9) == expected


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_stop_strings_come_from_the_generation_config_unless_given(kind):
    model = quantized(kind)
    options = {"temperature": 9, "seed": 0}
    words = ours(model, **options).split()
    model.generation_config.stop_strings = [f" {words[3]} {words[4]}"]
    pieces = []
    assert ours(model, on_text=pieces.append, **options).split() == words[:3]
    assert len(pieces) == 5 + 1  # no token follows the stop string
    assert ours(model, stop=[], **options).split() == words


def test_messages_and_a_system_prompt_fill_the_template():
    model = quantized()
    expected = theirs(model, "system w8 user w9 assistant")
    assert ours(model, "w9", system="w8") == expected
    assert ours(model, [user("w9")], system="w8") == expected
    conversation = [{"role": "system", "content": "w8"}, user("w9")]
    assert ours(model, [conversation, PROMPT]) == [expected, " " + theirs(model)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temperature": -1}, "temperature is a number"),
        ({"top_p": float("nan")}, "top_p is a number"),
        ({"top_k": 1.5}, "top_k is a whole number"),
        ({"stop": [""]}, "stop strings are"),
        ({"prompt": [{"content": "w5"}]}, "role and content"),
        ({"prompt": [5, 17]}, "a prompt is a text"),
        ({"prompt": "w5 \udcff"}, "not UTF-8"),
        ({"prompt": [{"role": "system", "content": "w5"}], "system": "w6"}, "leave out system"),
        ({"prompt": "w5 " * 16}, "16 tokens, but the model's context holds 16"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(qr.QuantizationError, match=message):
        ours(lively("gpt2", max_position_embeddings=16), **options)


def test_a_text_ends_where_the_context_does():
    model = lively("gpt2", max_position_embeddings=8)
    with pytest.warns(qr.QuantizationWarning, match="after 5 new tokens"):
        assert ours(model) == " " + theirs(model, count=5)


def test_a_scaled_rotary_embedding_extends_the_context():
    rope = {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}
    model = lively(max_position_embeddings=8, rope_parameters=rope)
    assert ours(model) == " " + theirs(model)


@pytest.fixture
def embedded(monkeypatch):
    """How many tokens each forward pass or fused step has taken."""
    counts, forward = [], torch.nn.Embedding.forward

    def counted(layer, ids):
        if layer.num_embeddings == len(TOKENIZER):
            counts.append(ids.numel())
        return forward(layer, ids)

    monkeypatch.setattr(torch.nn.Embedding, "forward", counted)
    return counts


@pytest.mark.parametrize(
    ("kind", "settings", "flag", "after_an_edit"),
    [
        ("llama", {}, "wint4", 2),
        ("gpt2", {}, "wint4", 2),
        ("mistral", {"sliding_window": 16}, "wint4", 2),
        ("mistral", {"sliding_window": 4}, "wint4", 4),  # the tokens before its window are gone
        ("gemma2", {"sliding_window": 4}, "wint4", 4),
        ("llama", {}, {"kv_cache_quant_type": "int8"}, 2),
        ("gpt2", {}, {"kv_cache_quant_type": "int8"}, 4),
    ],
)
def test_a_turn_processes_only_its_new_tokens(embedded, kind, settings, flag, after_an_edit):
    model = quantized(kind, flag, **settings)
    generator = TextGenerator(model, TOKENIZER, 4, GREEDY, prefix=PrefixCache())
    messages = [user("w5 w17")]
    reply = generator.generate(messages)
    for question in ("w9", "w10"):
        messages += [{"role": "assistant", "content": reply}, user(question)]
        expected = ours(model, messages, 4)
        embedded.clear()
        reply = generator.generate(messages)
        assert reply == expected
        assert embedded == [4, 1, 1, 1]  # the reply's last token, the question, and two roles
    expected = ours(model, [user("w5 w20")], 4)
    embedded.clear()
    assert generator.generate([user("w5 w20")]) == expected
    assert embedded[0] == after_an_edit


def test_a_conversation_may_leave_the_fused_step_and_return(fast):
    model = quantized()
    generator = TextGenerator(model, TOKENIZER, 4, GREEDY, prefix=PrefixCache())
    text = PROMPT + generator.generate(PROMPT)
    with model.model.norm.register_forward_hook(lambda *_: None):
        text += generator.generate(text)
    text += generator.generate(text)
    assert text == f"{PROMPT} {theirs(model, count=12)}" and len(fast) == 2


def test_chat_answers_each_line_of_a_pipe(cli, folder, monkeypatch, embedded):
    monkeypatch.setattr("sys.stdin", io.StringIO("w5 w17\n\nw9\n/clear\nw5 w17"))
    options = "-q", "wint4", "--activations", "a16", "--max-new-tokens", 4, "--system", "w8"
    code, out, err = cli("chat", folder, *options)
    assert embedded[-8:] == [4, 1, 1, 1, 1, 1, 1, 1]  # the last prompt is known from the first
    model = qr.load(folder, "wint4", activations="a16")
    first = theirs(model, "system w8 user w5 w17 assistant", 4)
    second = theirs(model, f"system w8 user w5 w17 assistant {first} user w9 assistant", 4)
    assert (code, out.splitlines()) == (0, [first, second, first]), err


def test_chat_on_a_terminal_outlives_interrupts_and_errors(cli, folder, monkeypatch):
    typed = [KeyboardInterrupt, "w5", "w6 " * 64, "w9", EOFError]
    monkeypatch.setattr("sys.stdin", Mock(isatty=lambda: True))
    monkeypatch.setattr("builtins.input", Mock(side_effect=typed))
    shown = []

    def interrupt_once(text):
        shown.append(text)
        if len(shown) == 2:
            raise KeyboardInterrupt
        return text

    monkeypatch.setattr("qregistry.cli.commands.chat.plain", interrupt_once)
    code, out, err = cli("chat", folder, "--max-new-tokens", 4)
    model = qr.load(folder)
    begun = theirs(model, "user w5 assistant", 2)
    assert out.splitlines()[2] == theirs(model, f"user w5 assistant {begun} user w9 assistant", 4)
    assert code == 0 and "context holds 64" in err


def test_generate_takes_stdin_or_several_prompts(cli, folder, monkeypatch):
    model = qr.load(folder)
    expected = [f"{prompt} {theirs(model, prompt, 3)}" for prompt in ("w5", "w9")]
    command = "generate", folder, "--max-new-tokens", 3
    monkeypatch.setattr("sys.stdin", io.StringIO("w5\n"))
    assert cli(*command)[1].splitlines() == expected[:1]
    both = *command, "--prompt", "w5", "--prompt", "w9"
    assert cli(*both)[1].splitlines() == expected
    results = json.loads(cli(*both, "--json")[1])
    assert [each["prompt"] + each["text"] for each in results] == expected


@pytest.mark.parametrize("command", ["chat", "generate"])
def test_no_text_acts_as_a_terminal_code(cli, folder, monkeypatch, command):
    monkeypatch.setattr("sys.stdin", io.StringIO("w5 \x1b[2J\n"))
    monkeypatch.setattr(TextGenerator, "generate", lambda _, __, show: show("\x1b]0;\a\x9b\r\xa0"))
    out = cli(command, folder)[1]
    assert out.endswith("\\x1b]0;\\x07\\x9b\\r\xa0\n") and "\x1b" not in out


@pytest.mark.hub
def test_the_demo_answers_rightly(cli, monkeypatch):
    makefile = (ROOT / "Makefile").read_text()
    questions = re.findall(r'"([^"]+\?)"', makefile)
    monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(questions)))
    code, out, err = cli("chat", SMOLLM, "--quantization", "wint4", "--max-new-tokens", 24)
    assert code == 0, err
    for reply, capital in zip(out.splitlines(), ["Paris", "Rome", "Tokyo"], strict=True):
        assert capital in reply
