"""Wrote `widths/`, under release 0.1.0: codes in wider fields, and tied tables in two copies."""

import warnings

import torch
import transformers
from safetensors.torch import save_file
from write import HERE, IDS, SIZES

import qregistry as qr

FOLDER = HERE / "widths"
BITS = {"q_proj": 2, "o_proj": 3, "gate_proj": 5, "up_proj": 6, "down_proj": 7}
# Folder: the flag and the format.
CHECKPOINTS = {
    "every-width": ("every_width", "qregistry"),
    "tied-head": ({"rules": {"lm_head": "wint8"}}, "compressed-tensors"),
    "tied-both": ({"rules": {"lm_head": "wint8", "embed_tokens": "wint4"}}, "qregistry"),
}


@qr.register("every_width")
class EveryWidth(qr.QuantConfig):
    def scheme(self, layer):
        return qr.Scheme(qr.Grid(f"int{BITS.get(layer.leaf, 3)}", (1, 32), zero_point=True))


def write_checkpoints():
    logits = {}
    for name, (flag, format) in CHECKPOINTS.items():
        sizes = SIZES | {"intermediate_size": 32, "tie_word_embeddings": True}
        config = transformers.AutoConfig.for_model("llama", **sizes)
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        qr.save(qr.quantize(model.eval(), flag), FOLDER / name, format)
        logits[name] = qr.load(FOLDER / name, dtype="float32")(IDS).logits.detach()
    save_file(logits, FOLDER / "logits.safetensors")


def write_state_dict():
    layers = torch.nn.ModuleDict({name: torch.nn.Linear(32, 8) for name in BITS})
    save_file(qr.quantize(layers, "every_width").state_dict(), FOLDER / "state.safetensors")


if __name__ == "__main__":
    warnings.simplefilter("ignore", qr.QuantizationWarning)
    write_checkpoints()
    write_state_dict()
