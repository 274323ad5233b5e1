"""The main job on a GPU: packed kernels, the fused step and a replayed CUDA graph."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest

import qregistry as qr
from chatting import word_tokenizer
from generating import PROMPT, lively, ours
from qregistry.api.generation import TextGenerator
from qregistry.loading.generation import PrefixCache, Sampling
from simulator import process
from simulator.machine import machine

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")
pytestmark = pytest.mark.gpu

from qregistry.decoding import check  # noqa: E402
from qregistry.kernels.cuda.launch import Launcher  # noqa: E402
from qregistry.kernels.decoding import step  # noqa: E402
from qregistry_torch.transformers import decoding  # noqa: E402


def small(kind="llama", **settings):
    """The simulator's time grows with layers and heads."""
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    return lively(kind, head_dim=64, intermediate_size=128, **sizes | settings).half()


def in_float32(model, original):
    """transformers' own model on the CPU, with the weights that the packed ones stand for."""
    for name, layer in model.named_modules():
        if hasattr(layer, "quant_method"):
            original.get_submodule(name).weight.data = layer.dequantize().cpu()
    return original.float()


def assert_greedy(tokens, oracle):
    """Each token is the best, or within float16's rounding of it."""
    logits = oracle(torch.tensor([PROMPT + tokens[:-1]])).logits[0, len(PROMPT) - 1 :]
    assert (logits.amax(1) - logits[range(len(tokens)), tokens]).max() < 0.02 * logits.std()


@pytest.fixture
def events(monkeypatch):
    """Counts graph replays, and the host's launches of our kernels by their module."""
    counts, launch, replay = Counter(), Launcher.__call__, torch.cuda.CUDAGraph.replay

    def count_launch(launcher, *arguments):
        counts[launcher.program.function.__module__.rpartition(".")[2]] += 1
        launch(launcher, *arguments)

    def count_replay(graph):
        counts["replays"] += 1
        replay(graph)

    monkeypatch.setattr(Launcher, "__call__", count_launch)
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", count_replay)
    return counts


def test_the_command_gives_the_text_of_the_dequantized_model(cli, tmp_path, fast, events):
    count, original = 10, small(num_hidden_layers=2)
    original.save_pretrained(tmp_path)
    vocabulary = {f"w{i}": i for i in range(original.config.vocab_size)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    oracle = original.float()
    for name, layer in oracle.model.layers.named_modules(prefix="model.layers"):
        if isinstance(layer, torch.nn.Linear):  # quantized and dequantized by numpy
            layer.weight.data = torch.tensor(qr.read_weight(tmp_path, name, "wint4"))
    expected = oracle.generate(torch.tensor([PROMPT]), max_new_tokens=count, do_sample=False)[0]

    command = "generate", tmp_path, "--quantization", "wint4", "--device", "cuda"
    prompt = words.decode(PROMPT)
    with machine.counting() as simulated:
        code, out, err = cli(*command, "--prompt", prompt, "--max-new-tokens", count)

    assert (code, out) == (0, words.decode(expected.tolist()) + "\n"), err
    assert len(fast) == 1 and "warning" not in err
    # The check and the text each run a step, capture it, and from then on only replay it.
    assert events["replays"] == 1 + (count - 2)
    # A token's five launches in each block and its last two; a prompt's last block has a sixth.
    assert events["rows"] + events["attention"] == 2 * (2 * (2 * 5 + 2) + (2 * 5 + 3))
    assert events["few_rows"] >= 2 * 2 * (2 * 4) + 2 * 4  # those steps, and the prompt's layers
    if process.is_simulated():  # the vendor multiplied only by the float head, in 1 + 2 * 3 passes
        assert simulated.launches["aten.mm"] + simulated.launches["aten.addmm"] <= 1 + 2 * 3


def test_a_sampled_conversation_replays_the_graph_and_keeps_its_cache(fast, events):
    model, tokenizer = qr.quantize(small().cuda(), "wint4"), word_tokenizer()
    sampling = Sampling(temperature=0.7, top_p=0.9, top_k=5, repetition_penalty=1.3, seed=3)
    generator = TextGenerator(model, tokenizer, 4, sampling, prefix=PrefixCache())
    prompt = "w5 w17" + generator.generate("w5 w17") + " w9"
    assert generator.prefix.cache.length == 5
    text = generator.generate(prompt)
    assert (len(fast), events["replays"]) == (2, 1 + 2 * 2)
    ids = tokenizer(prompt, return_tensors="pt").input_ids.cuda()
    torch.manual_seed(3)
    expected = model.generate(ids, max_new_tokens=4, do_sample=True, **sampling.options())
    assert prompt + text == tokenizer.decode(expected[0])


def test_the_check_passes_afresh_with_its_graph(events):
    decoding.check_step(qr.quantize(small().cuda(), "wint4"))
    assert events["replays"] == 1


@pytest.mark.parametrize(("kind", "spec"), [("llama", None), ("qwen3", "wint8")])
def test_threads_share_a_model_whose_cache_grows(fast, monkeypatch, kind, spec):
    monkeypatch.setattr(step, "ROOM", 1)
    model = qr.quantize(small(kind).cuda(), spec)
    with ThreadPoolExecutor(2) as pool:
        tokens, again = pool.map(lambda _: ours(model, 8), range(2))
    assert_greedy(tokens, in_float32(model, small(kind)))
    assert tokens == again and len(fast) == 2


def test_it_runs_on_a_gpu_that_is_not_the_current_one(fast):
    last = torch.cuda.device_count() - 1
    model = qr.quantize(small().to(last), "wint4")
    assert_greedy(ours(model, 4), in_float32(model, small()))
    assert fast and torch.cuda.current_device() == 0


def test_a_failed_capture_warns_once_and_keeps_the_fused_step(fast, monkeypatch, events):
    capture = Mock(side_effect=RuntimeError("no graphs here"))
    monkeypatch.setattr(torch.cuda, "graph", capture)
    model = qr.quantize(small().cuda(), "wint4")
    with pytest.warns(qr.QuantizationWarning, match="CUDA graph .*failed.*no graphs here") as said:
        tokens = ours(model, 4)
        assert ours(model, 2) == tokens[:2]
    assert_greedy(tokens, in_float32(model, small()))
    assert (len(said), capture.call_count, len(fast), events["replays"]) == (1, 1, 2, 0)
    with pytest.raises(qr.QuantizationError, match="no graphs here"):
        decoding.check_step(model)


@pytest.mark.parametrize(("owner", "name"), [(check, "Step"), (torch.cuda, "graph")])
def test_lack_of_memory_empties_the_cache_and_tries_again(fast, monkeypatch, events, owner, name):
    model, original = qr.quantize(small().cuda(), "wint4"), getattr(owner, name)
    monkeypatch.setattr(torch.cuda, "empty_cache", Mock(wraps=torch.cuda.empty_cache))

    def once_the_cache_is_empty(*arguments, **options):
        if not torch.cuda.empty_cache.called:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return original(*arguments, **options)

    monkeypatch.setattr(owner, name, once_the_cache_is_empty)
    assert_greedy(ours(model, 3), in_float32(model, small()))
    assert fast and events["replays"] == 2
