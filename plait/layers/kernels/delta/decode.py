"""Decode for the gated delta rule (reference.py): one read of the checkpoint, and rarely a write.

The tail is a ring of the k, u and g that came after the checkpoint, token t in row t mod its
length. A step takes the tail and its own tokens as one run from the checkpoint, and appends those.
If its first token, the one that is certain, completes a multiple of FOLD, the tail up to there is
folded in. A token's u depends on no later token, so rejecting a draft only lowers `cached`.

Every result of a step, that is each new token's u and o, is linear in the checkpoint S and in the
run's values z, which are the old u and the new v:

    result = S·probe + Σ_j weight[j]·z[j]

One kernel solves the triangular system for the probes and weights, which needs neither S nor z. The
other then has only to stream the checkpoints, once for all the results.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from plait.constants import FOLD
from plait.integers import cdiv, power_of_2
from plait.layers.forward_batch import ForwardBatch
from plait.layers.kernels.delta.reference import DeltaRule, inverse_lengths, unit
from plait.layers.kernels.device_functions import chain, dot, pin, softplus
from plait.layers.kernels.launch import launch, tl, triton, uses_triton
from plait.layers.kernels.sequences import CACHED, FOLDED, RECORD, ROW, SLOT, TOKENS
from plait.layers.kernels.tuning.checked import checked
from plait.layers.kernels.tuning.tuner import Tuner


class DeltaTails(NamedTuple):
    """The rings of every slot. k and u are in the model's dtype, and share their first stride."""

    k: Tensor  # [slots, length, key_heads, key_size], as they came: not yet of unit length
    u: Tensor  # [slots, length, value_heads, value_size]
    g: Tensor  # float32 [slots, length, value_heads]


class TailConfig(NamedTuple):
    """A launch configuration of the tail kernel."""

    warps: int


class CheckpointConfig(NamedTuple):
    """A launch configuration of the checkpoint kernel."""

    channels: int  # a program takes this many of a head's value channels
    warps: int
    registers: int


TAIL_CANDIDATES = (TailConfig(warps=1), TailConfig(warps=2), TailConfig(warps=4))
CANDIDATES = (
    CheckpointConfig(channels=64, warps=4, registers=128),
    CheckpointConfig(channels=32, warps=2, registers=128),
    CheckpointConfig(channels=32, warps=4, registers=80),
    CheckpointConfig(channels=128, warps=8, registers=128),  # reads a head's probes only once
    CheckpointConfig(channels=16, warps=2, registers=80),  # occupies every SM with one sequence
)


def delta_decode_ref(
    rule: DeltaRule,
    qkv: Tensor,
    gates: Tensor,
    states: Tensor,
    tails: DeltaTails,
    out: Tensor,
    batch: ForwardBatch,
) -> None:
    if not batch.decodes.real:
        return
    s, length = batch.decodes.columns, tails.k.shape[1]
    position = s["folded"] + torch.arange(length, device=qkv.device)
    old = position < s["cached"]
    new = ~old & (position < s["cached"] + s["tokens"])
    rows = torch.where(new, s["row"] + position - s["cached"], 0)
    slots, ring = s["slot"].expand_as(new), position % length

    state = _only(s["folded"][:, 0] > 0, states[s["slot"][:, 0]]).to(rule.rates.dtype)
    q, k, v, beta, g = (_only(new, part) for part in rule.inputs(qkv[rows], gates[rows]))
    old_k, old_u, old_g = (_only(old, part[slots, ring]) for part in tails)
    k, g = k + unit(old_k.to(k.dtype)), g + old_g
    u = rule.correct(state, k, v, beta, g, known=old_u)
    out[rows[new]] = rule.outputs(state, q, k, u, g)[new].flatten(1).to(out.dtype)
    given_k = rule.split(qkv[rows])[0][:, :, rule.key_heads :]
    for tail, part in zip(tails, (given_k, u, g), strict=True):
        tail[slots[new], ring[new]] = part[new].to(tail.dtype)

    certain = position < (s["cached"] + 1) // FOLD * FOLD
    if (folds := certain[:, 0]).any():
        folded = rule.advance(state[folds], *(_only(certain, part)[folds] for part in (k, u, g)))
        states[s["slot"][folds, 0]] = folded.to(states.dtype)


def _only(kept: Tensor, x: Tensor) -> Tensor:
    """x where `kept`, which covers its leading dimensions, and zero elsewhere."""
    return torch.where(kept.view(*kept.shape, *[1] * (x.ndim - kept.ndim)), x, 0)


@triton.jit
def _pick(x: tl.tensor, chosen: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    """The one entry along `axis` that is `chosen`, or zero if none is."""
    return tl.sum(tl.where(chosen, x, 0), axis, keep_dims=True)


@triton.jit
def _close_dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """acc + a·b for float32 tiles: as TF32, unless the model's own `dtype` is finer than that."""
    return tl.dot(a, b, acc, input_precision="ieee" if dtype == tl.float32 else "tf32")


@triton.jit
def _delta_tail(
    qkv: tl.tensor,
    gates: tl.tensor,
    rates: tl.tensor,
    dt_bias: tl.tensor,
    tail_k: tl.tensor,
    tail_g: tl.tensor,
    probes: tl.tensor,
    weights: tl.tensor,
    shares: tl.tensor,
    table: tl.tensor,
    gates_stride: tl.tensor,
    tail_stride: tl.tensor,
    g_stride: tl.tensor,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    LENGTH: tl.constexpr,
    FOLD: tl.constexpr,
    RESULTS: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Appends k and g to the tail, and finds the probes and weights for one key head's value heads.

    Result 2·i is new token i's u, and result 2·i + 1 its o. probes is [sequences, heads, RESULTS,
    KEY_SIZE] and weights [sequences, heads, RESULTS, LENGTH]. If the step folds, shares [sequences,
    heads, 2·LENGTH] gets the factor of each u⊗k, and after those the decay up to each token.
    """
    members: tl.constexpr = VALUE_HEADS // KEY_HEADS
    keys: tl.constexpr = KEY_HEADS * KEY_SIZE
    width: tl.constexpr = 2 * keys + VALUE_HEADS * VALUE_SIZE
    key_head, s = tl.program_id(0), tl.program_id(1).to(tl.int64)
    record = table + s * RECORD
    row, slot = tl.load(record + ROW).to(tl.int64), tl.load(record + SLOT).to(tl.int64)
    tokens, cached = tl.load(record + TOKENS), tl.load(record + CACHED)
    folded = tl.load(record + FOLDED)
    if tokens == 0:  # a graph's pad sequence
        chain(PDL)
        return

    qkv, gates = qkv + row * width + key_head * KEY_SIZE, gates + row * gates_stride

    # Token t of the run is at position folded + t. It is old, or new in this step, or absent.
    t, d, first = tl.arange(0, LENGTH)[:, None], tl.arange(0, BLOCK_K)[None, :], cached - folded
    ring = (folded + t) & (LENGTH - 1)
    tail_k += slot * tail_stride + (ring * keys + key_head * KEY_SIZE + d)
    k = tl.load(tail_k, mask=(t < first) & (d < KEY_SIZE), other=0)

    # Tiles of scalars are [value heads, results, tokens]. Spare heads repeat the last.
    member = tl.minimum(tl.arange(0, BLOCK_H), members - 1)
    head = (key_head * members + member)[:, None, None]
    n, j = tl.arange(0, RESULTS)[None, :, None], tl.arange(0, LENGTH)[None, None, :]
    old, new, real = j < first, (j >= first) & (j < first + tokens), n // 2 < tokens
    tail_g += slot * g_stride + (((folded + j) & (LENGTH - 1)) * VALUE_HEADS + head)
    g = tl.load(tail_g, mask=old, other=0)
    rate, bias = tl.load(rates + head), tl.load(dt_bias + head)
    chain(PDL)

    # A result reads the state with x: a u with its token's key, and an o with its query.
    m = tl.arange(0, RESULTS)[:, None]
    x_at = qkv + (m // 2 * width + (1 - m % 2) * keys + d)
    x = tl.load(x_at, mask=(m // 2 < tokens) & (d < KEY_SIZE), other=0)
    fresh = (t >= first) & (t < first + tokens) & (d < KEY_SIZE)
    k = tl.load(qkv + ((t - first) * width + keys + d), mask=fresh, other=k)
    a = tl.load(gates + ((j - first) * gates_stride + VALUE_HEADS + head), mask=new, other=0)
    b = tl.load(gates + (n // 2 * gates_stride + head), mask=real, other=0)
    e = tl.arange(0, BLOCK_K)[None, None, :]
    q = tl.load(qkv + (n // 2 * width + e), mask=real & (n % 2 == 1) & (e < KEY_SIZE), other=0)
    new_keys: tl.tuple = ()
    for i in tl.static_range(WIDTH):
        new_keys += (tl.load(qkv + (i * width + keys + e), (i < tokens) & (e < KEY_SIZE), 0),)
    g = tl.where(new, rate * softplus(a.to(tl.float32) + bias), g)
    tl.store(tail_k, k, mask=fresh)
    tl.store(tail_g, g, mask=new)

    # First each result in terms of all the u before it, whether old or new.
    k_scales, x_scales = inverse_lengths(k)[None, None, :], inverse_lengths(x)[None, :, None]
    cosines = dot(x, tl.trans(k), None)[None, :, :] * k_scales * x_scales
    sums, beta = tl.cumsum(g, 2), tl.sigmoid(b.to(tl.float32))
    own, is_u = (j == first + n // 2) & real, n % 2 == 0
    reached = _pick(sums, own, 2)
    terms = tl.where(is_u, -beta, KEY_SIZE**-0.5) * cosines * tl.exp(reached - sums)
    terms = tl.where(j < first + (n + 1) // 2, terms, 0)

    # Then forward substitution: in turn, each new u is replaced by its own weights. A new v comes
    # only as v − exp(G)·S·k, so its weight also says how much of its key the probe holds.
    weight = tl.where(old, terms, tl.where(own & is_u, beta, 0))
    for i in tl.static_range(WIDTH):
        replaced = weight + _pick(terms, j == first + i, 2) * _pick(weight, n == 2 * i, 1)
        weight = tl.where(n > 2 * i, replaced, weight)
    of_keys = weight * tl.exp(sums) * k_scales
    probe = q * (tl.exp(reached) * x_scales * KEY_SIZE**-0.5)
    for i in tl.static_range(WIDTH):
        probe -= _pick(of_keys, j == first + i, 2) * new_keys[i]

    at = s * VALUE_HEADS + head
    tl.store(probes + (at * RESULTS + n) * KEY_SIZE + e, probe, mask=real & (e < KEY_SIZE))
    tl.store(weights + (at * RESULTS + n) * LENGTH + j, weight, mask=real)
    count = (cached + 1) // FOLD * FOLD - folded
    if count > 0:
        last = _pick(sums, j == count - 1, 2)
        tl.store(shares + at * 2 * LENGTH + j, tl.exp(last - sums) * k_scales)
        tl.store(shares + (at * 2 + 1) * LENGTH + j, tl.exp(sums))


@triton.jit
def _delta_checkpoint(
    qkv: tl.tensor,
    states: tl.tensor,
    tail_k: tl.tensor,
    tail_u: tl.tensor,
    probes: tl.tensor,
    weights: tl.tensor,
    shares: tl.tensor,
    out: tl.tensor,
    table: tl.tensor,
    state_stride: tl.tensor,
    tail_stride: tl.tensor,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    LENGTH: tl.constexpr,
    FOLD: tl.constexpr,
    RESULTS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Finds the results for some value channels of one head, appends u to the tail, and folds."""
    dtype: tl.constexpr = qkv.dtype.element_ty
    blocks: tl.constexpr = (VALUE_SIZE + BLOCK_V - 1) // BLOCK_V
    keys: tl.constexpr = KEY_HEADS * KEY_SIZE
    values: tl.constexpr = VALUE_HEADS * VALUE_SIZE
    head, s = tl.program_id(0) // blocks, tl.program_id(1).to(tl.int64)
    record = table + s * RECORD
    row, slot = tl.load(record + ROW).to(tl.int64), tl.load(record + SLOT).to(tl.int64)
    tokens, cached = tl.load(record + TOKENS), tl.load(record + CACHED)
    folded = tl.load(record + FOLDED)
    if tokens == 0:  # a graph's pad sequence
        chain(PDL)
        return

    c = (tl.program_id(0) % blocks * BLOCK_V + tl.arange(0, BLOCK_V))[:, None]
    d, j, n = tl.arange(0, BLOCK_K), tl.arange(0, LENGTH), tl.arange(0, RESULTS)[None, :]
    value, in_value = head * VALUE_SIZE + c, (c < VALUE_SIZE) | (VALUE_SIZE % BLOCK_V == 0)
    first, ring, at = cached - folded, (folded + j) & (LENGTH - 1), s * VALUE_HEADS + head
    cells = states + slot * state_stride + (value * KEY_SIZE + d[None, :])
    inside = in_value & (d[None, :] < KEY_SIZE)
    tail_u += slot * tail_stride + value
    state = tl.load(cells, mask=inside & (folded > 0), other=0, eviction_policy="evict_first")
    z = tl.load(tail_u + ring[None, :] * values, mask=(j < first)[None, :] & in_value, other=0)
    chain(PDL)

    new, real = (j >= first) & (j < first + tokens), n // 2 < tokens
    v_at = qkv + (row + j - first)[None, :] * (2 * keys + values) + 2 * keys + value
    z = tl.load(v_at, mask=new[None, :] & in_value, other=z).to(tl.float32)
    probe_at = probes + (at * RESULTS + n) * KEY_SIZE + d[:, None]
    probe = tl.load(probe_at, mask=real & (d[:, None] < KEY_SIZE), other=0)
    weight = tl.load(weights + (at * RESULTS + n) * LENGTH + j[:, None], mask=real, other=0)
    results = _close_dot(pin(state.to(tl.float32)), probe, None, dtype)
    results = _close_dot(pin(z), weight, results, dtype)

    u_at = tail_u + ((cached + n // 2) & (LENGTH - 1)) * values
    tl.store(u_at, results, mask=real & (n % 2 == 0) & in_value)
    tl.store(out + (row + n // 2) * values + value, results, mask=real & (n % 2 == 1) & in_value)

    count = (cached + 1) // FOLD * FOLD - folded
    if count > 0:
        key = head // (VALUE_HEADS // KEY_HEADS) * KEY_SIZE + d[None, :]
        k_at = tail_k + slot * tail_stride + (ring[:, None] * keys + key)
        k = tl.load(k_at, mask=(j < count)[:, None] & (d[None, :] < KEY_SIZE), other=0)
        share = tl.load(shares + at * 2 * LENGTH + j, mask=j < count, other=0)
        kept = tl.load(shares + (at * 2 + 1) * LENGTH + count - 1)
        u = tl.where(j[None, :] == first, _pick(results, n == 0, 1), z)
        u = tl.where(j[None, :] < count, u * share[None, :], 0)
        after = _close_dot(u, k.to(tl.float32), pin(kept * state), dtype)
        tl.store(cells, after, mask=inside, eviction_policy="evict_first")


@checked(delta_decode_ref, noise=("qkv", "gates", "out"), writes=("states", "tails", "out"))
def delta_decode(
    rule: DeltaRule,
    qkv: Tensor,
    gates: Tensor,
    states: Tensor,
    tails: DeltaTails,
    out: Tensor,
    batch: ForwardBatch,
    tuner: Tuner,
) -> None:
    """Fills the decoding sequences' rows of `out`. qkv and out are contiguous."""
    if not uses_triton(qkv):
        delta_decode_ref(rule, qkv, gates, states, tails, out, batch)
        return
    table, heads, length = batch.decodes.table, rule.value_heads, tails.k.shape[1]
    results = power_of_2(2 * batch.decode_width)
    common = {
        "qkv": qkv,
        "tail_k": tails.k,
        "tail_stride": tails.k.stride(0),
        "probes": rule.rates.new_empty(len(table), heads, results, rule.key_size),
        "weights": rule.rates.new_empty(len(table), heads, results, length),
        "shares": rule.rates.new_empty(len(table), heads, 2 * length),
        "table": table,
        **rule.sizes,
        "LENGTH": length,
        "FOLD": FOLD,
        "RESULTS": results,
        "BLOCK_K": max(power_of_2(rule.key_size), 16),
    }

    def tail(config: TailConfig) -> None:
        launch(
            _delta_tail,
            (rule.key_heads, len(table)),
            gates=gates,
            gates_stride=gates.stride(0),
            rates=rule.rates,
            dt_bias=rule.dt_bias,
            tail_g=tails.g,
            g_stride=tails.g.stride(0),
            WIDTH=batch.decode_width,
            BLOCK_H=power_of_2(heads // rule.key_heads),
            num_warps=config.warps,
            **common,
        )

    def checkpoint(config: CheckpointConfig) -> None:
        block_v = max(min(config.channels, power_of_2(rule.value_size)), 16)
        launch(
            _delta_checkpoint,
            (heads * cdiv(rule.value_size, block_v), len(table)),
            states=states,
            state_stride=states.stride(0),
            tail_u=tails.u,
            out=out,
            BLOCK_V=block_v,
            num_warps=config.warps,
            maxnreg=config.registers,
            **common,
        )

    shape = (*rule.sizes.values(), qkv.itemsize, states.itemsize, batch.decode_width)
    tuner.run("delta_tail", shape, power_of_2(len(table)), TAIL_CANDIDATES, tail)
    tuner.run("delta_checkpoint", shape, power_of_2(len(table)), CANDIDATES, checkpoint)
