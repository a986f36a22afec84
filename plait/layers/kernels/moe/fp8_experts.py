"""The grouped product of experts.py on FP8 tensor cores, for experts that get many rows.

    out = f(s[row] · row_scale[n] · Σ x[row] · code[n]),   x and s from `round_rows`

f is relu², SwiGLU or the choice's share. Weights arrive by TMA, and so do the rows of the second
product, which lie end to end. The last tile of an expert's list, and the last of its outputs, is
smaller if it can be: for Nemotron 3 Nano at 8,192 rows, that saves 5 to 10% on an H100.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor

from plait.integers import cdiv, power_of_2
from plait.layers.kernels.device_functions import chain
from plait.layers.kernels.gemm.activation import relu2
from plait.layers.kernels.gemm.swiglu import swiglu_tile
from plait.layers.kernels.launch import describe, launch, tl, triton
from plait.layers.kernels.moe.experts import find_expert_tile, grouping, most_tiles
from plait.layers.kernels.moe.route import Routes
from plait.layers.kernels.quant.format import QuantizedWeight


class Fp8ExpertTiles(NamedTuple):
    """A launch configuration of the FP8 grouped GEMM."""

    rows: int
    outputs: int
    warps: int
    stages: int


CANDIDATES = (Fp8ExpertTiles(128, 256, 8, 4), Fp8ExpertTiles(128, 128, 4, 3))
_DEPTH = 128
_NARROWEST = 64  # of a tile's outputs


@triton.jit
def _tile(
    x: tl.tensor,
    weights: tl.tensor,
    tensors: tl.tuple,
    where: tl.tuple,
    UP: tl.constexpr,
    GATED: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Computes and stores one tile. `weights` is a tensor descriptor, and so is x unless UP."""
    x_scales, row_scales, out, choices, shares = tensors
    rows, expert, choices_before, size, top, edge = where
    place, k = top + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_K)
    listed, entry = place < size, expert.to(tl.int64) * rows + place
    if UP:
        source = tl.load(choices + entry, listed, 0) % rows
        inputs = x + source.to(tl.int64)[:, None] * K + k[None, :]
    else:
        source = choices_before + place

    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for step in range((K + BLOCK_K - 1) // BLOCK_K):
        start = step * BLOCK_K
        if UP:
            inside = k < (BLOCK_K if K % BLOCK_K == 0 else K - start)
            a = tl.load(inputs + start, listed[:, None] & inside[None, :], 0.0)
        else:  # rows past the list belong to the next expert, and their outputs are dropped
            a = x.load([choices_before + top, start])
        if GATED:  # some lines of the gate, and the same lines of up
            w = weights.load([2 * expert, edge // 2, start]).reshape(BLOCK_N, BLOCK_K)
        else:
            w = weights.load([expert * N + edge, start])
        acc = tl.dot(a, w.T, acc)

    half: tl.constexpr = BLOCK_N // 2
    j = tl.arange(0, BLOCK_N)
    line = j // half * (N // 2) + edge // 2 + j % half if GATED else edge + j
    acc *= tl.load(x_scales + source, listed, 0.0)[:, None]
    acc *= tl.load(row_scales + expert * N + line, line < N, 0.0)[None, :]
    if UP:
        target = choices_before + place
        acc = swiglu_tile(acc, half) if GATED else relu2(acc)
    else:
        target = tl.load(choices + entry, listed, 0)
        acc *= tl.load(shares + entry, listed, 0.0)[:, None]
    width: tl.constexpr = N // 2 if GATED else N
    n = (edge // 2 if GATED else edge) + tl.arange(0, acc.shape[1])[None, :]
    tl.store(out + target.to(tl.int64)[:, None] * width + n, acc, listed[:, None] & (n < width))


@triton.jit(do_not_specialize=["rows"])
def _fp8_grouped(
    x: tl.tensor,
    short_x: tl.tensor,
    x_scales: tl.tensor,
    weights: tl.tensor,
    narrow_weights: tl.tensor,
    row_scales: tl.tensor,
    out: tl.tensor,
    counts: tl.tensor,
    choices: tl.tensor,
    shares: tl.tensor,
    rows: tl.tensor,
    UP: tl.constexpr,
    GATED: tl.constexpr,
    EXPERTS: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    LAST_N: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """`short_x` and `narrow_weights` are the same tensors, described for the smaller tiles."""
    across: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    tile, edge = tl.program_id(0) // across, tl.program_id(0) % across * BLOCK_N
    chain(PDL)
    expert, tiles_before, choices_before, size = find_expert_tile(
        counts, tile, EXPERTS, BLOCK_E, BLOCK_M
    )
    if expert >= EXPERTS:
        return

    top = (tile - tiles_before) * BLOCK_M
    tensors = x_scales, row_scales, out, choices, shares
    where = rows, expert, choices_before, size, top, edge
    if LAST_N < BLOCK_N and edge + BLOCK_N > N:
        _tile(x, narrow_weights, tensors, where, UP, GATED, N, K, BLOCK_M, LAST_N, BLOCK_K)
    elif size - top <= BLOCK_M // 2:
        _tile(short_x, weights, tensors, where, UP, GATED, N, K, BLOCK_M // 2, BLOCK_N, BLOCK_K)
    else:
        _tile(x, weights, tensors, where, UP, GATED, N, K, BLOCK_M, BLOCK_N, BLOCK_K)


def project(
    x: Tensor,
    x_scales: Tensor,
    weights: QuantizedWeight,
    routes: Routes,
    out: Tensor,
    tiles: Fp8ExpertTiles,
    *,
    up: bool,
    gated: bool,
) -> None:
    """One of the two grouped products. A `gated` one gives SwiGLU."""
    experts, outputs, inputs = weights.shape
    last = max(power_of_2((outputs - 1) % tiles.outputs + 1), _NARROWEST)

    def rows_by(height: int) -> Any:
        return x if up else describe(x, height, _DEPTH)

    def weights_by(lines: int) -> Any:
        if gated:
            return describe(weights.codes.view(2 * experts, -1, inputs), 2, lines // 2, _DEPTH)
        return describe(weights.codes.flatten(0, 1), lines, _DEPTH)

    launch(
        _fp8_grouped,
        (most_tiles(routes, tiles.rows) * cdiv(outputs, tiles.outputs),),
        x=rows_by(tiles.rows),
        short_x=rows_by(tiles.rows // 2),
        x_scales=x_scales,
        weights=weights_by(tiles.outputs),
        narrow_weights=weights_by(last),
        row_scales=weights.row_scales,
        out=out,
        **grouping(routes, weights, up=up, gated=gated),
        K=inputs,
        BLOCK_M=tiles.rows,
        BLOCK_N=tiles.outputs,
        BLOCK_K=_DEPTH,
        LAST_N=last,
        num_warps=tiles.warps,
        num_stages=tiles.stages,
    )
