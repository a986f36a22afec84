"""Prefill for the gated delta rule (reference.py), chunk by chunk on the absolute grid of PAGE.

The first kernel does all that needs no state, for every chunk at once. Above all it inverts the
chunk's triangular system. With r = v − exp(G)·S·k, what the state is missing, that leaves

    u = T·r,   o = exp(G)·S·q + P·r

The second kernel scans the chunks in order with the state in registers, and saves a checkpoint at
each save point. It takes o from r and not from u, whose terms cancel where keys are similar.

Queries and keys go to the tensor cores as they are. Their lengths are among the scalars.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from plait.constants import PAGE
from plait.integers import cdiv, power_of_2
from plait.layers.forward_batch import ForwardBatch
from plait.layers.kernels.delta.reference import LENGTH_EPS, DeltaRule
from plait.layers.kernels.device_functions import LOG2_E, chain, dot, softplus
from plait.layers.kernels.launch import launch, tl, triton, uses_triton
from plait.layers.kernels.ragged import load_tile, store_tile, tiles_of
from plait.layers.kernels.recurrence import chunk_rows
from plait.layers.kernels.sequences import (
    CACHED,
    RECORD,
    ROW,
    SOURCE,
    STOPS,
    TOKENS,
    find_tile,
    read_stop,
)
from plait.layers.kernels.tuning.checked import checked
from plait.layers.kernels.tuning.tuner import Tuner


class ChunksConfig(NamedTuple):
    """A launch configuration of the kernel that inverts the chunks."""

    registers: int


class ScanConfig(NamedTuple):
    """A launch configuration of the scan."""

    channels: int  # a program takes this many of a head's value channels
    warps: int
    stages: int


CHUNKS_CANDIDATES = (ChunksConfig(registers=168), ChunksConfig(registers=128))
CANDIDATES = (
    ScanConfig(channels=64, warps=4, stages=3),
    ScanConfig(channels=64, warps=4, stages=2),
    ScanConfig(channels=16, warps=4, stages=1),
)

_LOG2_PAGE = tl.constexpr(PAGE.bit_length() - 1)

SCALARS = tl.constexpr(4)
"""What each token brings to the scan: the factors of S·k, of S·q, of u⊗k, and of the old state."""


def delta_prefill_ref(
    rule: DeltaRule, qkv: Tensor, gates: Tensor, states: Tensor, out: Tensor, batch: ForwardBatch
) -> None:
    for r, stops in batch.extends.real:
        state = states[r.source, None] if r.cached else torch.zeros_like(states[:1])
        state, position = state.to(rule.rates.dtype), r.cached
        for stop, slot in stops:
            while position < stop:
                end = min(stop, (position // PAGE + 1) * PAGE)
                rows = slice(r.row + position - r.cached, r.row + end - r.cached)
                q, k, v, beta, g = rule.inputs(qkv[None, rows], gates[None, rows])
                u = rule.correct(state, k, v, beta, g)
                out[rows] = rule.outputs(state, q, k, u, g)[0].flatten(1)
                state, position = rule.advance(state, k, u, g), end
            states[slot] = state[0]


@triton.jit
def _scales(products: tl.tensor, diagonal: tl.tensor) -> tl.tensor:
    """What scales some vectors to unit length, from their products with one another."""
    return tl.rsqrt(tl.sum(tl.where(diagonal, products, 0), 1) + LENGTH_EPS)


@triton.jit
def _invert(lower: tl.tensor, operands: tl.constexpr) -> tl.tensor:
    """(I + lower)⁻¹ for a strictly lower-triangular tile [PAGE, PAGE].

    Each round joins the inverses of neighbouring diagonal blocks:

        [A 0]⁻¹ = [  A⁻¹        0 ]
        [C B]     [−B⁻¹·C·A⁻¹  B⁻¹]

    The series I − lower + lower² − … would take no more products, but similar keys make its terms
    huge. Here every entry stays near 1 or below, so float16 operands have the range.
    """
    size: tl.constexpr = lower.shape[0]
    i, j = tl.arange(0, size)[:, None], tl.arange(0, size)[None, :]
    inverse = tl.where(i == j, 1, tl.where(i ^ j == 1, -lower, 0))  # blocks of 2
    minus_lower = (-lower).to(operands)
    for level in tl.static_range(1, _LOG2_PAGE):
        blocks = inverse.to(operands)
        corners = tl.where((i ^ j) >> level == 1, dot(blocks, minus_lower, None), 0)
        inverse = dot(corners.to(operands), blocks, inverse)
    return inverse


@triton.jit(do_not_specialize=["sequences"])
def _delta_chunks(
    qks: tl.tensor,
    gates: tl.tensor,
    rates: tl.tensor,
    dt_bias: tl.tensor,
    matrices: tl.tensor,
    scalars: tl.tensor,
    table: tl.tensor,
    sequences: tl.tensor,
    gates_stride: tl.tensor,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program takes one value head of one chunk.

    matrices [tiles, VALUE_HEADS, 2, CHUNK, CHUNK] gets T and P.
    scalars [tiles, VALUE_HEADS, SCALARS, CHUNK] gets the rest.
    """
    operands: tl.constexpr = tl.float32 if matrices.dtype.element_ty == tl.float32 else tl.float16
    width: tl.constexpr = 2 * KEY_HEADS * KEY_SIZE + VALUE_HEADS * VALUE_SIZE
    tile, head = tl.program_id(0) // VALUE_HEADS, tl.program_id(0) % VALUE_HEADS
    key_head = head // (VALUE_HEADS // KEY_HEADS)
    s, chunk = find_tile(table, sequences, tile, ROW, CHUNK, 2)
    record = table + s * RECORD
    first, count = chunk_rows(chunk, tl.load(record + CACHED), tl.load(record + TOKENS), CHUNK)
    row = tl.load(record + ROW) + first
    chain(PDL)
    if count <= 0:
        return

    t = tl.arange(0, CHUNK)
    i, j, live = t[:, None], t[None, :], t < count
    gates += (row + t).to(tl.int64) * gates_stride + head
    b = tl.load(gates, mask=live, other=0).to(tl.float32)
    a = tl.load(gates + VALUE_HEADS, mask=live, other=0).to(tl.float32)
    q = load_tile(qks, row, count, key_head, 0, width, KEY_SIZE, CHUNK, BLOCK_K)
    k = load_tile(qks, row, count, KEY_HEADS + key_head, 0, width, KEY_SIZE, CHUNK, BLOCK_K)

    # A tile's squared lengths are the diagonal of its product with itself.
    q_scales = _scales(dot(q, tl.trans(q), None), i == j) * KEY_SIZE**-0.5
    kk = dot(k, tl.trans(k), None)
    k_scales, beta = _scales(kk, i == j), tl.sigmoid(b)
    g = tl.where(live, tl.load(rates + head) * softplus(a + tl.load(dt_bias + head)), 0)
    # A sum less itself must be exactly 0, however large it is. So the factor comes first, or it
    # would be fused into the subtraction. And the total is no pad's sum, which rounds otherwise.
    sums = tl.cumsum(g * LOG2_E)
    total = tl.min(tl.where(live, sums, 0))
    at = tl.program_id(0).to(tl.int64)
    scalars += at * SCALARS * CHUNK + t
    tl.store(scalars, tl.exp2(sums) * k_scales)
    tl.store(scalars + CHUNK, tl.exp2(sums) * q_scales)
    tl.store(scalars + 2 * CHUNK, tl.exp2(total - sums) * k_scales)
    tl.store(scalars + 3 * CHUNK, tl.exp2(sums))

    decay = tl.where(i >= j, tl.exp2(sums[:, None] - sums[None, :]) * k_scales[None, :], 0)
    lower = tl.where(i > j, (beta * k_scales)[:, None] * decay * kk, 0)
    reads = (q_scales[:, None] * decay * dot(q, tl.trans(k), None)).to(operands)
    inverse = _invert(lower, operands)
    matrices += at * 2 * CHUNK * CHUNK + (i * CHUNK + j)
    tl.store(matrices, inverse * beta[None, :])
    tl.store(matrices + CHUNK * CHUNK, dot(reads, inverse.to(operands), None) * beta[None, :])


@triton.jit
def _delta_scan(
    qks: tl.tensor,
    vs: tl.tensor,
    outs: tl.tensor,
    matrices: tl.tensor,
    scalars: tl.tensor,
    states: tl.tensor,
    table: tl.tensor,
    state_stride: tl.tensor,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    STAGES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program takes some value channels of one head of one sequence, through all its chunks.

    Tiles of values are [channels, tokens]. What one product gives is then the left operand of the
    next, and stays in registers.
    """
    blocks: tl.constexpr = (VALUE_SIZE + BLOCK_V - 1) // BLOCK_V
    values: tl.constexpr = VALUE_HEADS * VALUE_SIZE
    width: tl.constexpr = 2 * KEY_HEADS * KEY_SIZE + values
    s, head = tl.program_id(1), tl.program_id(0) // blocks
    edge, key_head = tl.program_id(0) % blocks * BLOCK_V, head // (VALUE_HEADS // KEY_HEADS)
    record = table + s * RECORD
    row, tokens, cached = tl.load(record + ROW), tl.load(record + TOKENS), tl.load(record + CACHED)
    chain(PDL)
    if tokens == 0:
        return

    c, d = edge + tl.arange(0, BLOCK_V)[:, None], tl.arange(0, BLOCK_K)[None, :]
    cells, inside = (head * VALUE_SIZE + c) * KEY_SIZE + d, (c < VALUE_SIZE) & (d < KEY_SIZE)
    source = states + tl.load(record + SOURCE).to(tl.int64) * state_stride
    state = tl.load(source + cells, mask=inside & (cached > 0), other=0).to(tl.float32)

    t = tl.arange(0, CHUNK)
    square = t[:, None] * CHUNK + t[None, :]
    origin = cached // CHUNK * CHUNK  # the position at which chunk 0 starts
    for stop in range(tl.load(record + STOPS)):
        position, slot = read_stop(record, stop)
        # Read back rather than carried: Triton 3.6 drops a carried value that only bounds a loop.
        start = tl.where(stop > 0, read_stop(record, tl.maximum(stop - 1, 0))[0], origin)
        begin, end = tl.cdiv(start - origin, CHUNK), tl.cdiv(position - origin, CHUNK)
        for chunk in tl.range(begin, end, num_stages=STAGES):
            first, count = chunk_rows(chunk, cached, tokens, CHUNK)
            top = row + first
            q = load_tile(qks, top, count, key_head, 0, width, KEY_SIZE, CHUNK, BLOCK_K)
            k = load_tile(qks, top, count, KEY_HEADS + key_head, 0, width, KEY_SIZE, CHUNK, BLOCK_K)
            v = load_tile(vs, top, count, head, edge, width, VALUE_SIZE, CHUNK, BLOCK_V)
            at = (row // CHUNK + 2 * s + chunk).to(tl.int64) * VALUE_HEADS + head
            vectors = scalars + at * SCALARS * CHUNK
            of_key = tl.load(vectors + t)[None, :]
            of_query = tl.load(vectors + CHUNK + t)[None, :]
            shares = tl.load(vectors + 2 * CHUNK + t)[None, :]
            kept = tl.load(vectors + 4 * CHUNK - 1)

            before = state.to(k.dtype)
            missing = (tl.trans(v) - of_key * dot(before, tl.trans(k), None)).to(k.dtype)
            recalled = of_query * dot(before, tl.trans(q), None)
            # Only now, when the queries have left shared memory: with them, float32 would not fit.
            solver = tl.load(matrices + at * 2 * CHUNK * CHUNK + square)
            weights = tl.load(matrices + (at * 2 + 1) * CHUNK * CHUNK + square)
            u = dot(missing, tl.trans(solver), None)
            o = dot(missing, tl.trans(weights), recalled)
            state = dot((u * shares).to(k.dtype), k, state * kept)
            store_tile(outs, top, count, head, edge, values, VALUE_SIZE, tl.trans(o.to(k.dtype)))
        tl.store(states + slot * state_stride + cells, state, mask=inside)


@checked(delta_prefill_ref, noise=("qkv", "gates", "out"), writes=("states", "out"))
def delta_prefill(
    rule: DeltaRule,
    qkv: Tensor,
    gates: Tensor,
    states: Tensor,
    out: Tensor,
    batch: ForwardBatch,
    tuner: Tuner,
) -> None:
    """Fills the extending sequences' rows of `out`. qkv and out are contiguous."""
    if not uses_triton(qkv):
        delta_prefill_ref(rule, qkv, gates, states, out, batch)
        return
    table, heads = batch.extends.table, rule.value_heads
    tiles, block_k = batch.rows // PAGE + 2 * len(table), max(power_of_2(rule.key_size), 16)
    qk, v = rule.split(qkv)
    qks = tiles_of(qk, PAGE, block_k)
    matrices = qkv.new_empty(tiles, heads, 2, PAGE, PAGE)
    scalars = rule.rates.new_empty(tiles, heads, SCALARS.value, PAGE)

    def chunks(config: ChunksConfig) -> None:
        launch(
            _delta_chunks,
            (tiles * heads,),
            qks=qks,
            gates=gates,
            rates=rule.rates,
            dt_bias=rule.dt_bias,
            matrices=matrices,
            scalars=scalars,
            table=table,
            sequences=len(table),
            gates_stride=gates.stride(0),
            **rule.sizes,
            CHUNK=PAGE,
            BLOCK_K=block_k,
            maxnreg=config.registers,
        )

    def scan(config: ScanConfig) -> None:
        block_v = max(min(config.channels, power_of_2(rule.value_size)), 16)
        launch(
            _delta_scan,
            (heads * cdiv(rule.value_size, block_v), len(table)),
            qks=qks,
            vs=tiles_of(v, PAGE, block_v),
            outs=tiles_of(out.unflatten(1, (heads, -1)), PAGE, block_v),
            matrices=matrices,
            scalars=scalars,
            states=states,
            table=table,
            state_stride=states.stride(0),
            **rule.sizes,
            CHUNK=PAGE,
            BLOCK_K=block_k,
            BLOCK_V=block_v,
            STAGES=config.stages,
            num_warps=config.warps,
            num_stages=config.stages,
        )

    crowded = batch.rows >= 2 * batch.longest_extend  # several sequences fill the GPU between them
    shape = (*rule.sizes.values(), qkv.itemsize, int(crowded))
    bucket = tuner.bucket(batch.longest_extend)
    tuner.run("delta_chunks", shape, bucket, CHUNKS_CANDIDATES, chunks)
    tuner.run("delta_scan", shape, bucket, CANDIDATES, scan)
