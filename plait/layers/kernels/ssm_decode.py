"""Decode for the state space of ssm.py: reads the checkpoint, and writes it only once in FOLD tokens.

The tail is a ring of the x, B and Δ that came after the checkpoint, token t in row t mod its length. A step appends
its tokens and evaluates the run from the checkpoint. If its first token, the one that is certain, completes a multiple
of FOLD, the tail up to there is folded in. Drafts are never folded, so rejecting one only moves the cursor.

One kernel does all that concerns the tail, so that the other has little to do but stream the checkpoints.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from plait.layers.forward_batch import ForwardBatch
from plait.layers.kernels.launch import cdiv, chain, dot, launch, power_of_2, tl, triton, uses_triton
from plait.layers.kernels.records import CACHED, FOLDED, RECORD, ROW, SLOT, TOKENS
from plait.layers.kernels.ssm import StateSpace, empty_unless, step_size
from plait.layers.tuner import Tuner
from plait.sizes import FOLD


class Tails(NamedTuple):
    x: Tensor  # [slots, length, heads·head_size]
    b: Tensor  # [slots, length, groups·state_size]
    delta: Tensor  # float32 [slots, length, heads]


class TailConfig(NamedTuple):
    heads: int
    warps: int


class DecodeConfig(NamedTuple):
    channels: int  # a program streams this many rows of the checkpoint
    warps: int
    registers: int


TAIL_CANDIDATES = (TailConfig(4, 1), TailConfig(2, 1))
CANDIDATES = (DecodeConfig(64, 4, 128), DecodeConfig(64, 4, 168))

PIECE = 32  # columns of the checkpoint in one load: a warp then spans four rows, and sums them with few shuffles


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
def _entry(values: tl.tensor, j: tl.tensor, index: tl.tensor) -> tl.tensor:
    """Column `index` of values [heads, entries], or 0 if it has none."""
    return tl.sum(tl.where(j[None, :] == index, values, 0), 1, keep_dims=True)


@triton.jit
def _tail(
    xbc: tl.tensor, dt: tl.tensor, A: tl.tensor, D: tl.tensor, dt_bias: tl.tensor, tail_x: tl.tensor, tail_b: tl.tensor,
    tail_delta: tl.tensor, partial: tl.tensor, factors: tl.tensor, table: tl.tensor, dt_stride: tl.tensor,
    tail_stride: tl.tensor, delta_stride: tl.tensor, low: tl.tensor, high: tl.tensor,
    H: tl.constexpr, P: tl.constexpr, N: tl.constexpr, G: tl.constexpr, WIDTH: tl.constexpr, LENGTH: tl.constexpr,
    FOLD: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_N: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Appends to the tail, and leaves in partial [sequences, WIDTH, H·P + G·N] y without the checkpoint's term, and C.

    factors [sequences, WIDTH + 1 + FOLD, H] gets the checkpoint's decay up to each new token and then, for a fold,
    its decay up to the fold and the weight of each entry of the tail.
    """
    blocks: tl.constexpr = (H // G + BLOCK_H - 1) // BLOCK_H
    row_width: tl.constexpr = H * P + 2 * G * N
    s, group, block = tl.program_id(1).to(tl.int64), tl.program_id(0) // blocks, tl.program_id(0) % blocks
    record = table + s * RECORD
    row, slot = tl.load(record + ROW).to(tl.int64), tl.load(record + SLOT).to(tl.int64)
    tokens, cached, folded = tl.load(record + TOKENS), tl.load(record + CACHED), tl.load(record + FOLDED)
    member = block * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
    head, is_head = group * (H // G) + member, member < H // G
    rate, skip = tl.load(A + head, mask=is_head, other=0), tl.load(D + head, mask=is_head, other=0)
    bias = tl.load(dt_bias + head, mask=is_head, other=0)
    p, n, j = tl.arange(0, BLOCK_P)[None, :], tl.arange(0, BLOCK_N)[None, :], tl.arange(0, LENGTH)
    channel, is_channel = head * P + p, is_head & (p < P)
    tail_x += slot * tail_stride + channel
    tail_b += slot * tail_stride + group * N + n
    tail_delta += slot * delta_stride + head

    # The run from the checkpoint on: first what earlier steps left, and from entry `first` on, this step's tokens.
    first = cached - folded
    ring, old = (folded + j) % LENGTH, j < first
    x = tl.load(tail_x[:, None] + ring[None, :, None] * (H * P), mask=old[None, :, None] & is_channel[:, None], other=0)
    b = tl.load(tail_b + ring[:, None] * (G * N), mask=old[:, None] & (n < N), other=0)
    delta = tl.load(tail_delta + ring[None, :] * H, mask=old[None, :] & is_head, other=0)  # [heads, entries]
    chain(PDL)
    if tokens == 0:
        return
    new_x: tl.tuple = ()
    new_b: tl.tuple = ()
    c: tl.tuple = ()
    for i in tl.static_range(WIDTH):
        inputs, real = xbc + (row + i) * row_width, i < tokens
        new_x += (tl.load(inputs + channel, mask=real & is_channel, other=0),)
        new_b += (tl.load(inputs + H * P + group * N + n, mask=real & (n < N), other=0),)
        c += (tl.load(inputs + H * P + (G + group) * N + n, mask=real & (n < N), other=0).to(tl.float32),)
        raw = tl.load(dt + (row + i) * dt_stride + head, mask=real & is_head, other=0).to(tl.float32)
        new_delta, entry = step_size(raw + bias, low, high), (cached + i) % LENGTH
        tl.store(tail_x + entry * (H * P), new_x[i], mask=real & is_channel)
        tl.store(tail_b + entry * (G * N), new_b[i], mask=real & (n < N) & (block == 0))
        tl.store(tail_delta + entry * H, new_delta, mask=real & is_head)
        delta = tl.where(j[None, :] == first + i, new_delta, delta)
    sums = tl.cumsum(delta, 1) * rate
    factors += s * (WIDTH + 1 + FOLD) * H + head
    count = (cached + 1) // FOLD * FOLD - folded  # the entries to fold, which the outputs then get from the checkpoint
    last = _entry(sums, j, count - 1)

    for i in tl.static_range(WIDTH):
        upto = _entry(sums, j, first + i)
        weights = tl.where(j[None, :] < count, 0, tl.exp(tl.minimum(upto - sums, 0)) * delta)
        y = tl.sum((weights * tl.sum(b * c[i], 1)[None, :])[:, :, None] * x, 1) + skip * new_x[i]
        for k in tl.static_range(i + 1):
            y += _entry(weights, j, first + k) * tl.sum(new_b[k] * c[i]) * new_x[k]
        target = partial + (s * WIDTH + i) * (H * P + G * N)
        tl.store(target + channel, y, mask=is_channel)
        tl.store(target + H * P + group * N + n, c[i], mask=(n < N) & (block == 0))
        tl.store(factors + i * H, tl.exp(tl.minimum(upto - last, 0)), mask=is_head)
    if count > 0:
        shares = tl.exp(tl.minimum(last - sums, 0)) * delta
        tl.store(factors + WIDTH * H, tl.exp(last), mask=is_head)
        tl.store(factors + (WIDTH + 1 + j[None, :]) * H, shares, mask=is_head & (j[None, :] < count))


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

            for i in tl.static_range(WIDTH):
                real, source = inside & (i < tokens), partial + (s * WIDTH + i) * (H * P + G * N)
                rest, decay = tl.load(source + channel, mask=real), tl.load(factors + i * H, mask=real)
                products = tl.zeros([BLOCK, PIECE], tl.float32)
                for k in tl.static_range(pieces):
                    c_at = tl.broadcast_to(source + H * P + group * N + k * PIECE + n, [BLOCK, PIECE])
                    products += state[k].to(tl.float32) * tl.load(c_at, mask=k * PIECE + n < N, other=0)
                y = rest + decay * tl.sum(products, 1)
                tl.store(out + (row + i) * (H * P) + channel, y, mask=real)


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
    members, block_p = space.heads // space.groups, power_of_2(space.head_size)
    partial = space.A.new_empty(len(table), width, out.shape[1] + space.groups * space.state_size)
    factors = space.A.new_empty(len(table), width + 1 + FOLD, space.heads)
    sizes = {**space.sizes, "WIDTH": width, "LENGTH": length, "FOLD": FOLD}
    shape, bucket = (*space.sizes.values(), xbc.itemsize, states.itemsize, width), power_of_2(len(table))

    def tail(config: TailConfig) -> None:
        launch(
            _tail, (space.groups * cdiv(members, config.heads), len(table)), xbc, dt, space.A, space.D, space.dt_bias,
            *tails, partial, factors, table, dt.stride(0), tails.x.stride(0), tails.delta.stride(0), *space.limits,
            **sizes, BLOCK_H=config.heads, BLOCK_P=block_p, BLOCK_N=power_of_2(space.state_size),
            num_warps=config.warps * length // FOLD,
        )  # fmt: skip

    def checkpoint(config: DecodeConfig) -> None:
        launch(
            _checkpoint, (space.groups * cdiv(members * space.head_size, config.channels), len(table)),
            states, tails.x, tails.b, partial, factors, out, table, states.stride(0), tails.x.stride(0),
            **sizes, BLOCK=config.channels, PIECE=PIECE, num_warps=config.warps,
            maxnreg=config.registers if space.state_size <= 128 else 255,
        )  # fmt: skip

    tuner.run("ssm_tail", shape, bucket, TAIL_CANDIDATES, tail)
    tuner.run("ssm_checkpoint", shape, bucket, CANDIDATES, checkpoint)
