"""Mamba-2's decode kernels, which read the checkpoint and write it only once in FOLD tokens.

The tail holds the x, B and Δ that came after the checkpoint (see ../recurrence.py). One kernel
appends to it and works out each head's scalars, so that the other has little to do but stream the
checkpoints and x. reference.py has the equations, and verify.py other ways for steps with drafts.
"""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from plait.constants import FOLD
from plait.integers import cdiv, power_of_2
from plait.layers.forward_batch import ForwardBatch
from plait.layers.kernels.device_functions import LOG2_E, chain, dot, pin
from plait.layers.kernels.launch import launch, tl, triton, uses_triton
from plait.layers.kernels.mamba2.reference import StateSpace, Tails, ssm_decode_ref
from plait.layers.kernels.mamba2.scalars import state_weights, step_size
from plait.layers.kernels.mamba2.verify import outputs_of_run, tail_of_run
from plait.layers.kernels.sequences import CACHED, FOLDED, RECORD, ROW, SLOT, TOKENS
from plait.layers.kernels.tuning.checked import checked
from plait.layers.kernels.tuning.tuner import Tuner


class TailConfig(NamedTuple):
    """A launch configuration of `_tail`."""

    warps: int
    whole_run: bool = False  # `tail_of_run` in its place


class DecodeConfig(NamedTuple):
    """A launch configuration of `_checkpoint`."""

    channels: int  # a program streams this many rows of the checkpoint
    # And this many columns in one load: fewer need fewer shuffles to sum, and more read better.
    piece: int
    warps: int
    registers: int
    whole_run: bool = False  # with `outputs_of_run`


TAIL_CANDIDATES = (TailConfig(4), TailConfig(2))
CANDIDATES = (
    DecodeConfig(64, 64, 4, 128),
    DecodeConfig(64, 128, 4, 128),
    DecodeConfig(64, 32, 4, 128),
    DecodeConfig(64, 32, 4, 168),
)
# For an engine that drafts, whose tails are longer.
RUN_TAIL_CANDIDATES = (TailConfig(4, True), TailConfig(2, True), TailConfig(4))
RUN_CANDIDATES = (
    DecodeConfig(64, 64, 4, 128, True),
    DecodeConfig(64, 128, 4, 168, True),
    DecodeConfig(64, 32, 4, 168),
)


@triton.jit
def _tail(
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
    PDL: tl.constexpr,
) -> None:
    """Appends to the tail, and works out the scalars of y = decay·S·C + Σ_j weight[j]·x[j].

    weights [sequences, WIDTH + 1, H, LENGTH] and decays [sequences, WIDTH + 1, H] get each new
    token's, and at index WIDTH a fold's. cs [sequences, WIDTH, G, N] gets C in float32, so that it
    loads as the checkpoint does.
    """
    blocks: tl.constexpr = (H // G + BLOCK_H - 1) // BLOCK_H
    row_width: tl.constexpr = H * P + 2 * G * N
    group = tl.program_id(0) // blocks
    block = tl.program_id(0) % blocks
    # A program serves new token i of sequence s.
    i, s = tl.program_id(1), tl.program_id(2).to(tl.int64)
    record = table + s * RECORD
    row = tl.load(record + ROW).to(tl.int64)
    slot = tl.load(record + SLOT).to(tl.int64)
    tokens = tl.load(record + TOKENS)
    cached = tl.load(record + CACHED)
    folded = tl.load(record + FOLDED)
    first_head = group * (H // G) + block * BLOCK_H
    end_head = tl.minimum(first_head + BLOCK_H, (group + 1) * (H // G))
    # Spare rows repeat the last.
    head = tl.minimum(first_head + tl.arange(0, BLOCK_H), end_head - 1)[:, None]
    rate = tl.load(A + head) * LOG2_E
    skip = tl.load(D + head)
    bias = tl.load(dt_bias + head)

    # The run from the checkpoint on is the old entries, which earlier steps left, and then this
    # step's tokens up to i.
    n = tl.arange(0, BLOCK_N)[None, :]
    j = tl.arange(0, LENGTH)
    first = cached - folded
    ring = (folded + j) & (LENGTH - 1)
    old = j < first
    new = (j >= first) & (j <= first + i)
    own = j == first + i
    tail_b += slot * tail_stride + ring[:, None] * (G * N) + group * N + n
    tail_delta += slot * delta_stride + ring[None, :] * H + head
    b = tl.load(tail_b, mask=old[:, None] & (n < N), other=0)
    delta = tl.load(tail_delta, mask=old[None, :], other=0)
    chain(PDL)
    if i >= tokens:
        return
    inputs = xbc + (row + i) * row_width
    rows = row + j - first
    channel = first_head * P + tl.arange(0, BLOCK_X)
    x = tl.load(inputs + channel, mask=channel < end_head * P)
    b += tl.load(
        xbc + rows[:, None] * row_width + H * P + group * N + n,
        mask=new[:, None] & (n < N),
        other=0,
    )
    raw = tl.load(dt + rows[None, :] * dt_stride + head, mask=new[None, :], other=0).to(tl.float32)
    c_at = inputs + H * P + (G + group) * N + n
    c = tl.load(c_at, mask=n < N, other=0)
    # Spares an exchange between threads.
    c_rows = tl.load(tl.broadcast_to(c_at, b.shape), mask=n < N, other=0)
    tail_x += slot * tail_stride + ((cached + i) & (LENGTH - 1)) * (H * P)
    tl.store(tail_x + channel, x, mask=channel < end_head * P)
    tl.store(cs + ((s * WIDTH + i) * G + group) * N + n, c, mask=(n < N) & (block == 0))
    delta = tl.where(new[None, :], step_size(raw + bias, low, high), delta)
    tl.store(tail_delta, delta, mask=own[None, :])
    tl.store(tail_b, b, mask=own[:, None] & (n < N) & (block == 0))

    # The first `count` entries are folded now, and y gets their term from the checkpoint.
    count = (cached + 1) // FOLD * FOLD - folded
    at = (s * (WIDTH + 1) + i) * H + head
    shares, decay = state_weights(tl.where(j[None, :] < count, 0, delta), rate)
    shares = shares * tl.sum(b.to(tl.float32) * c_rows, 1)[None, :] + tl.where(
        own[None, :], skip, 0
    )
    tl.store(weights + at * LENGTH + j[None, :], shares)
    tl.store(decays + at, decay)
    if (count > 0) & (i == 0):
        shares, decay = state_weights(tl.where(j[None, :] < count, delta, 0), rate)
        tl.store(weights + (at + WIDTH * H) * LENGTH + j[None, :], shares)
        tl.store(decays + at + WIDTH * H, decay)


@triton.jit
def _checkpoint(
    states: tl.tensor,
    tail_x: tl.tensor,
    tail_b: tl.tensor,
    cs: tl.tensor,
    weights: tl.tensor,
    decays: tl.tensor,
    out: tl.tensor,
    table: tl.tensor,
    state_stride: tl.tensor,
    tail_stride: tl.tensor,
    H: tl.constexpr,
    P: tl.constexpr,
    N: tl.constexpr,
    G: tl.constexpr,
    WIDTH: tl.constexpr,
    LENGTH: tl.constexpr,
    FOLD: tl.constexpr,
    BLOCK: tl.constexpr,
    PIECE: tl.constexpr,
    BLOCK_W: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Folds, and sums y. A group's heads share C, so its channels are one flat run of rows.

    With BLOCK_W above 0, all new tokens are summed at once, and a block is no larger than a head.
    """
    size: tl.constexpr = H // G * P
    blocks: tl.constexpr = (size + BLOCK - 1) // BLOCK
    pieces: tl.constexpr = (N + PIECE - 1) // PIECE
    s = tl.program_id(1).to(tl.int64)
    group = tl.program_id(0) // blocks
    record = table + s * RECORD
    row = tl.load(record + ROW).to(tl.int64)
    slot = tl.load(record + SLOT).to(tl.int64)
    tokens = tl.load(record + TOKENS)
    cached = tl.load(record + CACHED)
    folded = tl.load(record + FOLDED)
    if tokens == 0:  # a graph's pad sequence
        chain(PDL)
        return

    member = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    n = tl.arange(0, PIECE)[None, :]
    channel = group * size + member
    inside = (member < size) | (size % BLOCK == 0)
    head, j = channel // P, tl.arange(0, LENGTH)[None, :]
    first = cached - folded
    count = (cached + 1) // FOLD * FOLD - folded
    ring = (folded + j) & (LENGTH - 1)
    cells = states + slot * state_stride + channel[:, None] * N + n
    tail_x += slot * tail_stride + (ring * (H * P) + channel[:, None])
    cs += (s * WIDTH * G + group) * N
    weights += s * (WIDTH + 1) * H * LENGTH
    decays += s * (WIDTH + 1) * H

    # Compiled twice, so that the tensor cores' layout, which a fold needs, costs the other steps
    # nothing.
    for folds in tl.static_range(2):
        if (count > 0) == (folds == 1):
            state: tl.tuple = ()
            for k in tl.static_range(pieces):
                mask = inside[:, None] & (k * PIECE + n < N) & (folded > 0)
                state += (
                    tl.load(cells + k * PIECE, mask=mask, other=0, eviction_policy="evict_first"),
                )
            x = tl.load(
                tail_x, mask=inside[:, None] & (j < first), other=0, eviction_policy="evict_first"
            )
            chain(PDL)
            x += tl.load(
                tail_x, mask=inside[:, None] & (j >= first) & (j < first + tokens), other=0
            )
            if folds:
                shares = tl.load(
                    weights + (WIDTH * H + head[:, None]) * LENGTH + j,
                    mask=inside[:, None],
                    other=0,
                )
                kept = tl.load(decays + WIDTH * H + head, mask=inside)[:, None]
                entry = tl.arange(0, LENGTH)[:, None]
                b_at = (
                    tail_b
                    + slot * tail_stride
                    + ((folded + entry) & (LENGTH - 1)) * (G * N)
                    + group * N
                    + n
                )
                b: tl.tuple = ()
                for k in tl.static_range(pieces):
                    b += (
                        tl.load(
                            b_at + k * PIECE, mask=(entry < count) & (k * PIECE + n < N), other=0
                        ),
                    )
                x = pin(x.to(tl.float32)).to(x.dtype)
                weighted = tl.where(j < count, shares * x, 0)
                # Two products, of the leading bits and of the rest, keep the weights from being
                # rounded to 16 bits.
                leading = weighted.to(x.dtype)
                trailing = (weighted - leading).to(x.dtype)
                old, state = state, ()
                for k in tl.static_range(pieces):
                    state += (dot(trailing, b[k], dot(leading, b[k], pin(kept * old[k]))),)
                for k in tl.static_range(pieces):
                    mask = inside[:, None] & (k * PIECE + n < N)
                    tl.store(cells + k * PIECE, state[k], mask=mask, eviction_policy="evict_first")

            if BLOCK_W > 0:
                start = group * size + tl.program_id(0) % blocks * BLOCK
                run = outputs_of_run(
                    state, x, cs, weights, decays, start, first, tokens, H, P, N, G, BLOCK_W
                )
                token = tl.arange(0, BLOCK_W)[None, :]
                y_at = out + (row + token) * (H * P) + channel[:, None]
                tl.store(y_at, run, mask=inside[:, None] & (token < tokens))
            else:
                y: tl.tuple = ()
                for i in tl.static_range(WIDTH):
                    real = inside & (i < tokens)
                    shares = tl.load(
                        weights + (i * H + head[:, None]) * LENGTH + j, mask=real[:, None], other=0
                    )
                    decay = tl.load(decays + i * H + head, mask=real)
                    products = tl.zeros([BLOCK, PIECE], tl.float32)
                    for k in tl.static_range(pieces):
                        c_at = tl.broadcast_to(cs + i * G * N + k * PIECE + n, [BLOCK, PIECE])
                        products += state[k].to(tl.float32) * tl.load(
                            c_at, mask=k * PIECE + n < N, other=0
                        )
                    # x is used last: it changes layout behind a barrier, which would hold up the
                    # loads above.
                    carried, terms = decay * tl.sum(products, 1), shares * x
                    if i + 1 < WIDTH:  # a later draft's x may not be finite
                        terms = tl.where(j <= first + i, terms, 0)
                    y += (carried + tl.sum(terms, 1),)
                for i in tl.static_range(WIDTH):  # only now, since no load may pass a store
                    tl.store(out + (row + i) * (H * P) + channel, y[i], mask=inside & (i < tokens))


@checked(ssm_decode_ref, noise=("xbc", "dt", "out"), writes=("states", "tails", "out"))
def ssm_decode(
    space: StateSpace,
    xbc: Tensor,
    dt: Tensor,
    states: Tensor,
    tails: Tails,
    out: Tensor,
    batch: ForwardBatch,
    tuner: Tuner,
) -> None:
    """Fills the decoding sequences' rows of `out`.

    xbc and out are contiguous; tails.x and tails.b share a stride.
    """
    if not uses_triton(xbc):
        ssm_decode_ref(space, xbc, dt, states, tails, out, batch)
        return
    table = batch.decodes.table
    width = batch.decode_width
    length = tails.x.shape[1]
    members = space.heads // space.groups
    block_n = power_of_2(space.state_size)
    cs = space.A.new_empty(len(table), width, space.groups, space.state_size)
    weights = space.A.new_empty(len(table), width + 1, space.heads, length)
    decays = space.A.new_empty(len(table), width + 1, space.heads, 1)
    sizes = {**space.sizes, "WIDTH": width, "LENGTH": length, "FOLD": FOLD}
    shape = (*space.sizes.values(), xbc.itemsize, states.itemsize, width, length)
    bucket = power_of_2(len(table))

    def tail(config: TailConfig) -> None:
        block_h = min(power_of_2(members), 8 if config.whole_run else 16)
        run = {"BLOCK_W": max(power_of_2(width), 8)} if config.whole_run else {}
        launch(
            tail_of_run if run else _tail,
            (space.groups * cdiv(members, block_h), 1 if run else width, len(table)),
            xbc=xbc,
            dt=dt,
            A=space.A,
            D=space.D,
            dt_bias=space.dt_bias,
            tail_x=tails.x,
            tail_b=tails.b,
            tail_delta=tails.delta,
            cs=cs,
            weights=weights,
            decays=decays,
            table=table,
            dt_stride=dt.stride(0),
            tail_stride=tails.x.stride(0),
            delta_stride=tails.delta.stride(0),
            low=space.limits[0],
            high=space.limits[1],
            **sizes,
            BLOCK_H=block_h,
            BLOCK_X=power_of_2(block_h * space.head_size),
            BLOCK_N=max(block_n, 16) if run else block_n,
            **run,
            num_warps=config.warps,
        )

    def checkpoint(config: DecodeConfig) -> None:
        launch(
            _checkpoint,
            (space.groups * cdiv(members * space.head_size, config.channels), len(table)),
            states=states,
            tail_x=tails.x,
            tail_b=tails.b,
            cs=cs,
            weights=weights,
            decays=decays,
            out=out,
            table=table,
            state_stride=states.stride(0),
            tail_stride=tails.x.stride(0),
            **sizes,
            BLOCK=config.channels,
            PIECE=min(config.piece, max(block_n, 16)),
            BLOCK_W=max(power_of_2(width), 8) if config.whole_run else 0,
            num_warps=config.warps,
            maxnreg=config.registers if space.state_size <= 128 else 255,
        )

    tail_candidates = RUN_TAIL_CANDIDATES if length > FOLD else TAIL_CANDIDATES
    wide_heads = space.head_size >= RUN_CANDIDATES[0].channels
    candidates = RUN_CANDIDATES if width > 1 and wide_heads else CANDIDATES
    tuner.run("ssm_tail", shape, bucket, tail_candidates, tail)
    tuner.run("ssm_checkpoint", shape, bucket, candidates, checkpoint)
