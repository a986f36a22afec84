"""The routed and shared experts of a step of one row, in NVFP4, with one launch a projection.

    parts = [slices of down_shared·relu(up_shared·x)²,  share · down[e]·relu(up[e]·x)² for each e]

So few weights take less time to read than the gaps between launches do. The shared expert's
programs come first in the grid, and load their weights while the router still runs.

A program is one warp, with a few lines of W in its registers. To put one row on the tensor cores,
it cuts 1,024 columns of each line, and of x, into 8 chunks, and multiplies every chunk of W by
every chunk of x. The products of a chunk with its own sum to the result.
"""

from __future__ import annotations

import torch
from torch import Tensor

from plait.integers import cdiv
from plait.layers.kernels.device_functions import chain, dot
from plait.layers.kernels.gemm.activation import activate_ref, relu2
from plait.layers.kernels.gemm.dense import follow
from plait.layers.kernels.launch import launch, tl, triton
from plait.layers.kernels.moe.route import Routes
from plait.layers.kernels.quant.format import NVFP4_GROUP, Format, Matrix, QuantizedWeight
from plait.layers.kernels.quant.pairs import NVFP4, NVFP4_REST, arrange, decode, suits_pairs
from plait.layers.kernels.tuning.checked import checked

_GROUP = tl.constexpr(NVFP4_GROUP)
_LINES = tl.constexpr(4)  # of a program
_CHUNKS, _CHUNK = tl.constexpr(8), tl.constexpr(128)  # make a piece of a line
_PIECE = int(_CHUNKS) * int(_CHUNK)
_MOST_PIECES = 4  # of each line, that a program's registers hold


def suits_one_row(up: Matrix, down: Matrix, shared_up: Matrix, shared_down: Matrix) -> bool:
    """Whether `run_row_experts` can take these weights."""
    return (
        all(
            isinstance(weight, QuantizedWeight)
            and weight.format == Format.NVFP4
            and weight.row_scales is not None
            and suits_pairs(weight)
            for weight in (up, down, shared_up, shared_down)
        )
        and up.shape[1] == down.shape[2]  # not gated
        and max(up.shape[1:]) <= _MOST_PIECES * _PIECE
    )


def _slice_width(weights: QuantizedWeight) -> int:
    """The shared expert's inputs are summed in slices, each as long as a routed expert's lines."""
    return cdiv(weights.shape[2], _PIECE) * _PIECE


def project_row_ref(
    x: Tensor,
    shared_x: Tensor,
    weights: QuantizedWeight,
    shared: QuantizedWeight,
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
    slices = zip(shared_x.split(width, 1), shared.dequantize(x.dtype).split(width, 1), strict=True)
    products = torch.cat([row @ lines.T for row, lines in slices])
    shared_out.copy_(activate_ref(products, gated=False) if up else products)
    for rank, expert in enumerate((routes.by_row[0] - first).tolist() if int(real_rows) else ()):
        if 0 <= expert < weights.shape[0]:
            product = x[0 if up else rank] @ weights[expert].dequantize(x.dtype).T
            out[rank] = (
                activate_ref(product, gated=False) if up else product * routes.shares[expert, 0]
            )


@triton.jit
def _load_lines(
    weights: tl.tuple,
    line: tl.tensor,
    last: tl.tensor,
    piece: tl.tensor,
    K: tl.constexpr,
    PIECES: tl.constexpr,
) -> tl.tuple:
    """PIECES from `piece` on, of the lines from `line` on, with a chunk in each row of a tile."""
    codes, scales, row_scales = weights
    factors = tl.load(row_scales + tl.minimum(line + tl.arange(0, _LINES), last))
    row = tl.arange(0, _LINES * _CHUNKS)[:, None]
    lines = tl.minimum(line + row // _CHUNKS, last).to(tl.int64)
    words: tl.tuple = ()
    groups: tl.tuple = ()
    for i in tl.static_range(PIECES):
        chunk = row % _CHUNKS + (piece + i) * _CHUNKS
        word = chunk * (_CHUNK // 8) + tl.arange(0, _CHUNK // 8)[None, :]
        cells = codes + lines * (K // 8) + word
        words += (tl.load(cells, word < K // 8, 0, eviction_policy="evict_first"),)
        group = chunk * (_CHUNK // _GROUP) + tl.arange(0, _CHUNK // _GROUP)[None, :]
        groups += (tl.load(scales + lines * (K // _GROUP) + group, group < K // _GROUP, 0.0),)
    return words, groups, factors


@triton.jit
def _load_chunks(x: tl.tensor, piece: tl.tensor, K: tl.constexpr) -> tl.tensor:
    """A piece of x as [chunks, columns], loaded so that each thread gets 32 columns in a row."""
    j = tl.arange(0, 32)[None, :]
    k = (tl.arange(0, _CHUNKS) + piece * _CHUNKS)[:, None] * _CHUNK + j // 8 * 32 + j % 8
    k = tl.max_contiguous(tl.multiple_of(k, [1, 8]), [1, 8])
    eights: tl.tuple = ()
    for i in tl.static_range(4):
        eights += (tl.load(x + k + 8 * i, k + 8 * i < K, 0.0).reshape(_CHUNKS, 4, 8),)
    joined = tl.join(tl.join(eights[0], eights[2]), tl.join(eights[1], eights[3]))
    return joined.permute(0, 1, 3, 4, 2).reshape(_CHUNKS, _CHUNK)


@triton.jit
def _multiply(
    x: tl.tensor, held: tl.tuple, piece: tl.tensor, K: tl.constexpr, PIECES: tl.constexpr
) -> tl.tensor:
    """x times each of the lines that `_load_lines` gave."""
    words, groups, factors = held
    acc = tl.zeros([_LINES * _CHUNKS, _CHUNKS], tl.float32)
    for i in tl.static_range(PIECES):
        chunks = arrange(_load_chunks(x, piece + i, K), NVFP4, 32, 8)
        acc = dot(decode(words[i], groups[i], NVFP4, 32, 8).to(chunks.dtype), chunks.T, acc)
    own = (tl.arange(0, _LINES * _CHUNKS) % _CHUNKS)[:, None] == tl.arange(0, _CHUNKS)[None, :]
    sums = tl.sum(tl.where(own, acc, 0.0), 1).reshape(_LINES, _CHUNKS)
    return tl.sum(sums, 1) * NVFP4_REST * factors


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
    N: tl.constexpr,
    K: tl.constexpr,
    SHARED_N: tl.constexpr,
    SHARED_K: tl.constexpr,
    SLICES: tl.constexpr,
    PIECES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    across: tl.constexpr = (N + _LINES - 1) // _LINES
    shared_programs: tl.constexpr = (SHARED_N + _LINES - 1) // _LINES * SLICES
    program = tl.program_id(0)
    if program < shared_programs:
        edge, part = program // SLICES * _LINES, program % SLICES
        shared = shared_codes, shared_scales, shared_row_scales
        early = _load_lines(shared, edge, SHARED_N - 1, part * PIECES, SHARED_K, PIECES)
        _wait(UP, PDL)
        total = _multiply(shared_x, early, part * PIECES, SHARED_K, PIECES)
        n = edge + tl.arange(0, _LINES)
        tl.store(shared_out + part * SHARED_N + n, relu2(total) if UP else total, n < SHARED_N)
        return

    program -= shared_programs
    rank, edge = program // across, program % across * _LINES
    real = tl.load(real_rows)
    _wait(UP, PDL)
    expert = tl.load(chosen + rank) - FIRST
    if (real == 0) | (expert < 0) | (expert >= HELD):
        return
    share = 1.0 if UP else tl.load(shares + expert)
    stack = codes, scales, row_scales
    held = _load_lines(stack, expert * N + edge, expert * N + N - 1, 0, K, PIECES)
    total = _multiply(x if UP else x + rank * K, held, 0, K, PIECES)
    n = edge + tl.arange(0, _LINES)
    tl.store(out + rank * N + n, relu2(total) if UP else total * share, n < N)


@checked(
    project_row_ref, noise=("x", "shared_x", "out", "shared_out"), writes=("out", "shared_out")
)
def project_row(
    x: Tensor,
    shared_x: Tensor,
    weights: QuantizedWeight,
    shared: QuantizedWeight,
    routes: Routes,
    real_rows: Tensor,
    first: int,
    out: Tensor,
    shared_out: Tensor,
    *,
    up: bool,
) -> None:
    """One projection, into out [top_k, outputs] and shared_out [slices, outputs].

    `first` is the first expert that this rank holds.
    """
    (experts, outputs, inputs), lines = weights.shape, int(_LINES)
    programs = len(shared_out) * cdiv(shared.shape[0], lines) + len(out) * cdiv(outputs, lines)
    launch(
        _row_experts,
        (programs,),
        x=x,
        shared_x=shared_x,
        codes=weights.codes,
        scales=weights.scales,
        row_scales=weights.row_scales,
        shared_codes=shared.codes,
        shared_scales=shared.scales,
        shared_row_scales=shared.row_scales,
        chosen=routes.by_row,
        shares=routes.shares,
        real_rows=real_rows,
        out=out,
        shared_out=shared_out,
        UP=up,
        FIRST=first,
        HELD=experts,
        N=outputs,
        K=inputs,
        SHARED_N=shared.shape[0],
        SHARED_K=shared.shape[1],
        SLICES=len(shared_out),
        PIECES=cdiv(inputs, _PIECE),
        num_warps=1,
    )


def run_row_experts(
    x: Tensor,
    routed: tuple[QuantizedWeight, QuantizedWeight],
    shared: tuple[QuantizedWeight, QuantizedWeight],
    routes: Routes,
    real_rows: Tensor,
    first: int,
) -> Tensor:
    """The parts [slices + top_k, 1, size], from the up and down of both kinds of expert.

    `routes` must have `by_row`. A routed part is zero if its expert is another rank's.
    """
    (up, down), (shared_up, shared_down) = routed, shared
    inner, shared_inner = x.new_empty(routes.top_k, up.shape[1]), x.new_empty(1, shared_up.shape[0])
    slices = cdiv(shared_down.shape[1], _slice_width(down))
    parts = (x.new_empty if routes.ranks == 1 else x.new_zeros)(slices + routes.top_k, x.shape[1])
    choice = routes, real_rows, first
    project_row(x, x, up, shared_up, *choice, inner, shared_inner, up=True)
    project_row(
        inner, shared_inner, down, shared_down, *choice, parts[slices:], parts[:slices], up=False
    )
    return parts[:, None]
