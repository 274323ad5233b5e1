"""Time and peak memory of `quantize` and `convert` against the size of the model.

    python benchmarks/write_scaling.py [GB ...] [-q SPEC] [--folder DIR]

It needs 1.6 times the largest size on disk, and removes what it writes. The model repeats one
random block, which the commands cannot know.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

# A process of its own makes the model: a child's peak memory starts from its parent's.
MAKE = """
import json, sys, ml_dtypes, numpy as np, safetensors.numpy
folder, count, places = sys.argv[1], int(sys.argv[2]), {}
shapes = {f"self_attn.{x}_proj": (2048, 2048) for x in "qkvo"}
shapes |= {f"mlp.{x}_proj": (5376, 2048) for x in ("gate", "up")} | {"mlp.down_proj": (2048, 5376)}
shapes |= {"input_layernorm": 2048, "post_attention_layernorm": 2048}
normal = np.random.default_rng(0).standard_normal
draw = lambda shape: (normal(shape, np.float32) / 50).astype(ml_dtypes.bfloat16)
block = {name: draw(shape) for name, shape in shapes.items()}
ends = {"model.embed_tokens.weight": draw((256, 2048)), "model.norm.weight": draw(2048)}
for i in range(count):
    tensors = {f"model.layers.{i}.{k}.weight": v for k, v in block.items()} | ({} if i else ends)
    safetensors.numpy.save_file(tensors, f"{folder}/{i}.safetensors")
    places |= dict.fromkeys(tensors, f"{i}.safetensors")
config = dict(model_type="llama", architectures=["LlamaForCausalLM"], num_hidden_layers=count)
config |= dict(hidden_size=2048, intermediate_size=5376, vocab_size=256, tie_word_embeddings=True)
json.dump(config, open(f"{folder}/config.json", "w"))
json.dump({"weight_map": places}, open(f"{folder}/model.safetensors.index.json", "w"))
"""
BLOCK_BYTES = 2 * 2048 * (4 * 2048 + 3 * 5376)


def measure(size: float, *arguments: object) -> None:
    command = [sys.executable, "-m", "qregistry", *map(str, arguments)]
    start = time.perf_counter()
    child = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"{arguments[0]} failed")
    record = {
        "command": arguments[0],
        "float_gb": round(size / 1e9, 2),
        "seconds": round(time.perf_counter() - start, 1),
        "cpu_seconds": round(usage.ru_utime + usage.ru_stime, 1),
        "peak_mb": round(usage.ru_maxrss * 1024 / 1e6),
    }
    print(json.dumps(record), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", type=float, default=[1, 10], metavar="GB")
    parser.add_argument("-q", default="wint8", metavar="SPEC")
    parser.add_argument("--folder")
    options = parser.parse_args()
    for gigabytes in options.sizes:
        count = max(1, round(gigabytes * 1e9 / BLOCK_BYTES))
        with tempfile.TemporaryDirectory(dir=options.folder) as root:
            source, first, second = (Path(root, name) for name in ("float", "first", "second"))
            source.mkdir()
            subprocess.run([sys.executable, "-c", MAKE, source, str(count)], check=True)
            measure(count * BLOCK_BYTES, "quantize", source, "-q", options.q, "-o", first)
            shutil.rmtree(source)
            measure(count * BLOCK_BYTES, "convert", first, "--format", "qregistry", "-o", second)


if __name__ == "__main__":
    main()
