"""The routed experts. Where e is the k-th expert that a row chooses:

    out[k, row] = share · down[e]·relu(up[e]·x[row])²

Experts whose `up` has twice the outputs that `down` takes are gated, and have SwiGLU in place of
relu². A tile then takes some rows of the gate and the same rows of up, and stores their product.

Each projection is one grouped matrix product. A program takes a tile of one expert's list and a
tile of its outputs, and finds which from the counts alone, so the host knows only an upper bound on
the tiles. Between the two products the choices lie end to end, expert after expert. Every output is
written once, by one program, and a pad row's never.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

from torch import Tensor

from plait.integers import cdiv, power_of_2
from plait.layers.kernels.device_functions import chain, dot
from plait.layers.kernels.gemm.activation import activate_ref, relu2
from plait.layers.kernels.gemm.swiglu import RUN, swiglu_tile
from plait.layers.kernels.launch import describe, launch, tl, triton, uses_triton
from plait.layers.kernels.moe.route import Routes
from plait.layers.kernels.quant.format import Matrix, dequantized
from plait.layers.kernels.tuning.checked import checked
from plait.layers.kernels.tuning.tuner import Tuner


class ExpertTiles(NamedTuple):
    """A launch configuration of the experts' grouped GEMM."""

    rows: int
    outputs: int
    depth: int  # of 16-bit values; half as many float32 ones
    warps: int
    stages: int
    tma: int = 0  # whether weights arrive by TMA


# By the mean rows an expert gets. With few, the product only streams weights: narrow tiles give
# every SM several programs, and deep ones keep bytes in flight. A tile is tall enough that an
# expert seldom needs a second.
CANDIDATES = (
    (
        0.25,
        (
            ExpertTiles(16, 32, 128, 2, 5),
            ExpertTiles(16, 32, 256, 2, 4),
            ExpertTiles(16, 32, 256, 2, 4, 1),
        ),
    ),
    (
        8,
        (
            ExpertTiles(16, 64, 128, 4, 4),
            ExpertTiles(16, 32, 256, 2, 4),
            ExpertTiles(16, 128, 128, 4, 3),
        ),
    ),
    (
        20,
        (
            ExpertTiles(32, 64, 128, 4, 4),
            ExpertTiles(32, 128, 128, 4, 3),
            ExpertTiles(64, 128, 64, 4, 4),
        ),
    ),
    (
        64,
        (
            ExpertTiles(64, 128, 64, 4, 4),
            ExpertTiles(64, 128, 64, 4, 4, 1),
            ExpertTiles(128, 128, 64, 8, 3),
        ),
    ),
    (
        float("inf"),
        (
            ExpertTiles(128, 256, 64, 8, 3),
            ExpertTiles(128, 256, 64, 8, 4, 1),
            ExpertTiles(128, 128, 64, 4, 3, 1),
        ),
    ),
)
DETERMINISTIC = (ExpertTiles(64, 128, 64, 4, 4),)  # the same for any number of rows


def candidates(mean_rows: float) -> tuple[ExpertTiles, ...]:
    return next(tiles for most, tiles in CANDIDATES if mean_rows <= most)


def run_experts_ref(x: Tensor, up: Tensor, down: Tensor, routes: Routes, out: Tensor) -> None:
    for expert, count in enumerate(routes.counts.tolist()):
        if count:
            choices = routes.choices[expert, :count]
            inner = activate_ref(
                x[choices % len(x)] @ up[expert].T, gated=up.shape[1] > down.shape[2]
            )
            out.flatten(0, 1)[choices] = (
                inner @ down[expert].T * routes.shares[expert, :count, None]
            ).to(out.dtype)


def project_ref(
    x: Tensor,
    weights: Matrix,
    routes: Routes,
    out: Tensor,
    *,
    up: bool,
    gated: bool,
    x_scales: Tensor | None = None,
) -> None:
    """One of the two grouped products. With `x_scales`, x holds FP8 codes.

    A `gated` one gives SwiGLU, unless `out` is wide enough for both the gate and up.
    """
    if x_scales is not None:
        x = x.to(out.dtype).mul_(x_scales)
    start = 0
    for expert, count in enumerate(routes.counts.tolist()):
        if not count:
            continue
        choices, between = routes.choices[expert, :count], slice(start, start + count)
        weight = dequantized(weights[expert], x.dtype)
        if up:
            product = x[choices % len(x)] @ weight.T
            plain = gated and out.shape[1] == len(weight)
            out[between] = product if plain else activate_ref(product, gated=gated)
        else:
            out.flatten(0, 1)[choices] = (x[between] @ weight.T).mul_(
                routes.shares[expert, :count, None]
            )
        start += count


@triton.jit
def find_expert_tile(
    counts: tl.tensor,
    tile: tl.tensor,
    EXPERTS: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A tile's expert (EXPERTS or more if none), the tiles and choices of earlier experts, and its
    own choices.
    """
    experts = tl.arange(0, BLOCK_E)
    sizes = tl.load(counts + experts, experts < EXPERTS, 0)
    tiles = tl.cdiv(sizes, BLOCK_M)
    before = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(before.to(tl.int32))
    size = tl.sum(tl.where(experts == expert, sizes, 0))
    return expert, tl.sum(tl.where(before, tiles, 0)), tl.sum(tl.where(before, sizes, 0)), size


@triton.jit
def find_rows(
    entries: tl.tensor, listed: tl.tensor, between: tl.tensor, rows: tl.tensor, UP: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The rows that some entries of a list read, and those that they write.

    `between` is where they lie between the two products.
    """
    choice = tl.load(entries, listed, 0)
    if UP:
        source, target = choice % rows, between
    else:
        source, target = between, choice
    return source, target


@triton.jit(do_not_specialize=["rows"])
def _grouped_kernel(
    x: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    counts: tl.tensor,
    choices: tl.tensor,
    shares: tl.tensor,
    rows: int,
    UP: tl.constexpr,
    GATED: tl.constexpr,
    SWIGLU: tl.constexpr,
    EXPERTS: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    TMA: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    # Neighbouring programs share an expert, so its weights and its rows come from memory once and
    # then from L2.
    across: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    tile, first_output = tl.program_id(0) // across, tl.program_id(0) % across * BLOCK_N
    chain(PDL)
    expert, tiles_before, choices_before, size = find_expert_tile(
        counts, tile, EXPERTS, BLOCK_E, BLOCK_M
    )
    if expert >= EXPERTS:
        return

    place = (tile - tiles_before) * BLOCK_M + tl.arange(0, BLOCK_M)
    listed, entry = place < size, expert.to(tl.int64) * rows + place
    source, target = find_rows(choices + entry, listed, choices_before + place, rows, UP)

    n, k = first_output + tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_K)
    width: tl.constexpr = N // 2 if SWIGLU else N
    exists = n < N
    if SWIGLU:  # runs of the gate's rows alternate with runs of up's
        output = n // (2 * RUN) * RUN + n % RUN
        n, exists = n // RUN % 2 * width + output, output < width
    inputs = x + source.to(tl.int64)[:, None] * K + k[None, :]
    if not TMA:
        lines = weights + (expert.to(tl.int64) * N + n)[None, :] * K + k[:, None]
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for step in range((K + BLOCK_K - 1) // BLOCK_K):
        start = step * BLOCK_K
        inside = k < (BLOCK_K if K % BLOCK_K == 0 else K - start)
        a = tl.load(inputs + start, listed[:, None] & inside[None, :], 0.0)
        if TMA and SWIGLU:  # one run of each
            both = weights.load([2 * expert, first_output // 2, start])
            w = both.reshape(BLOCK_N, BLOCK_K).T
        elif TMA:  # lines past N belong to the next expert, and their outputs are dropped
            w = weights.load([expert * N + first_output, start]).T
        else:
            w = tl.load(lines + start, exists[None, :] & inside[:, None], 0.0)
        acc = dot(a, w, acc)

    if not UP:
        acc *= tl.load(shares + entry, listed, 0.0)[:, None]
    elif SWIGLU:
        acc = swiglu_tile(acc, BLOCK_N // 2 if TMA else RUN)
        n = first_output // 2 + tl.arange(0, BLOCK_N // 2)
    elif not GATED:
        acc = relu2(acc)
    cells = out + target.to(tl.int64)[:, None] * width + n[None, :]
    tl.store(cells, acc, listed[:, None] & (n < width)[None, :])


def most_tiles(routes: Routes, height: int) -> int:
    """Of `height` choices each, however they fall among the experts."""
    experts, rows = routes.choices.shape
    choices = rows * routes.top_k
    return min(
        (choices + min(experts, choices) * (height - 1)) // height, experts * cdiv(rows, height)
    )


def rows_per_expert(weights: Matrix, routes: Routes) -> float:
    """The rows that an expert gets, on average, in the largest step of this one's bucket."""
    return power_of_2(routes.choices.shape[1]) * routes.top_k / weights.shape[0] / routes.ranks


def grouping(routes: Routes, weights: Matrix, *, up: bool, gated: bool) -> dict[str, Any]:
    """The arguments with which a grouped kernel finds its expert's rows and its outputs."""
    experts, outputs, _ = weights.shape
    return {
        "counts": routes.counts,
        "choices": routes.choices,
        "shares": routes.shares,
        "rows": routes.choices.shape[1],
        "UP": up,
        "GATED": gated,
        "EXPERTS": experts,
        "N": outputs,
        "BLOCK_E": power_of_2(experts),
    }


def project(
    x: Tensor,
    weights: Tensor,
    routes: Routes,
    out: Tensor,
    tiles: ExpertTiles,
    *,
    up: bool,
    gated: bool = False,
) -> None:
    """One of the two grouped products, with weights [experts, outputs, inputs]."""
    experts, outputs, inputs = weights.shape
    depth = tiles.depth * 2 // x.element_size()
    swiglu = gated and out.shape[1] < outputs
    tma = bool(tiles.tma) and inputs * x.element_size() % 16 == 0
    operand = weights
    if tma and swiglu:
        operand = describe(weights.view(2 * experts, -1, inputs), 2, tiles.outputs // 2, depth)
    elif tma:
        operand = describe(weights.flatten(0, 1), tiles.outputs, depth)
    launch(
        _grouped_kernel,
        (most_tiles(routes, tiles.rows) * cdiv(outputs, tiles.outputs),),
        x=x,
        weights=operand,
        out=out,
        **grouping(routes, weights, up=up, gated=gated),
        SWIGLU=swiglu,
        K=inputs,
        BLOCK_M=tiles.rows,
        BLOCK_N=tiles.outputs,
        BLOCK_K=depth,
        TMA=tma,
        num_warps=tiles.warps,
        num_stages=tiles.stages,
    )


@checked(project_ref, noise=("x", "out"), writes=("out",))
def tuned_project(
    x: Tensor,
    weights: Tensor,
    routes: Routes,
    out: Tensor,
    tuner: Tuner,
    *,
    up: bool,
    gated: bool = False,
) -> None:
    bucket = power_of_2(routes.choices.shape[1])
    options = DETERMINISTIC if tuner.deterministic else candidates(rows_per_expert(weights, routes))
    attempt = functools.partial(project, x, weights, routes, out, up=up, gated=gated)
    tuner.run(
        "experts_up" if up else "experts_down",
        (*weights.shape, routes.top_k),
        bucket,
        options,
        attempt,
    )


def run_experts(
    x: Tensor, up: Tensor, down: Tensor, routes: Routes, out: Tensor, tuner: Tuner
) -> None:
    """Fills out [top_k, rows, size] from x [rows, size], up [experts, width, size] and down
    [experts, size, width].
    """
    if not uses_triton(x):
        run_experts_ref(x, up, down, routes, out)
        return
    assert x.is_contiguous() and out.is_contiguous()
    inner, gated = x.new_empty(len(x) * routes.top_k, down.shape[2]), up.shape[1] > down.shape[2]
    tuned_project(x, up, routes, inner, tuner, up=True, gated=gated)
    tuned_project(inner, down, routes, out, tuner, up=False)
