"""The routed and shared experts of a step of one row, with one launch a projection.

    parts = [slices of down_shared·relu(up_shared·x)²,  share · down[e]·relu(up[e]·x)² for each e]

So few weights take little more time to read than the gaps between launches do. The shared expert's
programs come first in the grid, and load their weights while the router still runs. A program
holds a few lines of W in its registers, as in the GEMMs of one row.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from plait.integers import cdiv
from plait.layers.kernels.device_functions import chain
from plait.layers.kernels.gemm.activation import activate_ref, relu2
from plait.layers.kernels.gemm.dense import follow
from plait.layers.kernels.launch import launch, tl, triton
from plait.layers.kernels.moe.route import Routes
from plait.layers.kernels.quant.chunks import PIECE, hold_chunks, times_chunks
from plait.layers.kernels.quant.format import Format, Matrix, QuantizedWeight, dequantized
from plait.layers.kernels.quant.pairs import NVFP4, suits_pairs
from plait.layers.kernels.quant.unpack import FP8, columns_per_warp, hold_lines, times_lines
from plait.layers.kernels.tuning.checked import checked
from plait.layers.kernels.tuning.tuner import Tuner

_UNQUANTIZED = -1  # stands for the format of 16-bit weights
_LONGEST_LINE = 4 * PIECE  # that a program's registers hold


class RowTiles(NamedTuple):
    """A launch configuration of the experts of one row."""

    lines: int
    warps: int


# By format, where None is 16 bits. On an H200, a layer gains 4 µs or more over separate launches.
CANDIDATES = {
    None: (RowTiles(2, 1), RowTiles(4, 4)),
    Format.FP8: (RowTiles(4, 1), RowTiles(4, 2)),
    Format.NVFP4: (RowTiles(4, 1),),
}


def _format(weight: Matrix) -> Format | None:
    return weight.format if isinstance(weight, QuantizedWeight) else None


def suits_one_row(up: Matrix, down: Matrix, shared_up: Matrix, shared_down: Matrix) -> bool:
    """Whether `run_row_experts` can take these weights."""
    is_gated = up.shape[1] != down.shape[2]
    if is_gated or max(up.shape[1:]) > _LONGEST_LINE or _format(up) not in CANDIDATES:
        return False
    return all(
        _format(weight) == _format(up) and (isinstance(weight, Tensor) or suits_pairs(weight))
        for weight in (up, down, shared_up, shared_down)
    )


def _slice_width(weights: Matrix) -> int:
    """The shared expert's inputs are summed in slices, each as long as a routed expert's lines."""
    return cdiv(weights.shape[2], PIECE) * PIECE


def project_row_ref(
    x: Tensor,
    shared_x: Tensor,
    weights: Matrix,
    shared: Matrix,
    routes: Routes,
    real_rows: Tensor,
    first: int,
    out: Tensor,
    shared_out: Tensor,
    *,
    up: bool,
) -> None:
    assert routes.by_row is not None
    width = _slice_width(weights)
    slices = zip(
        shared_x.split(width, 1), dequantized(shared, x.dtype).split(width, 1), strict=True
    )
    products = torch.cat([row @ lines.T for row, lines in slices])
    shared_out.copy_(activate_ref(products, gated=False) if up else products)
    for rank, expert in enumerate((routes.by_row[0] - first).tolist() if int(real_rows) else ()):
        if 0 <= expert < weights.shape[0]:
            product = x[0 if up else rank] @ dequantized(weights[expert], x.dtype).T
            out[rank] = (
                activate_ref(product, gated=False) if up else product * routes.shares[expert, 0]
            )


@triton.jit
def _hold(
    codes: tl.tensor,
    scales: tl.tensor,
    row_scales: tl.tensor,
    line: tl.tensor,
    last: tl.tensor,
    piece: tl.tensor,
    K: tl.constexpr,
    FORMAT: tl.constexpr,
    LINES: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PIECES: tl.constexpr,
) -> tl.tuple:
    """Loads PIECES from `piece` on, of LINES from `line` on, and those lines' scales."""
    lines = tl.minimum(line + tl.arange(0, LINES), last).to(tl.int64)
    factors = tl.full([LINES], 1, tl.float32) if row_scales is None else tl.load(row_scales + lines)
    if FORMAT == NVFP4:
        held = hold_chunks(codes, scales, line, last, piece, K, LINES, PIECES)
    elif FORMAT == FP8:  # which has no groups
        held = hold_lines(codes, None, None, lines, piece, FP8, BLOCK_K, K, BLOCK_K, PIECES)
    else:
        held = ()
        for i in tl.static_range(PIECES):
            k = (piece + i) * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
            cells = codes + lines[:, None] * K + k
            held += (tl.load(cells, k < K, 0.0, eviction_policy="evict_first"),)
    return held, factors


@triton.jit
def _multiply(
    x: tl.tensor,
    loaded: tl.tuple,
    piece: tl.tensor,
    K: tl.constexpr,
    FORMAT: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """x times each of the lines that `_hold` gave."""
    held, factors = loaded
    if FORMAT == NVFP4:
        sums = times_chunks(x, held, piece, K)
    elif FORMAT == FP8:
        sums = times_lines(x, held, piece, FP8, BLOCK_K, K, BLOCK_K)
    else:
        acc = tl.zeros(held[0].shape, tl.float32)
        for i in tl.static_range(len(held)):
            k = (piece + i) * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
            acc += held[i].to(tl.float32) * tl.load(x + k, k < K, 0.0).to(tl.float32)
        sums = tl.sum(acc, 1)
    return sums * factors


@triton.jit
def _wait(UP: tl.constexpr, PDL: tl.constexpr) -> None:
    """The first product holds the second back, so that it does not crowd the SMs meanwhile."""
    if UP:
        follow(PDL)
    else:
        chain(PDL)


@triton.jit(do_not_specialize_on_alignment=["real_rows"])
def _row_experts(
    x: tl.tensor,
    shared_x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    row_scales: tl.tensor,
    shared_codes: tl.tensor,
    shared_scales: tl.tensor,
    shared_row_scales: tl.tensor,
    chosen: tl.tensor,
    shares: tl.tensor,
    real_rows: tl.tensor,
    out: tl.tensor,
    shared_out: tl.tensor,
    UP: tl.constexpr,
    FIRST: tl.constexpr,
    HELD: tl.constexpr,
    FORMAT: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    SHARED_N: tl.constexpr,
    SHARED_K: tl.constexpr,
    SLICES: tl.constexpr,
    LINES: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PIECES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """16-bit weights are given as `codes`."""
    across: tl.constexpr = (N + LINES - 1) // LINES
    shared_programs: tl.constexpr = (SHARED_N + LINES - 1) // LINES * SLICES
    program = tl.program_id(0)
    if program < shared_programs:
        edge, part = program // SLICES * LINES, program % SLICES
        early = _hold(
            shared_codes,
            shared_scales,
            shared_row_scales,
            edge,
            SHARED_N - 1,
            part * PIECES,
            SHARED_K,
            FORMAT,
            LINES,
            BLOCK_K,
            PIECES,
        )
        _wait(UP, PDL)
        total = _multiply(shared_x, early, part * PIECES, SHARED_K, FORMAT, BLOCK_K)
        n = edge + tl.arange(0, LINES)
        tl.store(shared_out + part * SHARED_N + n, relu2(total) if UP else total, n < SHARED_N)
        return

    program -= shared_programs
    rank, edge = program // across, program % across * LINES
    real = tl.load(real_rows)
    _wait(UP, PDL)
    expert = tl.load(chosen + rank) - FIRST
    if (real == 0) | (expert < 0) | (expert >= HELD):
        return
    share = 1.0 if UP else tl.load(shares + expert)
    line, last = expert * N + edge, expert * N + N - 1
    held = _hold(codes, scales, row_scales, line, last, 0, K, FORMAT, LINES, BLOCK_K, PIECES)
    total = _multiply(x if UP else x + rank * K, held, 0, K, FORMAT, BLOCK_K)
    n = edge + tl.arange(0, LINES)
    tl.store(out + rank * N + n, relu2(total) if UP else total * share, n < N)


def _tensors(weight: Matrix) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Its codes, scales and row scales."""
    if isinstance(weight, QuantizedWeight):
        return weight.codes, weight.scales, weight.row_scales
    return weight, None, None


@checked(
    project_row_ref, noise=("x", "shared_x", "out", "shared_out"), writes=("out", "shared_out")
)
def project_row(
    x: Tensor,
    shared_x: Tensor,
    weights: Matrix,
    shared: Matrix,
    routes: Routes,
    real_rows: Tensor,
    first: int,
    out: Tensor,
    shared_out: Tensor,
    tuner: Tuner,
    *,
    up: bool,
) -> None:
    """One projection, into out [top_k, outputs] and shared_out [slices, outputs].

    `first` is the first expert that this rank holds.
    """
    experts, outputs, inputs = weights.shape
    format = _format(weights)

    def attempt(tiles: RowTiles) -> None:
        shared_programs = len(shared_out) * cdiv(shared.shape[0], tiles.lines)
        depth = tiles.warps * (256 if format is None else columns_per_warp(format))
        launch(
            _row_experts,
            (shared_programs + len(out) * cdiv(outputs, tiles.lines),),
            x,
            shared_x,
            *_tensors(weights),
            *_tensors(shared),
            chosen=routes.by_row,
            shares=routes.shares,
            real_rows=real_rows,
            out=out,
            shared_out=shared_out,
            UP=up,
            FIRST=first,
            HELD=experts,
            FORMAT=_UNQUANTIZED if format is None else format.value,
            N=outputs,
            K=inputs,
            SHARED_N=shared.shape[0],
            SHARED_K=shared.shape[1],
            SLICES=len(shared_out),
            LINES=tiles.lines,
            BLOCK_K=depth,
            PIECES=_slice_width(weights) // depth,  # every depth divides PIECE
            num_warps=tiles.warps,
        )

    # Each format compiles to a kernel of its own, so a tile may be wrong for one alone.
    name = f"row_experts_{'up' if up else 'down'}_{'16bit' if format is None else format.name}"
    tuner.run(name, (*weights.shape, *shared.shape, len(out)), 1, CANDIDATES[format], attempt)


def run_row_experts(
    x: Tensor,
    routed: tuple[Matrix, Matrix],
    shared: tuple[Matrix, Matrix],
    routes: Routes,
    real_rows: Tensor,
    first: int,
    tuner: Tuner,
) -> Tensor:
    """The parts [slices + top_k, 1, size], from the up and down of both kinds of expert.

    `routes` must have `by_row`. A routed part is zero if its expert is another rank's.
    """
    (up, down), (shared_up, shared_down) = routed, shared
    inner, shared_inner = x.new_empty(routes.top_k, up.shape[1]), x.new_empty(1, shared_up.shape[0])
    slices = cdiv(shared_down.shape[1], _slice_width(down))
    parts = (x.new_empty if routes.ranks == 1 else x.new_zeros)(slices + routes.top_k, x.shape[1])
    choice = routes, real_rows, first
    project_row(x, x, up, shared_up, *choice, inner, shared_inner, tuner, up=True)
    outputs = parts[slices:], parts[:slices]
    project_row(inner, shared_inner, down, shared_down, *choice, *outputs, tuner, up=False)
    return parts[:, None]
