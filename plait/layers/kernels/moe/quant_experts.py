"""The routed experts of `moe`, where either projection or both are quantized.

The grouping is the same, and the inner loops are those of quant/unpack.py and quant/pairs.py. FP8
experts that get many rows round them to FP8 too, and with more still they go to fp8_experts.py.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

from torch import Tensor

from plait.integers import cdiv, power_of_2
from plait.layers.kernels.device_functions import chain
from plait.layers.kernels.gemm.activation import activate, relu2
from plait.layers.kernels.launch import describe, is_like_hopper, launch, tl, triton, uses_triton
from plait.layers.kernels.moe import experts as moe
from plait.layers.kernels.moe import fp8_experts
from plait.layers.kernels.moe.experts import (
    find_expert_tile,
    find_rows,
    grouping,
    most_tiles,
    rows_per_expert,
)
from plait.layers.kernels.moe.route import Routes
from plait.layers.kernels.quant.format import Format, Matrix, QuantizedWeight, dequantized
from plait.layers.kernels.quant.fp8_matmul import round_rows, suits_fp8
from plait.layers.kernels.quant.pairs import (
    arrange_rows,
    columns_per_thread,
    decodes_in_pairs,
    paired_product,
)
from plait.layers.kernels.quant.unpack import (
    arrives_by_tma,
    columns_per_warp,
    constants,
    described_product,
    hold_lines,
    tile_product,
    times_lines,
)
from plait.layers.kernels.tuning.checked import checked
from plait.layers.kernels.tuning.tuner import Tuner

FP8_MEAN_ROWS = 16  # experts that get more rows than this on average round them
FP8_TMA_MEAN_ROWS = 64  # and above this they take the kernel of fp8_experts.py


class QuantExpertTiles(NamedTuple):
    """A launch configuration of the grouped GEMM for quantized experts."""

    rows: int  # 1 is for a step of one row
    outputs: int
    depth: int
    warps: int = 4
    stages: int = 3
    paired: int = 0  # whether codes are decoded in pairs
    arranged: int = 0  # whether a pass before the product arranges the rows for that
    tma: int = 0  # whether FP8 matrices without groups arrive by TMA


def _paired(*sizes: int, arranged: int = 0) -> QuantExpertTiles:
    return QuantExpertTiles(*sizes)._replace(paired=1, arranged=arranged)


# For bfloat16 rows, by the mean rows an expert gets. Each has beaten the unpaired ones on an H100.
PAIRED: dict[Format, tuple[tuple[int, tuple[QuantExpertTiles, ...]], ...]] = {
    Format.FP8: (
        (4, (_paired(8, 16, 256, 1, 4), _paired(8, 16, 512, 1, 3), _paired(8, 64, 128, 2, 3))),
    ),
    Format.W4A16: (
        (4, (_paired(16, 128, 128, 4, 3), _paired(8, 64, 128, 2, 3))),
        (8, (_paired(16, 128, 128, 4, 3),)),
    ),
    Format.NVFP4: (
        (4, (_paired(8, 32, 256, 1, 3), _paired(16, 64, 128, 4, 4))),
        (8, (_paired(16, 64, 128, 4, 4), _paired(16, 128, 128, 8, 4))),
        (20, (_paired(32, 128, 128, 4, 3, arranged=1),)),
        (64, (_paired(64, 128, 64, 4, 4, arranged=1),)),
    ),
}


def candidates(
    rows: int, mean_rows: float, inputs: int, format: Format
) -> tuple[QuantExpertTiles, ...]:
    depth = columns_per_warp(format)
    if rows == 1 and (
        fitting := [
            QuantExpertTiles(1, n, depth, 1) for n in (4, 8, 2) if n * cdiv(inputs, depth) <= 32
        ]
    ):
        return tuple(fitting)
    if mean_rows <= 8:
        return QuantExpertTiles(16, 64, 128, 4, 4), QuantExpertTiles(16, 128, 128)
    if mean_rows <= 64:
        return QuantExpertTiles(32 if mean_rows <= 20 else 64, 64, 128, 4, 4), QuantExpertTiles(
            64, 128, 128
        )
    return QuantExpertTiles(128, 128, 128, 8), QuantExpertTiles(256, 128, 64, 8)


def run_packed_experts_ref(
    x: Tensor, up: Matrix, down: Matrix, routes: Routes, out: Tensor
) -> None:
    moe.run_experts_ref(x, dequantized(up, x.dtype), dequantized(down, x.dtype), routes, out)


@triton.jit(do_not_specialize=["rows"])
def _packed_grouped(
    x: tl.tensor,
    x_scales: tl.tensor,
    w_tiles: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    row_scales: tl.tensor,
    out: tl.tensor,
    counts: tl.tensor,
    choices: tl.tensor,
    shares: tl.tensor,
    rows: tl.tensor,
    FORMAT: tl.constexpr,
    GROUP: tl.constexpr,
    K: tl.constexpr,
    N: tl.constexpr,
    UP: tl.constexpr,
    GATED: tl.constexpr,
    EXPERTS: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    X_WIDTH: tl.constexpr,
    EACH: tl.constexpr,
    ARRANGED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """EACH is `columns_per_thread` if codes are decoded in pairs, and otherwise 0."""
    across: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    blocks: tl.constexpr = (K + BLOCK_K - 1) // BLOCK_K
    tile = tl.program_id(0) // across
    edge = tl.program_id(0) % across * BLOCK_N
    n = edge + tl.arange(0, BLOCK_N)
    chain(PDL)
    expert, tiles_before, choices_before, size = find_expert_tile(
        counts, tile, EXPERTS, BLOCK_E, BLOCK_M
    )
    if expert >= EXPERTS:
        return

    place = (tile - tiles_before) * BLOCK_M + tl.arange(0, BLOCK_M)
    listed, entry = place < size, expert.to(tl.int64) * rows + place
    source, target = find_rows(choices + entry, listed, choices_before + place, rows, UP)

    lines = expert.to(tl.int64) * N + tl.minimum(n, N - 1)
    if BLOCK_M == 1:
        row = x if UP else x + choices_before * K
        held = hold_lines(codes, scales, zeros, lines, 0, FORMAT, GROUP, K, BLOCK_K, blocks)
        acc = times_lines(row, held, 0, FORMAT, GROUP, K, BLOCK_K)[:, None]
    elif w_tiles is not None:  # lines past N are the next expert's, and their outputs are dropped
        inputs = x + source.to(tl.int64) * K
        acc = described_product(inputs, listed, None, 0, w_tiles, expert * N + edge, 0, blocks, K)
    elif EACH:
        inputs = x + source.to(tl.int64) * X_WIDTH
        acc = paired_product(
            inputs,
            listed,
            codes,
            scales,
            lines,
            0,
            blocks,
            FORMAT,
            GROUP,
            K,
            X_WIDTH,
            BLOCK_K,
            EACH,
            ARRANGED,
        )
    else:
        inputs = x + source.to(tl.int64) * K
        acc = tile_product(
            inputs, listed, codes, scales, zeros, lines, 0, blocks, FORMAT, GROUP, K, BLOCK_K
        )
    if x_scales is not None:
        acc *= tl.load(x_scales + source, listed, 0.0)[None, :]
    if row_scales is not None:
        acc *= tl.load(row_scales + lines)[:, None]
    if not UP:
        acc *= tl.load(shares + entry, listed, 0.0)[None, :]
    elif not GATED:
        acc = relu2(acc)
    tl.store(
        out + target.to(tl.int64)[None, :] * N + n[:, None], acc, listed[None, :] & (n < N)[:, None]
    )


def _launch(
    x: Tensor,
    x_scales: Tensor | None,
    weights: QuantizedWeight,
    routes: Routes,
    out: Tensor,
    tiles: QuantExpertTiles,
    *,
    up: bool,
    gated: bool,
) -> None:
    programs = most_tiles(routes, tiles.rows) * cdiv(weights.shape[1], tiles.outputs)
    each = columns_per_thread(weights.format, tiles.depth) if tiles.paired else 0
    w_tiles = None
    if tiles.tma:
        w_tiles = describe(weights.codes.flatten(0, 1), tiles.outputs, tiles.depth)
    if tiles.arranged:
        x = arrange_rows(x, weights.format, each)
    launch(
        _packed_grouped,
        (programs,),
        x=x,
        x_scales=x_scales,
        w_tiles=w_tiles,
        **weights.arguments,
        out=out,
        **grouping(routes, weights, up=up, gated=gated),
        BLOCK_M=tiles.rows,
        BLOCK_N=tiles.outputs,
        BLOCK_K=tiles.depth,
        X_WIDTH=x.shape[1],
        EACH=each,
        ARRANGED=bool(tiles.arranged),
        num_warps=tiles.warps,
        num_stages=tiles.stages,
        **constants(weights),
    )


@checked(moe.project_ref, noise=("x", "out"), writes=("out",))
def _packed_project(
    x: Tensor,
    x_scales: Tensor | None,
    weights: QuantizedWeight,
    routes: Routes,
    out: Tensor,
    tuner: Tuner,
    *,
    up: bool,
    gated: bool,
) -> None:
    bucket = power_of_2(routes.choices.shape[1])
    if tuner.deterministic or (out.itemsize > 2 and bucket > 1):
        options: tuple[QuantExpertTiles, ...] = (QuantExpertTiles(64, 64, 256 // out.itemsize),)
    else:
        mean_rows = rows_per_expert(weights, routes)
        options = candidates(bucket, mean_rows, x.shape[1], weights.format)
        if bucket > 1 and arrives_by_tma(x, weights) and mean_rows <= FP8_MEAN_ROWS:
            options = (QuantExpertTiles(options[0].rows, 64, 128, 4, 6, tma=1), *options)
        if bucket > 1 and decodes_in_pairs(x, weights):
            paired = (tiles for most, tiles in PAIRED[weights.format] if mean_rows <= most)
            options = (*next(paired, ()), *options)
    attempt = functools.partial(_launch, x, x_scales, weights, routes, out, up=up, gated=gated)
    shape = (*weights.shape, routes.top_k, *map(int, weights.kind))
    tuner.run("packed_experts_up" if up else "packed_experts_down", shape, bucket, options, attempt)


@checked(moe.project_ref, noise=("x", "out"), writes=("out",))
def _fp8_project(
    x: Tensor,
    x_scales: Tensor,
    weights: QuantizedWeight,
    routes: Routes,
    out: Tensor,
    tuner: Tuner,
    *,
    up: bool,
    gated: bool,
) -> None:
    tuner.run(
        "fp8_experts_up" if up else "fp8_experts_down",
        (*weights.shape, routes.top_k),
        power_of_2(routes.choices.shape[1]),
        fp8_experts.CANDIDATES,
        functools.partial(
            fp8_experts.project, x, x_scales, weights, routes, out, up=up, gated=gated
        ),
    )


def _takes_fp8_tiles(x: Tensor, weights: Matrix, routes: Routes, tuner: Tuner) -> bool:
    return (
        isinstance(weights, QuantizedWeight)
        and suits_fp8(weights, tuner)
        and rows_per_expert(weights, routes) > FP8_TMA_MEAN_ROWS
        and x.itemsize == 2
        and is_like_hopper()
    )


def applies_swiglu(x: Tensor, weights: Matrix, routes: Routes, tuner: Tuner) -> bool:
    """Whether a gated `project` can give SwiGLU, rather than the gate and up side by side."""
    return isinstance(weights, Tensor) or _takes_fp8_tiles(x, weights, routes, tuner)


def project(
    x: Tensor,
    weights: Matrix,
    routes: Routes,
    out: Tensor,
    tuner: Tuner,
    *,
    up: bool,
    gated: bool = False,
) -> None:
    """One of the two grouped products, by the kernel that suits its weights and its rows."""
    if not isinstance(weights, QuantizedWeight):
        moe.tuned_project(x, weights, routes, out, tuner, up=up, gated=gated)
        return
    if _takes_fp8_tiles(x, weights, routes, tuner):
        _fp8_project(*round_rows(x), weights, routes, out, tuner, up=up, gated=gated)
        return
    rounded = rows_per_expert(weights, routes) > FP8_MEAN_ROWS and suits_fp8(weights, tuner)
    x, scales = round_rows(x) if rounded else (x, None)
    _packed_project(x, scales, weights, routes, out, tuner, up=up, gated=gated)


def run_packed_experts(
    x: Tensor, up: Matrix, down: Matrix, routes: Routes, out: Tensor, tuner: Tuner
) -> None:
    """As `moe.run_experts`, which it is when neither projection is quantized."""
    if isinstance(up, Tensor) and isinstance(down, Tensor):
        moe.run_experts(x, up, down, routes, out, tuner)
    elif not uses_triton(x):
        run_packed_experts_ref(x, up, down, routes, out)
    else:
        assert x.is_contiguous() and out.is_contiguous()
        gated = up.shape[1] > down.shape[2]
        apart = gated and not applies_swiglu(x, up, routes, tuner)
        inner = x.new_empty(len(x) * routes.top_k, up.shape[1] if apart else down.shape[2])
        project(x, up, routes, inner, tuner, up=True, gated=gated)
        project(activate(inner, gated=True) if apart else inner, down, routes, out, tuner, up=False)
