"""What qregistry changes in torch, once something is quantized.

A hook on the nesting of modules notices the libraries that are imported later, such as PEFT. It
runs when one of their models takes a quantized part, which is before it can change or save it.
`torch.onnx.export` is wrapped, because it gives an operator no way to add 4-bit initializers.
"""

from collections.abc import Callable
from functools import partial, wraps
from os import PathLike

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from qregistry.layers.linear import packed_method
from qregistry.layers.patches import apply_patches


def apply() -> None:
    register_module_module_registration_hook(_patch_new_imports)
    torch.onnx.export = _exporting_quantized(torch.onnx.export)


def _patch_new_imports(parent: nn.Module, name: str, child: nn.Module) -> None:
    if not torch.compiler.is_compiling():
        apply_patches()


def _exporting_quantized(original: Callable) -> Callable:
    @wraps(original)
    def export(
        model: object, args: object = (), f: str | PathLike | None = None, **options: object
    ) -> object:
        if not _is_quantized(model):
            return original(model, args, f, **options)
        from .onnx import export_quantized

        if isinstance(model, torch.export.ExportedProgram):
            options["dynamo"] = True  # as in torch
        return export_quantized(partial(original, model, args), f, **options)

    return export


def _is_quantized(model: object) -> bool:
    if isinstance(model, torch.export.ExportedProgram):
        return "torch.ops.qregistry." in model.graph_module.print_readable(print_output=False)
    if isinstance(model, torch.jit.ScriptModule):
        return "qregistry::" in str(model.inlined_graph)
    return isinstance(model, nn.Module) and any(map(packed_method, model.modules()))
