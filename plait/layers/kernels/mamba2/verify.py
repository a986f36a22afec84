"""The parts of Mamba-2's decode that take a sequence's drafts together, on the tensor cores.

decode.py takes each new token by itself, which is quickest for one token and a short tail. With
drafts, that reads and multiplies the tail's B, and the checkpoint, once for each of them. Here each
is an operand of one matrix product. The results are the same, and the tuner chooses.
"""

from __future__ import annotations

from plait.layers.kernels.device_functions import LOG2_E, chain, dot, pin
from plait.layers.kernels.launch import tl, triton
from plait.layers.kernels.mamba2.scalars import state_weights, step_size
from plait.layers.kernels.sequences import CACHED, FOLDED, RECORD, ROW, SLOT, TOKENS


@triton.jit
def tail_of_run(
    xbc: tl.tensor,
    dt: tl.tensor,
    A: tl.tensor,
    D: tl.tensor,
    dt_bias: tl.tensor,
    tail_x: tl.tensor,
    tail_b: tl.tensor,
    tail_delta: tl.tensor,
    cs: tl.tensor,
    weights: tl.tensor,
    decays: tl.tensor,
    table: tl.tensor,
    dt_stride: tl.tensor,
    tail_stride: tl.tensor,
    delta_stride: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    H: tl.constexpr,
    P: tl.constexpr,
    N: tl.constexpr,
    G: tl.constexpr,
    WIDTH: tl.constexpr,
    LENGTH: tl.constexpr,
    FOLD: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_X: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_W: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """As decode.py's `_tail`, with one program for all of a sequence's new tokens."""
    blocks: tl.constexpr = (H // G + BLOCK_H - 1) // BLOCK_H
    row_width: tl.constexpr = H * P + 2 * G * N
    group, block = tl.program_id(0) // blocks, tl.program_id(0) % blocks
    s = tl.program_id(2).to(tl.int64)
    record = table + s * RECORD
    row, slot = tl.load(record + ROW).to(tl.int64), tl.load(record + SLOT).to(tl.int64)
    tokens, cached = tl.load(record + TOKENS), tl.load(record + CACHED)
    folded = tl.load(record + FOLDED)
    first_head = group * (H // G) + block * BLOCK_H
    end_head = tl.minimum(first_head + BLOCK_H, (group + 1) * (H // G))

    # A tile of scalars has a line for each head, and a column for each entry j of the run. Spare
    # lines repeat the last.
    head = tl.minimum(first_head + tl.arange(0, BLOCK_H), end_head - 1)[:, None]
    j, first = tl.arange(0, LENGTH)[None, :], cached - folded
    rate, skip, bias = tl.load(A + head) * LOG2_E, tl.load(D + head), tl.load(dt_bias + head)
    tail_delta += slot * delta_stride + (((folded + j) & (LENGTH - 1)) * H + head)
    delta = tl.load(tail_delta, mask=j < first, other=0)
    chain(PDL)
    if tokens == 0:
        return

    xbc, dt = xbc + row * row_width, dt + row * dt_stride
    new = (j >= first) & (j < first + tokens)
    raw = tl.load(dt + ((j - first) * dt_stride + head), mask=new, other=0).to(tl.float32)

    entry, n = tl.arange(0, LENGTH)[:, None], tl.arange(0, BLOCK_N)[None, :]
    tail_b += slot * tail_stride + (((folded + entry) & (LENGTH - 1)) * (G * N) + group * N)
    b_at = tl.where(entry < first, tail_b, xbc + ((entry - first) * row_width + H * P + group * N))
    b = tl.load(b_at + n, mask=(entry < first + tokens) & (n < N), other=0)
    token = tl.arange(0, BLOCK_W)[:, None]
    c_at = xbc + (token * row_width + H * P + (G + group) * N + n)
    c = tl.load(c_at, mask=(token < tokens) & (n < N), other=0)

    channel = first_head * P + tl.arange(0, BLOCK_X)
    xs: tl.tuple = ()
    for i in tl.static_range(WIDTH):
        given = (i < tokens) & (channel < end_head * P)
        xs += (tl.load(xbc + i * row_width + channel, mask=given),)

    for i in tl.static_range(WIDTH):  # only now, since no load may pass a store
        x_at = tail_x + slot * tail_stride + ((cached + i) & (LENGTH - 1)) * (H * P)
        tl.store(x_at + channel, xs[i], mask=(i < tokens) & (channel < end_head * P))
    if block == 0:
        tl.store(tail_b + n, b, mask=(entry >= first) & (entry < first + tokens) & (n < N))
        cs += (s * WIDTH * G + group) * N
        tl.store(cs + (token * (G * N) + n), c, mask=(token < tokens) & (n < N))
    delta = pin(tl.where(new, step_size(raw + bias, low, high), delta))
    tl.store(tail_delta, delta, mask=new)

    # The first `count` entries are folded now, and y gets their term from the checkpoint.
    count = (cached + 1) // FOLD * FOLD - folded
    weights += s * (WIDTH + 1) * H * LENGTH + (head * LENGTH + j)
    decays += s * (WIDTH + 1) * H + head
    if count > 0:
        shares, decay = state_weights(tl.where(j < count, delta, 0), rate)
        tl.store(weights + WIDTH * H * LENGTH, shares)
        tl.store(decays + WIDTH * H, decay)

    # The tokens share one running sum of Δ, and each takes it as far as its own entry.
    delta = tl.where(j < count, 0, delta)
    sums, products = tl.cumsum(delta, 1), dot(b, tl.trans(c), None)
    for i in tl.static_range(WIDTH):
        seen = j <= first + i  # a later draft's Δ or B may not be finite
        total = tl.max(tl.where(seen, sums, 0), 1, keep_dims=True)
        product = tl.sum(tl.where(tl.arange(0, BLOCK_W)[None, :] == i, products, 0), 1)
        shares = tl.where(seen, tl.exp2((total - sums) * rate) * delta * product[None, :], 0)
        shares += tl.where(j == first + i, skip, 0)
        tl.store(weights + i * H * LENGTH, shares, mask=i < tokens)
        tl.store(decays + i * H, tl.exp2(total * rate), mask=i < tokens)


@triton.jit
def outputs_of_run(
    state: tl.tuple,
    x: tl.tensor,
    cs: tl.tensor,
    weights: tl.tensor,
    decays: tl.tensor,
    start: tl.tensor,
    first: tl.tensor,
    tokens: tl.tensor,
    H: tl.constexpr,
    P: tl.constexpr,
    N: tl.constexpr,
    G: tl.constexpr,
    BLOCK_W: tl.constexpr,
) -> tl.tensor:
    """y [channels, BLOCK_W] of all the new tokens, for the channels from `start` on.

    They are no more than a head has, so they lie in one head or in two. `state` has the
    checkpoint's columns in pieces, and x [channels, entries] the run. The pointers are at the first
    token's values. A 16-bit model's products are TF32, which rounds less than its x, B and C have
    been already.
    """
    precision: tl.constexpr = "ieee" if x.dtype == tl.float32 else "tf32"
    piece: tl.constexpr = state[0].shape[1]
    channels: tl.constexpr = x.shape[0]
    length: tl.constexpr = x.shape[1]
    heads: tl.constexpr = 1 if tl.constexpr(P) % channels == 0 else 2
    i, j = tl.arange(0, BLOCK_W)[None, :], tl.arange(0, length)
    real = i < tokens
    scalars: tl.tuple = ()
    for h in tl.static_range(heads):
        at = i * H + tl.minimum(start // P + h, H - 1)
        shares = tl.load(weights + at * length + j[:, None], mask=real, other=0)
        scalars += ((shares, tl.load(decays + at, mask=real, other=0)),)

    carried = tl.zeros([channels, BLOCK_W], tl.float32)
    for k in tl.static_range(len(state)):
        n = k * piece + tl.arange(0, piece)[:, None]
        c = tl.load(cs + i * (G * N) + n, mask=real & (n < N), other=0)
        carried = tl.dot(pin(state[k].to(tl.float32)), c, carried, input_precision=precision)

    # A product would spread a later draft's NaN to the tokens before it.
    x = pin(x.to(tl.float32))
    finite = tl.abs(x) < float("inf")
    spoiled = tl.min(tl.where(finite, length, j[None, :]), 1, keep_dims=True)
    x = tl.where(finite, x, 0)
    y = tl.dot(x, scalars[0][0], carried * scalars[0][1], input_precision=precision)
    if heads == 2:
        other = tl.dot(x, scalars[1][0], carried * scalars[1][1], input_precision=precision)
        y = tl.where(start % P + tl.arange(0, channels)[:, None] < P, y, other)
    return tl.where(first + i >= spoiled, float("nan"), y)
