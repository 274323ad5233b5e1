"""Four kinds of text, and a model's KL divergence from its float self on each.

The prose is WikiText-2's test set. The code and the manual come with Python, so they differ
a little between its releases. chat.txt was written by a language model.
"""

import argparse
import importlib
import inspect
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers

import qregistry as qr

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = ("prose", "code", "chat", "manual")
LENGTH = 512
MODULES = ("textwrap", "heapq", "shlex", "fractions", "sched", "bisect", "netrc", "glob", "queue")
TOPICS = ("exceptions", "naming", "objects", "import", "async", "debugger", "formatstrings")
EXCERPT = 2600  # characters of each module and topic


def parser(description):
    found = argparse.ArgumentParser(description=description)
    found.add_argument("prose", type=Path, help="wikitext2-test.txt")
    found.add_argument("--folder", type=Path, required=True, help="keeps 2 GB of predictions")
    return found


def texts(prose):
    sources = (inspect.getsource(importlib.import_module(name)) for name in MODULES)
    return {
        "prose": prose.read_text(),
        "code": "\n\n".join(source[-EXCERPT:].partition("\n")[2] for source in sources),
        "chat": Path(__file__).with_name("chat.txt").read_text(),
        "manual": "\n\n".join(topics[name][:EXCERPT] for name in TOPICS),
    }


class Panel:
    """The first `windows` of each text, and twice as many of the prose."""

    @torch.no_grad()
    def __init__(self, model, prose, folder, windows=4):
        path = folder / f"{Path(model).name}-{windows}.pt"
        if not path.exists():
            original = qr.load(model, dtype="float32")
            tokenizer = transformers.AutoTokenizer.from_pretrained(model)
            found = {}
            for name, text in texts(prose).items():
                count = 2 * windows if name == "prose" else windows
                ids = torch.tensor(tokenizer(text, verbose=False)["input_ids"][: count * LENGTH])
                found[name] = [_expected(original, row) for row in ids.view(count, LENGTH)]
            folder.mkdir(parents=True, exist_ok=True)
            torch.save(found, path)
        self.windows = torch.load(path, mmap=True)

    @torch.no_grad()
    def score(self, model):
        """In float32, so that only the weights' error counts."""
        torch.nn.Module.float(model)  # transformers refuses to cast a quantized model

        def divergence(ids, chances, entropy):
            return (-(chances * _predict(model, ids)).sum() - entropy).item() / LENGTH

        return {
            name: sum(divergence(*window) for window in windows) / len(windows)
            for name, windows in self.windows.items()
        }


def _predict(model, ids):
    return model(ids[None], use_cache=False).logits[0].log_softmax(-1)


def _expected(model, ids):
    logs = _predict(model, ids)
    return ids, logs.exp(), -(logs.exp() * logs).sum()
