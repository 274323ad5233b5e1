"""Loads each folder in a directory with transformers alone, and saves its logits or its error."""

import sys
from pathlib import Path

import torch
import transformers

OURS = ["qregistry", "qregistry_torch", "qregistry_torch_core"]
assert not sys.modules.keys() & OURS
sys.modules.update(dict.fromkeys(OURS))

for folder in Path(sys.argv[1]).iterdir():
    inputs = torch.load(folder / "inputs.pt")
    try:
        config = transformers.AutoConfig.from_pretrained(folder)
        model, report = getattr(transformers, config.architectures[0]).from_pretrained(
            folder,
            attn_implementation="eager",
            experts_implementation="eager",
            output_loading_info=True,
        )
        for module in model.modules():
            module.quantization_enabled = False  # compressed-tensors would round the inputs
        with torch.no_grad():
            narrow = {
                k: v.to(model.dtype) if v.is_floating_point() else v for k, v in inputs.items()
            }
            model(**narrow, use_cache=False)  # which decompresses it
            found = torch.nn.Module.float(model)(**inputs, use_cache=False)[0]
        if report["missing_keys"]:  # they are random now, even if these inputs never reach them
            found = torch.full_like(found, torch.nan)
    except Exception as error:
        found = f"{type(error).__name__}: {error}"
    torch.save(found, folder / "found.pt")
