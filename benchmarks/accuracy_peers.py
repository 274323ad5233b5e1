"""The figures of accuracy.py's peers: HQQ, and llama.cpp with an importance matrix.

It needs the packages hqq and gguf, and `llama-quantize` on the PATH. Each peer's weights are
dequantized into the float model, and scored as ours are.
"""

import struct
import subprocess
from pathlib import Path

import gguf
import torch
import transformers
from hqq.core.quantize import Quantizer
from huggingface_hub import snapshot_download
from llamacpp import write_gguf
from panel import LENGTH, SMOLLM, Panel, parser

import qregistry as qr

PEERS = ("HQQ", "Q4_0", "IQ4_XS", "Q4_K_M", "Q5_K_M")
IMPORTANCE_TOKENS = 16384


def layers_of(model):
    """The linear layers of the blocks and the tied table, by their names in a GGUF file."""
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers)
    found = ((n, m) for n, m in model.named_modules() if n.endswith(("_proj", "embed_tokens")))
    return {f"{names.get_name(name)}.weight": module for name, module in found}


def write_importance(text, path):
    """The mean square of each layer's inputs, in the first format of `llama-imatrix`."""
    model, sums = qr.load(SMOLLM), {}
    for name, layer in layers_of(model).items():

        def add(_, args, name=name):
            sums[name] = sums.get(name, 0) + args[0].float().square().sum((0, 1))

        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_pre_hook(add)
    ids = transformers.AutoTokenizer.from_pretrained(SMOLLM)(text, verbose=False)["input_ids"]
    for window in torch.tensor(ids[:IMPORTANCE_TOKENS]).view(-1, 1, LENGTH):
        model.model(window)
    with path.open("wb") as file:
        file.write(struct.pack("<i", len(sums)))
        for name, total in sums.items():
            file.write(struct.pack(f"<i{len(name)}sii", len(name), name.encode(), 1, len(total)))
            file.write((total / IMPORTANCE_TOKENS).numpy().tobytes())


def by_llama_cpp(model, kind, folder):
    source, importance, out = (folder / n for n in ("bf16.gguf", "imatrix.dat", f"{kind}.gguf"))
    if not source.exists():
        write_gguf(Path(snapshot_download(SMOLLM, allow_patterns=["*.json"])), source)
    command = ["llama-quantize", "--imatrix", importance, source, out, kind]
    subprocess.run(command, check=True, capture_output=True)
    layers = layers_of(model)
    for tensor in gguf.GGUFReader(out).tensors:
        if tensor.name in layers:
            values = gguf.dequantize(tensor.data, tensor.tensor_type)
            layers[tensor.name].weight.copy_(torch.from_numpy(values))
    return f"{out.stat().st_size / 1e6:.0f} MB"


def by_hqq(model):
    """With `wint4`'s groups."""
    for layer in layers_of(model).values():
        if isinstance(layer, torch.nn.Linear):
            group = 64 if layer.in_features % 128 else 128
            options = {"nbits": 4, "group_size": group, "axis": 1, "round_zero": True}
            codes, meta = Quantizer.quantize(layer.weight, bitpack=False, device="cpu", **options)
            layer.weight.copy_(Quantizer.dequantize(codes, meta | {"compute_dtype": torch.float32}))
    return "as wint4"


@torch.no_grad()
def main():
    options = parser(__doc__)
    options.add_argument("validation", type=Path, help="wikitext2-valid.txt")
    options.add_argument("--only", nargs="+", choices=PEERS, default=PEERS)
    args = options.parse_args()
    panel = Panel(SMOLLM, args.prose, args.folder)
    if not (args.folder / "imatrix.dat").exists():
        write_importance(args.validation.read_text(), args.folder / "imatrix.dat")
    for peer in args.only:
        model = qr.load(SMOLLM, dtype="float32")
        size = by_hqq(model) if peer == "HQQ" else by_llama_cpp(model, peer, args.folder)
        found = ", ".join(f"{name} {kl:.4f}" for name, kl in panel.score(model).items())
        print(f"{peer}, {size}: {found}", flush=True)


if __name__ == "__main__":
    main()
