"""The Triton kernels of matmul.py: `multiply` launches a product, and `unpack` widens W."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from plait.integers import cdiv
from plait.layers.kernels.device_functions import chain
from plait.layers.kernels.gemm.activation import relu2
from plait.layers.kernels.gemm.dense import follow
from plait.layers.kernels.launch import describe, launch, tl, triton
from plait.layers.kernels.quant.chunks import hold_chunks, times_chunks
from plait.layers.kernels.quant.format import QuantizedWeight
from plait.layers.kernels.quant.pairs import arrange_rows, columns_per_thread, paired_product
from plait.layers.kernels.quant.unpack import (
    constants,
    described_product,
    hold_lines,
    load_tile,
    tile_product,
    times_lines,
)
from plait.layers.kernels.tuning.checked import checked

REF_WEIGHTS = 1 << 25  # in a slab, since each takes 12 bytes while it is dequantized


class QuantTiles(NamedTuple):
    """One configuration of the kernels that unpack W as they multiply."""

    m: int  # 1 is the kernel for one row
    n: int
    k: int
    warps: int = 4
    stages: int = 3
    parts: int = 1
    paired: int = 0  # whether codes are decoded in pairs
    arranged: int = 0  # whether a pass before the product arranges the rows for that
    tma: int = 0  # whether both operands arrive by TMA, which needs FP8 without groups


def slabs(weight: QuantizedWeight) -> list[slice]:
    """Runs of lines, each as many as a reference dequantizes at once."""
    N, K = weight.shape
    lines = cdiv(REF_WEIGHTS, K)
    return [slice(start, start + lines) for start in range(0, N, lines)]


def unpack_ref(weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
    return torch.cat([weight[slab].dequantize(dtype) for slab in slabs(weight)])


@triton.jit
def finish(
    acc: tl.tensor,
    row_scales: tl.tensor,
    bias: tl.tensor,
    lines: tl.tensor,
    part: tl.tensor,
    RELU2: tl.constexpr,
) -> tl.tensor:
    if row_scales is not None:
        acc *= tl.load(row_scales + lines)
    if bias is not None:
        acc += tl.where(part == 0, tl.load(bias + lines).to(tl.float32), 0.0)
    if RELU2:
        acc = relu2(acc)
    return acc


@triton.jit
def _packed_vector(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    row_scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    N: tl.tensor,
    FORMAT: tl.constexpr,
    GROUP: tl.constexpr,
    K: tl.constexpr,
    RELU2: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PIECES: tl.constexpr,
    PARTS: tl.constexpr,
    PAIRED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    edge, part = tl.program_id(0) // PARTS * BLOCK_N, tl.program_id(0) % PARTS
    n, first = edge + tl.arange(0, BLOCK_N), part * PIECES
    lines = tl.minimum(n, N - 1).to(tl.int64)
    factors = 1.0 if row_scales is None else tl.load(row_scales + lines)
    if PAIRED:
        held = hold_chunks(codes, scales, edge, N - 1, first, K, BLOCK_N, PIECES)
        follow(PDL)
        acc = times_chunks(x, held, first, K)
    else:
        held = hold_lines(codes, scales, zeros, lines, first, FORMAT, GROUP, K, BLOCK_K, PIECES)
        follow(PDL)
        acc = times_lines(x, held, first, FORMAT, GROUP, K, BLOCK_K)
    tl.store(out + part * N + n, finish(acc * factors, None, bias, lines, part, RELU2), n < N)


@triton.jit(do_not_specialize=["rows"])
def _packed_stream(
    x: tl.tensor,
    x_tiles: tl.tensor,
    w_tiles: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    row_scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    N: tl.tensor,
    x_stride: tl.tensor,
    FORMAT: tl.constexpr,
    GROUP: tl.constexpr,
    K: tl.constexpr,
    RELU2: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    X_WIDTH: tl.constexpr,
    EACH: tl.constexpr,
    ARRANGED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """x_tiles and w_tiles are tensor descriptors, or None.

    EACH is `columns_per_thread` if codes are decoded in pairs, and otherwise 0.
    """
    top, edge = tl.program_id(0) * BLOCK_M, tl.program_id(1) * BLOCK_N
    m = (top + tl.arange(0, BLOCK_M)).to(tl.int64)
    n, part = edge + tl.arange(0, BLOCK_N), tl.program_id(2)
    lines, blocks = tl.minimum(n, N - 1).to(tl.int64), tl.cdiv(K, BLOCK_K)
    first, last = blocks * part // tl.num_programs(2), blocks * (part + 1) // tl.num_programs(2)
    follow(PDL)
    inputs, real = x + m * x_stride, m < rows
    if w_tiles is not None:
        acc = described_product(inputs, real, x_tiles, top, w_tiles, edge, first, last, K)
    elif EACH:
        acc = paired_product(
            inputs,
            real,
            codes,
            scales,
            lines,
            first,
            last,
            FORMAT,
            GROUP,
            K,
            X_WIDTH,
            BLOCK_K,
            EACH,
            ARRANGED,
        )
    else:
        acc = tile_product(
            inputs, real, codes, scales, zeros, lines, first, last, FORMAT, GROUP, K, BLOCK_K
        )
    acc = finish(acc, row_scales, bias, lines[:, None], part, RELU2)
    tl.store(
        out + (part * rows + m)[None, :] * N + n[:, None],
        acc,
        (m < rows)[None, :] & (n < N)[:, None],
    )


@triton.jit
def _unpack(
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    row_scales: tl.tensor,
    out: tl.tensor,
    N: tl.tensor,
    FORMAT: tl.constexpr,
    GROUP: tl.constexpr,
    K: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    blocks: tl.constexpr = (K + BLOCK_K - 1) // BLOCK_K
    n = tl.program_id(0) // blocks * BLOCK_N + tl.arange(0, BLOCK_N)
    block = tl.program_id(0) % blocks
    lines, k = tl.minimum(n, N - 1).to(tl.int64), block * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
    tile = load_tile(codes, scales, zeros, lines, block, FORMAT, GROUP, K, BLOCK_K)
    tile = finish(tile, row_scales, None, lines[:, None], 0, False)
    chain(PDL)
    tl.store(out + lines[:, None] * K + k, tile, (n < N)[:, None] & (k < K))


@checked(unpack_ref)
def unpack(weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
    """`QuantizedWeight.dequantize` in one pass."""
    N, K = weight.shape
    out = weight.codes.new_empty(N, K, dtype=dtype)
    launch(
        _unpack,
        (cdiv(N, 8) * cdiv(K, 512),),
        **weight.arguments,
        out=out,
        N=N,
        BLOCK_N=8,
        BLOCK_K=512,
        **constants(weight),
    )
    return out


def multiply(
    tiles: QuantTiles,
    x: Tensor,
    weight: QuantizedWeight,
    bias: Tensor | None,
    relu2: bool,
    dtype: torch.dtype,
    out: Tensor | None,
) -> Tensor:
    """The product [parts, rows, N] with one configuration."""
    (rows, K), N = x.shape, weight.shape[0]
    if out is None:
        out = x.new_empty(tiles.parts, rows, N, dtype=dtype if tiles.parts == 1 else torch.float32)
    options = constants(weight) | {
        "RELU2": relu2,
        "BLOCK_N": tiles.n,
        "BLOCK_K": tiles.k,
        "num_warps": tiles.warps,
    }
    if tiles.m == 1:
        launch(
            _packed_vector,
            (tiles.parts * cdiv(N, tiles.n),),
            x=x,
            **weight.arguments,
            bias=bias,
            out=out,
            N=N,
            PIECES=cdiv(K, tiles.k * tiles.parts),
            PARTS=tiles.parts,
            PAIRED=bool(tiles.paired),
            **options,
        )
    else:
        each = columns_per_thread(weight.format, tiles.k) if tiles.paired else 0
        if tiles.arranged:
            x = arrange_rows(x.contiguous(), weight.format, each)
        launch(
            _packed_stream,
            (cdiv(rows, tiles.m), cdiv(N, tiles.n), tiles.parts),
            x=x,
            x_tiles=describe(x, tiles.m, tiles.k) if tiles.tma else None,
            w_tiles=describe(weight.codes, tiles.n, tiles.k) if tiles.tma else None,
            **weight.arguments,
            bias=bias,
            out=out,
            rows=rows,
            N=N,
            x_stride=x.stride(0),
            BLOCK_M=tiles.m,
            X_WIDTH=x.shape[1],
            EACH=each,
            ARRANGED=bool(tiles.arranged),
            num_stages=tiles.stages,
            **options,
        )
    return out
