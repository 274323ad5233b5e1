"""Peak memory of LoRA training over quantized weights, beside bfloat16 LoRA.

Each method runs in a fresh process. On a GPU the figure is torch's peak allocation. On a CPU it is
the peak resident size, loading included, above that of the process after a run on a tiny model.
"""

import argparse
import multiprocessing
import os
import re
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

METHODS = ["none", "wint8", "wint4", "nvfp4"]


def resident(field: str) -> int:
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def measure(method: str, arguments: argparse.Namespace) -> tuple[int, int, list[float]]:
    """The bytes of the model's tensors, the peak, and the losses."""
    import peft
    import torch
    import transformers

    import qregistry as qr

    def train(path: str) -> tuple[int, list[float]]:
        model = qr.load(path, method, backend="torch", device=arguments.device, dtype="bfloat16")
        size = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
        torch.manual_seed(0)
        ids = torch.randint(model.config.vocab_size, (1, arguments.tokens), device=model.device)
        model.gradient_checkpointing_enable()
        model = peft.get_peft_model(
            model, peft.LoraConfig(r=16, target_modules="all-linear")
        ).train()
        optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-3)
        losses = []
        for _ in range(arguments.steps):
            loss = model(ids, labels=ids, use_cache=False).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        return size, losses

    warnings.simplefilter("ignore", FutureWarning)
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:  # libraries and compilers are no part of it
        sizes = {"hidden_size": 192, "intermediate_size": 256, "num_attention_heads": 2}
        config = transformers.LlamaConfig(vocab_size=64, num_hidden_layers=1, **sizes)
        transformers.LlamaForCausalLM(config).save_pretrained(folder)
        train(folder)
    before = resident("VmRSS")
    size, losses = train(arguments.model)
    on_cpu = arguments.device == "cpu"
    return size, resident("VmHWM") - before if on_cpu else torch.cuda.max_memory_allocated(), losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--methods", nargs="+", default=METHODS)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--steps", type=int, default=2)
    arguments = parser.parse_args()
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # so that freed tensors leave the process
    context = multiprocessing.get_context("spawn")
    print(f"{'weights':10}{'model MiB':>10}{'peak MiB':>10}  first and last loss")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        for method in arguments.methods:
            size, peak, losses = pool.submit(measure, method, arguments).result()
            name = "bfloat16" if method == "none" else method
            print(
                f"{name:10}{size >> 20:10}{peak >> 20:10}  {losses[0]:.2f} {losses[-1]:.2f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
