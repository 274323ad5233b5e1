"""Wall time of `qregistry explain` in a fresh process, on a small and on a huge checkpoint."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

BLOCK = {"quant_method": "fp8", "weight_block_size": [128, 128]}
TARGETS = {200: 1.0, 100_000: 5.0}  # tensors: seconds


def write_headers(folder: Path, count: int) -> None:
    """Block FP8 experts in a sparse file, with a skip list as long as published ones."""
    header, size = {}, 0
    for i in range(count // 2):
        leaf = ("gate", "up", "down")[i % 3]
        name = f"model.layers.{i // 768}.mlp.experts.{i // 3 % 256}.{leaf}_proj"
        for suffix, dtype, side, nbytes in (
            ("", "F8_E4M3", 128, 16384),
            ("_scale_inv", "F32", 1, 4),
        ):
            place = {"dtype": dtype, "shape": [side, side], "data_offsets": [size, size + nbytes]}
            header[f"{name}.weight{suffix}"], size = place, size + nbytes
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + size)
    skipped = [f"model.layers.{i}.self_attn{end}" for i in range(350) for end in ("*", ".norm")]
    config = {"quantization_config": BLOCK | {"modules_to_not_convert": skipped}}
    (folder / "config.json").write_text(json.dumps(config))


def main() -> None:
    for count, target in TARGETS.items():
        with tempfile.TemporaryDirectory() as folder:
            write_headers(Path(folder), count)
            command, times = [sys.executable, "-m", "qregistry", "explain", folder], []
            for _ in range(3):
                start = time.perf_counter()
                subprocess.run(command, check=True, capture_output=True)
                times.append(time.perf_counter() - start)
        median = sorted(times)[1]
        verdict = "met" if median < target else "missed"
        print(f"{count:>7} tensors: {median:.2f} s; the target of {target} s is {verdict}")


if __name__ == "__main__":
    main()
