"""Train one small transformer under each recipe, and plot the losses beside float training.

    python examples/train_recipes.py --plot losses.png --save trained

It reads bytes of text, by default Python's own reference manual, so it downloads nothing.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import matplotlib.pyplot as plt
import numpy as np
import torch
from transformers import LlamaConfig, LlamaForCausalLM

import qregistry as qr
from qregistry.training import QuantizeRecipe, prepare

RECIPES = [*(recipe.value for recipe in QuantizeRecipe), "mxfp4", "nvfp4"]
BATCH, LENGTH, SMOOTHING = 8, 32, 30


def train(recipe: str, text: torch.Tensor, steps: int) -> tuple[LlamaForCausalLM, list[float]]:
    torch.manual_seed(0)  # every recipe starts from the same weights and sees the same batches
    sizes = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=256, num_attention_heads=4, **sizes))
    prepare(model.to(text.device), recipe)
    optimizer = torch.optim.AdamW(model.parameters(), 5e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    losses = []
    for _ in range(steps):
        batch = text[torch.randint(len(text) - LENGTH, (BATCH, 1)) + torch.arange(LENGTH)]
        loss = model(batch, labels=batch).loss
        loss.backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return model, losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--text", type=Path, help="a text file to learn")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--plot", type=Path, default="losses.png")
    parser.add_argument("--save", type=Path, help="a folder for the nvfp4 model's checkpoint")
    arguments = parser.parse_args()
    data = arguments.text.read_bytes() if arguments.text else "".join(topics.values()).encode()
    text = torch.tensor(list(data), device="cuda" if torch.cuda.is_available() else "cpu")

    figure, (whole, gap) = plt.subplots(1, 2, figsize=(9, 3.4), layout="constrained")
    window, curves = min(SMOOTHING, arguments.steps), []
    for recipe in RECIPES:
        model, losses = train(recipe, text, arguments.steps)
        curves.append(np.convolve(losses, np.ones(window) / window, "valid"))
        print(f"{recipe:36}{curves[-1][-1]:.3f}", flush=True)
        steps = np.arange(window, len(losses) + 1)
        style = {"color": "black", "label": "float"} if len(curves) == 1 else {"label": recipe}
        whole.plot(steps, curves[-1], linewidth=1, **style)
        gap.plot(steps, curves[-1] - curves[0], linewidth=1, **style)
    whole.set(xlabel="step", ylabel=f"loss, mean of {window} steps")
    gap.set(xlabel="step", ylabel="loss above float")
    whole.legend(fontsize=8, frameon=False)
    figure.savefig(arguments.plot, dpi=90)
    if arguments.save:
        qr.save(model, arguments.save, format="modelopt")


if __name__ == "__main__":
    main()
