"""Packed layers under accelerate's CPU and disk offloading.

accelerate would keep buffers on the GPU, or else put them on the meta device between calls. An
offloaded layer instead keeps them itself, in host memory or in a mapped file, and uploads them for
each call. So it can be filled, updated and saved like any other layer.
"""

import os
import tempfile
from collections import ChainMap
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from .memory import settle

AlignDevicesHook = Any  # accelerate's, which need not be installed


def offloading_hook(layer: nn.Module) -> AlignDevicesHook | None:
    hook = getattr(layer, "_hf_hook", None)
    hooks = getattr(hook, "hooks", [hook])
    return next((each for each in hooks if getattr(each, "offload", False)), None)


def take_over_buffers(layer: nn.Module, names: Collection[str]) -> None:
    """Call this when accelerate has attached a hook. The bias stays accelerate's to move."""
    layer._buffers = dict(layer._buffers)  # a layer that is tied to it may be placed elsewhere
    hook = offloading_hook(layer)
    if hook is None or isinstance(hook.weights_map, ChainMap):
        return
    stored = hook.weights_map
    buffers = layer._buffers
    prefix = getattr(stored, "prefix", "")
    source = getattr(stored, "dataset", stored)
    in_memory = getattr(source, "state_dict", source)
    on_disk = _belongs_on_disk(prefix, in_memory, getattr(source, "index", {}))
    if on_disk:
        hook.packed_folder = source.save_folder or tempfile.gettempdir()
    for name in names:
        key = prefix + name
        tensor = in_memory.get(key, buffers[name])
        tensor = (stored[name] if tensor.is_meta else tensor).cpu()
        buffers[name] = _mapped(tensor, hook.packed_folder) if on_disk else tensor
        if key in in_memory:  # it may still be the tensor on the GPU
            in_memory[key] = buffers[name]
    hook.offload_buffers = False
    hook.weights_map = ChainMap(buffers, stored)  # what removing the hook restores


def keep_offloaded(layer: nn.Module) -> None:
    """Call this when a layer has new buffers, which belong where its old ones were."""
    if folder := getattr(offloading_hook(layer), "packed_folder", None):
        for name, tensor in layer._buffers.items():
            layer._buffers[name] = _mapped(tensor, folder)


def upload(layer: nn.Module, device: torch.device) -> dict[str, Tensor]:
    """A layer's buffers for one call: if it is offloaded, copies on the device."""
    buffers = layer._buffers
    codes = buffers.get("codes")
    if codes is None or codes.device == device or offloading_hook(layer) is None:
        return buffers
    uploaded = {name: tensor.to(device) for name, tensor in buffers.items() if tensor is not None}
    settle(uploaded["codes"])
    return uploaded


def _belongs_on_disk(prefix: str, in_memory: Collection[str], on_disk: Collection[str]) -> bool:
    """While `from_pretrained` runs, accelerate has only float tensors; follow the nearest one."""
    parts = prefix.split(".")[:-1]
    for depth in range(len(parts), -1, -1):
        start = "".join(f"{part}." for part in parts[:depth])
        if any(key.startswith(start) for key in on_disk):
            return True
        if any(key.startswith(start) for key in in_memory):
            return False
    return True


def _mapped(tensor: Tensor, folder: str) -> Tensor:
    """A copy in a file that has no name, so that it disappears with the tensor."""
    with tempfile.NamedTemporaryFile(dir=folder) as file:
        if hasattr(os, "posix_fallocate"):  # a full disk is then an error here, not a signal later
            os.posix_fallocate(file.fileno(), 0, tensor.nbytes)
        memory = torch.UntypedStorage.from_file(file.name, True, tensor.nbytes)
    return tensor.new_empty(0).set_(memory, 0, tensor.shape).copy_(tensor)
