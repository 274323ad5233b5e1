"""A trainable layer's forward and backward pass, against the bfloat16 layer and the plain path.

The target, on an H100 at the default sizes, is at most 1.6 times the bfloat16 layer's time.
"""

import argparse
import sys
from contextlib import nullcontext
from unittest import mock

import torch
from torch.utils.benchmark import Timer

from qregistry.kernels.training.operands import Operands
from qregistry.training import QuantizeRecipe, matmuls, prepare

TARGET = 1.6
RECIPES = [*(recipe.value for recipe in QuantizeRecipe), "nvfp4", "mxfp4"][1:]


def milliseconds(recipe: str | None, arguments: argparse.Namespace, plain: bool = False) -> float:
    options = {"device": arguments.device, "dtype": torch.bfloat16}
    layer = prepare(torch.nn.Linear(arguments.size, arguments.size, False, **options), recipe)
    x, g = (torch.randn(arguments.tokens, arguments.size, **options) for _ in range(2))
    x.requires_grad_()

    def unfused(runtime, device, dtype):
        return Operands(runtime, "float32" if device.type == "cpu" else dtype)

    def step() -> None:
        torch.autograd.grad(layer(x), (x, layer.weight), g)

    with mock.patch.object(matmuls, "operands_for", unfused) if plain else nullcontext():
        step()  # compiles and checks the kernels
        return (
            Timer("step()", globals={"step": step}).blocked_autorange(min_run_time=1).median * 1e3
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--size", type=int, default=4096)
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--recipes", nargs="+", default=RECIPES)
    arguments = parser.parse_args()
    on_gpu = arguments.device != "cpu"
    if on_gpu and not torch.cuda.is_available():
        sys.exit("there is no GPU; for the plain path alone: --device cpu --size 512 --tokens 512")
    base = milliseconds(None, arguments)
    print(torch.cuda.get_device_name(arguments.device) if on_gpu else "CPU", f"bf16 {base:.3f} ms")
    for recipe in arguments.recipes:
        plain = milliseconds(recipe, arguments, plain=True)
        line = f"{recipe:36}plain {plain:8.3f} ms {plain / base:6.2f}x"
        if on_gpu:
            fused = milliseconds(recipe, arguments)
            verdict = "met" if fused <= TARGET * base else "missed"
            line += f"   fused {fused:6.3f} ms {fused / base:5.2f}x   target {TARGET}x {verdict}"
        print(line, flush=True)


if __name__ == "__main__":
    main()
