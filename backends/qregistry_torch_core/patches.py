"""What qregistry changes in torch, once something is quantized.

A hook on the nesting of modules notices the libraries that are imported later, such as PEFT. It
runs when one of their models takes a quantized part, which is before it can change or save it.
"""

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from qregistry.layers.patches import apply_patches


def apply() -> None:
    register_module_module_registration_hook(_patch_new_imports)


def _patch_new_imports(parent: nn.Module, name: str, child: nn.Module) -> None:
    if not torch.compiler.is_compiling():
        apply_patches()
