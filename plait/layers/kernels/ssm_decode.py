"""Decode for the state space of ssm.py: reads the checkpoint, and writes it only once in FOLD tokens.

The tail is a ring of the x, B and Δ that came after the checkpoint, token t in row t mod its length. A step appends
its tokens and evaluates the run from the checkpoint. If its first token, the one that is certain, completes a multiple
of FOLD, the tail up to there is folded in. Drafts are never folded, so rejecting one only moves the cursor.

One kernel does all that concerns the tail, so that the other has little to do but stream the checkpoints.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from plait.layers.forward_batch import ForwardBatch
from plait.layers.kernels.launch import LOG2_E, cdiv, chain, dot, launch, power_of_2, tl, triton, uses_triton
from plait.layers.kernels.records import CACHED, FOLDED, RECORD, ROW, SLOT, TOKENS
from plait.layers.kernels.ssm import StateSpace, empty_unless, step_size
from plait.layers.tuner import Tuner
from plait.sizes import FOLD


class Tails(NamedTuple):
    x: Tensor  # [slots, length, heads·head_size]
    b: Tensor  # [slots, length, groups·state_size]
    delta: Tensor  # float32 [slots, length, heads]


class TailConfig(NamedTuple):
    warps: int
    strip: int  # a thread serves up to this many channels of one head


class DecodeConfig(NamedTuple):
    channels: int  # a program streams this many rows of the checkpoint
    piece: int  # and this many columns in one load: fewer need fewer shuffles to sum, and more read better
    warps: int
    registers: int


TAIL_CANDIDATES = (TailConfig(4, 8), TailConfig(2, 8), TailConfig(4, 4), TailConfig(4, 2))
CANDIDATES = (
    DecodeConfig(64, 64, 4, 128),
    DecodeConfig(64, 128, 4, 128),
    DecodeConfig(64, 32, 4, 128),
    DecodeConfig(64, 32, 4, 168),
)


def tail_length(decode_width: int) -> int:
    """Up to FOLD − 1 tokens outlast a step's first token; then come its accepted drafts and the next step's rows."""
    return power_of_2(FOLD - 2 + 2 * decode_width)


def ssm_decode_twin(
    space: StateSpace, xbc: Tensor, dt: Tensor, states: Tensor, tails: Tails, out: Tensor, batch: ForwardBatch
) -> None:
    if not batch.decodes.real:
        return
    s, length = batch.decodes.columns, tails.x.shape[1]
    step = torch.arange(batch.decode_width, device=xbc.device)
    new, rows = step < s["tokens"], s["row"] + torch.minimum(step, s["tokens"] - 1)
    x, b, c = space.split(xbc[rows])
    slots, ring = s["slot"].expand_as(new)[new], (s["cached"] + step)[new] % length
    tails.x[slots, ring], tails.b[slots, ring] = x[new], b[new]
    tails.delta[slots, ring] = space.step_sizes(dt[rows[new]])

    position = s["folded"] + torch.arange(length, device=xbc.device)
    stored = [part[s["slot"], position % length] for part in tails]
    state = empty_unless(s["folded"] > 0, states[s["slot"][:, 0]])
    x, b, delta = (torch.where((position < s["cached"] + s["tokens"])[..., None], part, 0) for part in stored)
    out[rows[new]] = space.outputs(state, x, b, delta, c, s["cached"] - s["folded"] + step)[new].to(out.dtype)

    end = (s["cached"] + 1) // FOLD * FOLD
    if (folds := (end > s["folded"])[:, 0]).any():
        x, b, delta = (torch.where((position < end)[folds, :, None], part[folds], 0) for part in stored)
        states[s["slot"][folds, 0]] = space.advance(state[folds], x, b, delta).to(states.dtype)


@triton.jit
def _shares(delta: tl.tensor, rate: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Each entry's weight in the state after steps delta [threads, entries], and their decay. rate is A·log₂e."""
    sums = tl.cumsum(delta, 1)
    total = tl.max(sums, 1, keep_dims=True)
    return tl.exp2((total - sums) * rate) * delta, tl.exp2(total * rate)


@triton.jit
def _overlaps(b: tl.tensor, c_at: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """B·C for each row of b. Reading C once for each row spares an exchange between threads."""
    return tl.sum(b * tl.load(tl.broadcast_to(c_at, b.shape), mask=inside, other=0).to(tl.float32), 1)


@triton.jit
def _tail(
    xbc: tl.tensor, dt: tl.tensor, A: tl.tensor, D: tl.tensor, dt_bias: tl.tensor, tail_x: tl.tensor, tail_b: tl.tensor,
    tail_delta: tl.tensor, partial: tl.tensor, factors: tl.tensor, table: tl.tensor, dt_stride: tl.tensor,
    tail_stride: tl.tensor, delta_stride: tl.tensor, low: tl.tensor, high: tl.tensor,
    H: tl.constexpr, P: tl.constexpr, N: tl.constexpr, G: tl.constexpr, WIDTH: tl.constexpr, LENGTH: tl.constexpr,
    FOLD: tl.constexpr, BLOCK_W: tl.constexpr, THREADS: tl.constexpr, STRIP: tl.constexpr, BLOCK_N: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Appends to the tail, and leaves in partial [sequences, WIDTH, H·P + G·N] y without the checkpoint's term, and C.

    factors [sequences, WIDTH + 1 + FOLD, H] gets the checkpoint's decay up to each new token and then, for a fold,
    its decay up to the fold and the weight of each entry of the tail.
    """
    strips: tl.constexpr = H // G * P // STRIP
    blocks: tl.constexpr = (strips + THREADS - 1) // THREADS
    row_width: tl.constexpr = H * P + 2 * G * N
    group, block = tl.program_id(0) // blocks, tl.program_id(0) % blocks
    i, s = tl.program_id(1), tl.program_id(2).to(tl.int64)  # a program serves new token i of sequence s
    record = table + s * RECORD
    row, slot = tl.load(record + ROW).to(tl.int64), tl.load(record + SLOT).to(tl.int64)
    tokens, cached, folded = tl.load(record + TOKENS), tl.load(record + CACHED), tl.load(record + FOLDED)
    # Each thread works out its head's scalars, which is quicker than sharing them. Spare threads repeat the last.
    strip = group * strips + tl.minimum(block * THREADS + tl.arange(0, THREADS), strips - 1)[:, None]
    head, channel, leads = (
        strip // (P // STRIP),
        strip * STRIP + tl.arange(0, STRIP)[None, :],
        strip % (P // STRIP) == 0,
    )
    rate, skip, bias = tl.load(A + head) * LOG2_E, tl.load(D + head), tl.load(dt_bias + head)
    n, j = tl.arange(0, BLOCK_N)[None, :], tl.arange(0, LENGTH)
    tail_x += slot * tail_stride + channel
    tail_b += slot * tail_stride + group * N + n
    tail_delta += slot * delta_stride + head

    # The run from the checkpoint on is the old entries, which earlier steps left, and then this step's tokens up to i.
    # Its first `count` entries are folded now, and y gets their term from the checkpoint.
    first, count = cached - folded, (cached + 1) // FOLD * FOLD - folded
    ring, old = (folded + j) & (LENGTH - 1), j < first
    old_x = tl.load(tail_x[:, None] + ring[None, :, None] * (H * P), mask=old[None, :, None], other=0)
    old_b = tl.load(tail_b + ring[:, None] * (G * N), mask=old[:, None] & (n < N), other=0)
    old_delta = tl.load(tail_delta + ring[None, :] * H, mask=old[None, :], other=0)
    old_shares, old_decay = _shares(old_delta, rate)
    chain(PDL)
    if i >= tokens:
        return
    k = tl.arange(0, BLOCK_W)
    inputs, new = xbc + (row + k) * row_width, k <= i
    new_x = tl.load(inputs[None, :, None] + channel[:, None], mask=new[None, :, None], other=0)
    new_b = tl.load(inputs[:, None] + H * P + group * N + n, mask=new[:, None] & (n < N), other=0)
    c_at = xbc + (row + i) * row_width + H * P + (G + group) * N + n
    c = tl.load(c_at, mask=n < N, other=0)
    raw = tl.load(dt + (row + k[None, :]) * dt_stride + head, mask=new[None, :], other=0).to(tl.float32)
    new_delta = tl.where(new[None, :], step_size(raw + bias, low, high), 0)
    new_shares, new_decay = _shares(new_delta, rate)
    old_weights = old_shares * tl.where(j < count, 0, _overlaps(old_b, c_at, n < N))[None, :]
    new_weights = new_shares * tl.where(first + k < count, 0, _overlaps(new_b, c_at, n < N))[None, :]
    new_weights += tl.where(k[None, :] == i, skip, 0)
    y = tl.sum(old_weights[:, :, None] * old_x, 1) * new_decay + tl.sum(new_weights[:, :, None] * new_x, 1)

    ring, own = (cached + k) & (LENGTH - 1), k == i
    tl.store(tail_x[:, None] + ring[None, :, None] * (H * P), new_x, mask=own[None, :, None])
    tl.store(tail_b + ring[:, None] * (G * N), new_b, mask=own[:, None] & (n < N) & (block == 0))
    tl.store(tail_delta + ring[None, :] * H, new_delta, mask=own[None, :] & leads)
    partial += (s * WIDTH + i) * (H * P + G * N)
    factors += s * (WIDTH + 1 + FOLD) * H + head
    tl.store(partial + channel, y)
    tl.store(partial + H * P + group * N + n, c, mask=(n < N) & (block == 0))
    decay = old_decay * new_decay
    if count > 0:
        old_folds, new_folds = (old & (j < count))[None, :], (first + k < count)[None, :]
        rest = tl.sum(tl.where(old_folds, 0, old_delta), 1) + tl.sum(tl.where(new_folds, 0, new_delta), 1)
        decay = tl.exp2(rest[:, None] * rate)
        if i == 0:
            old_shares, old_decay = _shares(tl.where(old_folds, old_delta, 0), rate)
            new_shares, new_decay = _shares(tl.where(new_folds, new_delta, 0), rate)
            tl.store(factors + WIDTH * H, old_decay * new_decay, mask=leads)
            tl.store(factors + (WIDTH + 1 + j[None, :]) * H, old_shares * new_decay, mask=leads & old_folds)
            tl.store(factors + (WIDTH + 1 + first + k[None, :]) * H, new_shares, mask=leads & new_folds)
    tl.store(factors + i * H, decay, mask=leads)


@triton.jit
def _checkpoint(
    states: tl.tensor, tail_x: tl.tensor, tail_b: tl.tensor, partial: tl.tensor, factors: tl.tensor, out: tl.tensor,
    table: tl.tensor, state_stride: tl.tensor, tail_stride: tl.tensor,
    H: tl.constexpr, P: tl.constexpr, N: tl.constexpr, G: tl.constexpr, WIDTH: tl.constexpr, LENGTH: tl.constexpr,
    FOLD: tl.constexpr, BLOCK: tl.constexpr, PIECE: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Folds, and adds the checkpoint's term to y. A group's heads share C, so its channels are one flat run of rows."""
    size: tl.constexpr = H // G * P
    blocks: tl.constexpr = (size + BLOCK - 1) // BLOCK
    pieces: tl.constexpr = (N + PIECE - 1) // PIECE
    s, group = tl.program_id(1).to(tl.int64), tl.program_id(0) // blocks
    record = table + s * RECORD
    row, slot = tl.load(record + ROW).to(tl.int64), tl.load(record + SLOT).to(tl.int64)
    tokens, cached, folded = tl.load(record + TOKENS), tl.load(record + CACHED), tl.load(record + FOLDED)
    member, n = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK), tl.arange(0, PIECE)[None, :]
    channel, inside = group * size + member, (member < size) | (size % BLOCK == 0)
    cells = states + slot * state_stride + channel[:, None] * N + n
    factors += s * (WIDTH + 1 + FOLD) * H + channel // P
    count = (cached + 1) // FOLD * FOLD - folded

    # Compiled twice, so that the matrix units' layout, which a fold needs, costs the other steps nothing.
    for folds in tl.static_range(2):
        if (count > 0) == (folds == 1):
            state: tl.tuple = ()
            for k in tl.static_range(pieces):
                mask = inside[:, None] & (k * PIECE + n < N) & (folded > 0)
                state += (tl.load(cells + k * PIECE, mask=mask, other=0, eviction_policy="evict_first"),)
            chain(PDL)
            if folds:
                j = tl.arange(0, FOLD)
                ring, taken = slot * tail_stride, inside[:, None] & (j < count)[None, :]
                entry = (folded + j) % LENGTH
                x = tl.load(tail_x + ring + entry[None, :] * (H * P) + channel[:, None], mask=taken, other=0)
                weighted = x * tl.load(factors[:, None] + (WIDTH + 1 + j[None, :]) * H, mask=taken, other=0)
                # Two products, of the leading bits and of the rest, keep the weights from being rounded to 16 bits.
                leading = weighted.to(x.dtype)
                trailing = (weighted - leading).to(x.dtype)
                kept, old, state = tl.load(factors + WIDTH * H, mask=inside)[:, None], state, ()
                for k in tl.static_range(pieces):
                    b_at = tail_b + ring + entry[:, None] * (G * N) + group * N + k * PIECE + n
                    b = tl.load(b_at, mask=(j < count)[:, None] & (k * PIECE + n < N), other=0)
                    state += (dot(trailing, b, dot(leading, b, kept * old[k])),)
                for k in tl.static_range(pieces):
                    tl.store(cells + k * PIECE, state[k], mask=inside[:, None] & (k * PIECE + n < N))

            y: tl.tuple = ()
            for i in tl.static_range(WIDTH):
                real, source = inside & (i < tokens), partial + (s * WIDTH + i) * (H * P + G * N)
                rest, decay = tl.load(source + channel, mask=real), tl.load(factors + i * H, mask=real)
                products = tl.zeros([BLOCK, PIECE], tl.float32)
                for k in tl.static_range(pieces):
                    c_at = tl.broadcast_to(source + H * P + group * N + k * PIECE + n, [BLOCK, PIECE])
                    products += state[k].to(tl.float32) * tl.load(c_at, mask=k * PIECE + n < N, other=0)
                y += (rest + decay * tl.sum(products, 1),)
            for i in tl.static_range(WIDTH):  # only now, since no load may pass a store
                tl.store(out + (row + i) * (H * P) + channel, y[i], mask=inside & (i < tokens))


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
    """Fills the decoding sequences' rows of `out`. xbc and out are contiguous; tails.x and tails.b share a stride."""
    if not uses_triton(xbc):
        ssm_decode_twin(space, xbc, dt, states, tails, out, batch)
        return
    table, width, length = batch.decodes.table, batch.decode_width, tails.x.shape[1]
    size, block_n = space.heads // space.groups * space.head_size, power_of_2(space.state_size)
    partial = space.A.new_empty(len(table), width, out.shape[1] + space.groups * space.state_size)
    factors = space.A.new_empty(len(table), width + 1 + FOLD, space.heads)
    sizes = {**space.sizes, "WIDTH": width, "LENGTH": length, "FOLD": FOLD}
    shape, bucket = (*space.sizes.values(), xbc.itemsize, states.itemsize, width), power_of_2(len(table))

    def tail(config: TailConfig) -> None:
        strip, threads = math.gcd(config.strip, space.head_size), 32 * config.warps
        launch(
            _tail, (space.groups * cdiv(size, strip * threads), width, len(table)),
            xbc, dt, space.A, space.D, space.dt_bias, *tails, partial, factors, table,
            dt.stride(0), tails.x.stride(0), tails.delta.stride(0), *space.limits, **sizes, BLOCK_W=power_of_2(width),
            THREADS=threads, STRIP=strip, BLOCK_N=block_n, num_warps=config.warps,
        )  # fmt: skip

    def checkpoint(config: DecodeConfig) -> None:
        launch(
            _checkpoint, (space.groups * cdiv(size, config.channels), len(table)),
            states, tails.x, tails.b, partial, factors, out, table, states.stride(0), tails.x.stride(0),
            **sizes, BLOCK=config.channels, PIECE=min(config.piece, max(block_n, 16)), num_warps=config.warps,
            maxnreg=config.registers if space.state_size <= 128 else 255,
        )  # fmt: skip

    fitting = [config for config in TAIL_CANDIDATES if config.strip * length <= 128]  # registers
    tuner.run("ssm_tail", shape, bucket, fitting, tail)
    tuner.run("ssm_checkpoint", shape, bucket, CANDIDATES, checkpoint)
