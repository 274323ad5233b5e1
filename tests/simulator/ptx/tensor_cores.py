"""Matrix products: `mma`, and Hopper's `wgmma`. Sums keep all of float32's bits."""

import numpy as np

from .memory import swizzled
from .parser import TYPES
from .table import instruction
from .threads import WARP

_SWIZZLE_WIDTHS = (16, 128, 64, 32)


def as_numbers(data, kind):
    """Bits as numbers in which products can be summed; integers exactly."""
    if kind == "tf32":
        data = data.view(np.uint32) & 0xFFFFE000
    return data.view(TYPES[kind]).astype(np.float64 if kind[0] in "su" else np.float32)


def _fragment(threads, registers, kind, height):
    """Each warp's matrix. A register is 8 rows of 16 bytes; they go down, and then across."""
    words = np.stack([threads.read(register, "b32") for register in registers])
    words = words.reshape(-1, height // 8, len(threads) // WARP, 8, 4).transpose(2, 1, 3, 0, 4)
    return as_numbers(np.ascontiguousarray(words).reshape(len(words), height, -1), kind)


def _accumulate(threads, targets, addends, kind, product, keep=None):
    """Add each warp's product to its registers, where a thread has pairs of neighbours."""
    if kind not in ("f32", "s32"):
        raise NotImplementedError(f"sums in {kind}")
    warps, height, width = product.shape
    product = product.reshape(warps, height // 8, 8, width // 8, 4, 2).transpose(3, 1, 5, 0, 2, 4)
    before = np.stack([threads.read(register, kind) for register in addends])
    if keep is not None:
        before = np.where(keep, before, 0)
    sums = product.reshape(before.shape).astype(before.dtype) + before
    for register, values in zip(targets, sums, strict=True):
        threads.write(register, values)


@instruction(
    "mma.sync.aligned",
    modifiers="m16n8k8 m16n8k16 m16n8k32 m8n8k16 row col satfinite",
    collective=True,
)
def multiply_in_warp(threads, op):
    (d, a, b, c), (sum_kind, a_kind, b_kind, _) = op.operands, op.types
    left = _fragment(threads, a, a_kind, 4 * len(d))
    right = _fragment(threads, b, b_kind, 8)
    _accumulate(threads, d, c, sum_kind, left @ right.swapaxes(1, 2))


def shared_matrices(shared, warps, descriptors, kind, rows, transposed):
    """Each warp's `rows[warp]` of a matrix whose rows are 32 bytes, and the addresses read."""
    fields, size = descriptors[:, None, None], TYPES[kind].itemsize
    start, leading, stride = ((fields >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    width = _SWIZZLE_WIDTHS[fields.item(0) >> 62 & 3]
    if transposed:  # a piece of 16 bytes is several rows of one column
        byte, column = size * rows[:, None, :: 16 // size], np.arange(32 // size)[:, None]
        offsets = byte % width + byte // width * leading + column % 8 * width + column // 8 * stride
    else:
        row, piece = rows[:, :, None], np.arange(2)
        offsets = row // 8 * stride + row % 8 * width + piece * (16 if width > 16 else leading)
    addresses = swizzled(start + offsets, width).reshape(len(warps), -1)
    values = as_numbers(shared.load(warps.repeat(addresses.shape[1]), addresses.ravel(), 16), kind)
    if transposed:
        return values.reshape(len(warps), 32 // size, -1).swapaxes(1, 2), addresses
    return values.reshape(len(warps), rows.shape[1], -1), addresses


def _shared_operand(threads, descriptor, kind, rows, transposed):
    wave, warps = threads.wave, threads.warps[::WARP]
    descriptors = threads.read(descriptor, "s64")[::WARP]
    matrices, addresses = shared_matrices(wave.shared, warps, descriptors, kind, rows, transposed)
    wave.products.start(threads.ids[::WARP], warps, addresses)
    return matrices


@instruction("wgmma.mma_async", collective=True)
def multiply_in_warpgroup(threads, op):
    (d, a, b, keep, *options), (sum_kind, a_kind, b_kind) = op.operands, op.types
    signs, transposes = options[:2], options[2:] or [0]
    if any(sign != 1 for sign in signs):
        raise NotImplementedError("a negated operand")
    if isinstance(a, list):
        left = _fragment(threads, a, a_kind, 16)
    else:
        rows = threads.warps[::WARP, None] % threads.wave.warps_per_block % 4 * 16 + np.arange(16)
        left = _shared_operand(threads, a, a_kind, rows, transposes[0])
    right = _shared_operand(threads, b, b_kind, np.arange(2 * len(d))[None], transposes[-1])
    _accumulate(threads, d, d, sum_kind, left @ right.swapaxes(1, 2), threads.read(keep, "pred"))


@instruction("wgmma.fence", collective=True)
def fence_products(threads, op):
    """Products here take their registers at once."""


@instruction("wgmma.commit_group", collective=True)
def commit_products(threads, op):
    threads.wave.products.commit(threads)


@instruction("wgmma.wait_group", collective=True)
def wait_for_products(threads, op):
    """A product may read shared memory until now, so it counts as reading it again."""
    wave = threads.wave
    for warps, addresses in wave.products.wait(threads, op.operands[0]):
        wave.shared.load(warps.repeat(addresses.shape[1]), addresses.ravel(), 16)
