"""Decode for the state space of ssm.py: reads the checkpoint, and writes it only once in FOLD tokens.

The tail is a ring of the x, B and Δ that came after the checkpoint, token t in row t mod its length. A step appends
its tokens and evaluates the run from the checkpoint. If its first token, the one that is certain, completes a multiple
of FOLD, the tail up to there is folded in. Drafts are never folded, so rejecting one only moves the cursor.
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
    delta: Tensor  # float32 [slots, heads, length]


class DecodeConfig(NamedTuple):
    block_p: int
    warps: int
    registers: int = 255


CANDIDATES = (DecodeConfig(32, 2), DecodeConfig(16, 1), DecodeConfig(64, 4), DecodeConfig(64, 4, 128))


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
    tails.delta.mT[slots, ring] = space.step_sizes(dt[rows[new]])

    position = s["folded"] + torch.arange(length, device=xbc.device)
    stored = [part[s["slot"], position % length] for part in (tails.x, tails.b, tails.delta.mT)]
    state = empty_unless(s["folded"] > 0, states[s["slot"][:, 0]])
    x, b, delta = (torch.where((position < s["cached"] + s["tokens"])[..., None], part, 0) for part in stored)
    out[rows[new]] = space.outputs(state, x, b, delta, c, s["cached"] - s["folded"] + step)[new].to(out.dtype)

    end = (s["cached"] + 1) // FOLD * FOLD
    if (folds := (end > s["folded"])[:, 0]).any():
        x, b, delta = (torch.where((position < end)[folds, :, None], part[folds], 0) for part in stored)
        states[s["slot"][folds, 0]] = space.advance(state[folds], x, b, delta).to(states.dtype)


@triton.jit
def _decode(
    xbc, dt, A, D, dt_bias, states, tail_x, tail_b, tail_delta, out, table,
    dt_stride, state_stride, tail_stride, delta_stride, low, high,
    H: tl.constexpr, P: tl.constexpr, N: tl.constexpr, G: tl.constexpr, WIDTH: tl.constexpr, LENGTH: tl.constexpr,
    FOLD: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_N: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    blocks: tl.constexpr = (P + BLOCK_P - 1) // BLOCK_P
    row_width: tl.constexpr = H * P + 2 * G * N
    head, block = tl.program_id(0) // blocks, tl.program_id(0) % blocks
    record = table + tl.program_id(1) * RECORD
    row, tokens, slot = tl.load(record + ROW), tl.load(record + TOKENS), tl.load(record + SLOT).to(tl.int64)
    cached, folded = tl.load(record + CACHED), tl.load(record + FOLDED)
    rate, skip, bias = tl.load(A + head), tl.load(D + head), tl.load(dt_bias + head)
    p, n, j = block * BLOCK_P + tl.arange(0, BLOCK_P), tl.arange(0, BLOCK_N), tl.arange(0, LENGTH)
    # No other kernel of this step writes this checkpoint, so its read may start before they have finished.
    cells = states + slot * state_stride + (head * P + p[:, None]) * N + n[None, :]
    in_state = (p[:, None] < P) & (n[None, :] < N)
    state = tl.load(cells, mask=in_state & (folded > 0), other=0, eviction_policy="evict_first").to(tl.float32)
    chain(PDL)
    if tokens == 0:
        return

    # The run from the checkpoint on: entry j comes from the tail, or from this step's rows if it is new.
    position = folded + j
    live, new = position < cached + tokens, (position >= cached) & (position < cached + tokens)
    ring, source = position % LENGTH, (row + position - cached).to(tl.int64)
    group = head // (H // G)
    x_ring = tail_x + slot * tail_stride + ring * (H * P) + head * P
    b_ring = tail_b + slot * tail_stride + ring * (G * N) + group * N
    delta_ring = tail_delta + slot * delta_stride + head * LENGTH + ring
    x_at = tl.where(new, xbc + source * row_width + head * P, x_ring)
    b_at = tl.where(new, xbc + source * row_width + H * P + group * N, b_ring)
    x = tl.load(x_at[:, None] + p[None, :], mask=live[:, None] & (p[None, :] < P), other=0)
    b = tl.load(b_at[:, None] + n[None, :], mask=live[:, None] & (n[None, :] < N), other=0)
    raw = tl.load(dt + source * dt_stride + head, mask=new, other=0).to(tl.float32)
    delta = tl.where(new, step_size(raw + bias, low, high), tl.load(delta_ring, mask=position < cached, other=0))
    sums = tl.cumsum(delta, 0) * rate

    for i in tl.static_range(WIDTH):
        at, real = cached - folded + i, i < tokens
        c_at = xbc + (row + i).to(tl.int64) * row_width + H * P + (G + group) * N + n
        c = tl.load(c_at, mask=real & (n < N), other=0).to(tl.float32)[None, :]
        upto = tl.sum(tl.where(j == at, sums, 0))
        weights = tl.exp(tl.minimum(upto - sums, 0)) * delta * tl.sum(b * c, 1) + tl.where(j == at, skip, 0)
        y = tl.exp(upto) * tl.sum(state * c, 1) + tl.sum(tl.where((j <= at)[:, None], weights[:, None] * x, 0), 0)
        tl.store(out + (row + i).to(tl.int64) * (H * P) + head * P + p, y, mask=real & (p < P))

    tl.store(x_ring[:, None] + p[None, :], x, mask=new[:, None] & (p[None, :] < P))
    if block == 0:
        tl.store(delta_ring, delta, mask=new)
        if head % (H // G) == 0:
            tl.store(b_ring[:, None] + n[None, :], b, mask=new[:, None] & (n[None, :] < N))

    count = (cached + 1) // FOLD * FOLD - folded
    if count > 0:
        last = tl.sum(tl.where(j == count - 1, sums, 0))
        weighted = (tl.exp(tl.minimum(last - sums, 0)) * delta)[:, None] * x
        weighted = tl.trans(tl.where((j < count)[:, None], weighted, 0))
        accepted = tl.where((j < count)[:, None], b, 0).to(b.dtype)
        # Two products, of the leading bits and of the rest, keep the float32 weights from being rounded to 16 bits.
        leading = weighted.to(b.dtype)
        # Reading the checkpoint again, from the cache, costs the other steps fewer registers than keeping it would.
        state = tl.exp(last) * tl.load(cells, mask=in_state & (folded > 0), other=0).to(tl.float32)
        state = dot(leading, accepted, state)
        tl.store(cells, dot((weighted - leading).to(b.dtype), accepted, state), mask=in_state)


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
    table = batch.decodes.table

    def attempt(config: DecodeConfig) -> None:
        block_p = max(min(config.block_p, power_of_2(space.head_size)), 16)
        launch(
            _decode, (space.heads * cdiv(space.head_size, block_p), len(table)),
            xbc, dt, space.A, space.D, space.dt_bias, states, *tails, out, table,
            dt.stride(0), states.stride(0), tails.x.stride(0), tails.delta.stride(0), *space.limits,
            **space.sizes, WIDTH=batch.decode_width, LENGTH=tails.x.shape[1], FOLD=FOLD, BLOCK_P=block_p,
            BLOCK_N=max(power_of_2(space.state_size), 16), num_warps=config.warps, maxnreg=config.registers,
        )  # fmt: skip

    shape = (*space.sizes.values(), xbc.itemsize, states.itemsize, batch.decode_width)
    tuner.run("ssm_decode", shape, power_of_2(len(table)), CANDIDATES, attempt)
