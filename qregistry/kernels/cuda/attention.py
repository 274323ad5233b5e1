"""The softmax of a sequence that is split among programs, in Triton.

Each program leaves a part for each query: its weighted values in `Sums` [parts, size], and in
`Stats` [parts, 2] the weights' total and the largest logit.
"""
# mypy: allow-untyped-defs

import triton
import triton.language as tl

TINY = tl.constexpr(2.0**-126)
LOWEST = tl.constexpr(-3.4e38)  # stands for the largest logit until there is one


@triton.jit
def online_softmax(logits, top, total):
    """A tile's weights, the factor on all earlier ones, and the new `top` and `total`."""
    higher = tl.maximum(top, tl.max(logits, 1))
    weights = tl.exp(logits - higher[:, None])
    decay = tl.exp(top - higher)
    return weights, decay, higher, total * decay + tl.sum(weights, 1)


@triton.jit
def store_parts(Sums, Stats, part, wanted, sums, top, total, SIZE: tl.constexpr):
    channel = tl.arange(0, sums.shape[1])[None, :]
    tl.store(Sums + part[:, None] * SIZE + channel, sums, wanted[:, None] & (channel < SIZE))
    tl.store(Stats + part * 2, total, wanted)
    tl.store(Stats + part * 2 + 1, top, wanted)


@triton.jit
def merge_parts(
    Sums, Stats, query, splits, SIZE: tl.constexpr, WIDTH: tl.constexpr, MOST: tl.constexpr
):
    """One query's output [1, WIDTH], from its parts, of which there are at most `MOST`."""
    split, channel = tl.arange(0, MOST)[:, None], tl.arange(0, WIDTH)[None, :]
    part, real = query * splits + split, split < splits
    tops = tl.load(Stats + part * 2 + 1, real, LOWEST)
    weights = tl.exp(tops - tl.max(tops))
    total = tl.sum(weights * tl.load(Stats + part * 2, real, 0.0))
    sums = tl.load(Sums + part * SIZE + channel, real & (channel < SIZE), 0.0)
    return tl.sum(sums * weights, 0, keep_dims=True) / tl.maximum(total, TINY)
