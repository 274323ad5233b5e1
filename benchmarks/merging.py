"""How much of a fine-tune outlasts merging into quantized weights.

python benchmarks/merging.py TEXT [MODEL] [METHOD]
"""

import copy
import sys

import torch
from peft import LoraConfig, get_peft_model

import qregistry as qr
from qregistry.calibration.text import read_text, tokenize
from qregistry.loading.state import quantized_layers
from qregistry.loading.tokenizer import load_tokenizer

STEPS, LENGTH, HELD_OUT = 24, 128, 8


def main(text: str, name: str = "HuggingFaceTB/SmolLM2-135M-Instruct", method: str = "wint4"):
    model = qr.load(name, method, dtype="float32", activations="a16")
    ids = torch.from_numpy(tokenize(read_text(text)[:200_000], load_tokenizer(model)))
    windows = ids[: len(ids) // LENGTH * LENGTH].view(-1, 1, LENGTH).to(model.device)

    @torch.no_grad()
    def report(label, model):
        losses = [model.eval()(window, labels=window).loss for window in windows[-HELD_OUT:]]
        print(f"{label:32} {torch.stack(losses).mean():.3f}", flush=True)

    report("before fine-tuning", model)
    torch.manual_seed(0)
    nearest = copy.deepcopy(model)
    model = get_peft_model(model, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 2e-4)
    for window in windows[:STEPS]:
        model(window, labels=window).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    report("with the adapter", model)
    for path, layer in quantized_layers(nearest):
        change = model.get_base_model().get_submodule(path).get_delta_weight("default").detach()
        qr.update_weights(layer, {"weight": layer.dequantize() + change})
    report("rounded to nearest", nearest)
    report("merged", qr.merge_adapters(model))


if __name__ == "__main__":
    main(*sys.argv[1:])
