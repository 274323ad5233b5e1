"""Which device holds a tensor's storage."""

import torch

from simulator.machine import OutOfMemory, machine

storage_of = torch._C.TensorBase.untyped_storage


class Residence:
    """Kept on a storage, so that the machine's allocation ends when the storage does."""

    def __init__(self, device, allocation=None):
        self.device = device
        self.allocation = allocation

    def __del__(self, release=machine.release):
        if self.allocation:
            release(self.allocation)


def gpu_of(tensor):
    """The index of the GPU that holds a tensor, or None."""
    try:
        residence = getattr(storage_of(tensor), "residence", None)
    except RuntimeError:  # it has no storage
        return None
    return residence and residence.device


def gpu_named(device):
    """The index of the GPU that a device argument names, or None."""
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type != "cuda":
        return None
    index = machine.device if device.index is None else device.index
    if index >= machine.device_count:
        raise RuntimeError("CUDA error: invalid device ordinal")
    return index


def place(tensor, device):
    """Make a tensor's storage a device's memory, unless it is part of an allocation already."""
    storage = storage_of(tensor)
    address = storage.data_ptr()
    if address and not machine.find(address):
        try:
            allocation = machine.register(address, storage.nbytes(), device, owner=storage)
        except OutOfMemory as error:
            raise torch.OutOfMemoryError(f"CUDA out of memory: {error}") from None
        storage.residence = Residence(device, allocation)
    elif not hasattr(storage, "residence"):
        storage.residence = Residence(device)


def leave_undecided(tensor):
    """For what torch's C++ makes "on the device of" a tensor, which it takes for the CPU.

    Such a tensor is on the host until an operator combines it with a GPU's.
    """
    storage_of(tensor).undecided = True


def is_undecided(tensor):
    return hasattr(storage_of(tensor), "undecided")
