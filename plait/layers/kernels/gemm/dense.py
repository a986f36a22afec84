"""The Triton kernels of matmul.py, and `multiply`, which launches one of them or cuBLAS."""

from __future__ import annotations

import enum
import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from plait.integers import cdiv
from plait.layers.kernels.device_functions import chain, dot
from plait.layers.kernels.gemm.activation import activate, relu2
from plait.layers.kernels.gemm.swiglu import RUN, swiglu, swiglu_tile
from plait.layers.kernels.launch import describe, launch, tl, triton


class Epilogue(enum.IntEnum):
    """What a GEMM does to its result before it stores it."""

    NONE = 0
    RELU2 = 1
    SWIGLU = 2  # halves the outputs, which are in the layout of swiglu.py


class Tiles(NamedTuple):
    """A launch configuration of the GEMM: a program's tile of m rows and n outputs, k at a time."""

    m: int  # 0 only in CUBLAS, and 1 for the kernel of one row
    n: int = 0
    k: int = 0
    warps: int = 4
    stages: int = 3
    parts: int = 1  # of the inner dimension, which the caller sums
    resident: int = 0  # above 0: the persistent kernel, with this many programs on each SM
    tma: int = 0  # whether the streaming kernel loads by TMA, as the persistent one always does


CUBLAS = Tiles(m=0)
WIDE = Tiles(m=128, n=384, k=64, warps=8, stages=3, tma=1)  # has a kernel of its own

PREFETCHED = 8 << 20
"""Bytes of W: about what the memory can deliver in the gap between two GEMMs."""


@triton.jit
def follow(PDL: tl.constexpr) -> None:
    """As `chain`, but it waits first, so that at most one GEMM's successors crowd the SMs."""
    if PDL:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def finish(
    acc: tl.tensor,
    bias: tl.tensor,
    n: tl.tensor,
    N: tl.tensor,
    part: tl.tensor,
    RELU2: tl.constexpr,
) -> tl.tensor:
    if bias is not None:
        acc += tl.load(bias + n, mask=(n < N) & (part == 0), other=0).to(tl.float32)[None, :]
    if RELU2:
        acc = relu2(acc)
    return acc


@triton.jit
def _vector(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    RELU2: tl.constexpr,
    SWIGLU: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PIECES: tl.constexpr,
    PARTS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One row.

    Programs are brief and load all their weights first, so the memory stays busy between two GEMMs.
    """
    n, part = tl.program_id(0) // PARTS * BLOCK_N + tl.arange(0, BLOCK_N), tl.program_id(0) % PARTS
    if SWIGLU:  # a program takes each output's gate row and then its up row
        column = n // 2
        n = (column // RUN * 2 + n % 2) * RUN + column % RUN
    k = (part * PIECES * BLOCK_K + tl.arange(0, BLOCK_K))[None, :]
    weight += tl.minimum(n, N - 1).to(tl.int64)[:, None] * K + k
    pieces: tl.tuple = ()
    for i in tl.static_range(PIECES):
        pieces += (
            tl.load(
                weight + i * BLOCK_K,
                mask=k < K - i * BLOCK_K,
                other=0,
                eviction_policy="evict_first",
            ),
        )
    chain(PDL)
    acc = tl.zeros([BLOCK_N, BLOCK_K], tl.float32)
    for i in tl.static_range(PIECES):
        acc += pieces[i].to(tl.float32) * tl.load(
            x + k + i * BLOCK_K, mask=k < K - i * BLOCK_K, other=0
        ).to(tl.float32)
    total = finish(tl.sum(acc, 1)[None, :], bias, n, N, part, RELU2)
    if SWIGLU:
        total, N = swiglu_tile(total, 1), N // 2
        n = tl.program_id(0) * (BLOCK_N // 2) + tl.arange(0, BLOCK_N // 2)
    tl.store(out + part * N + n[None, :], total, mask=n[None, :] < N)


@triton.jit
def _prefetch(rows: tl.tensor, runs: tl.tensor) -> None:
    """Asks the L2 cache for every other run of 128 weights, so that the memory stays busy with
    those between.
    """
    lines = rows[:, None] + tl.arange(0, 2)[None, :] * 64
    for run in range(runs):
        tl.inline_asm_elementwise(
            "prefetch.global.L2 [$1]; mov.u32 $0, 0;",
            "=r,l",
            [lines + run * 256],
            tl.int32,
            False,
            1,
        )


@triton.jit(do_not_specialize=["rows", "runs"])
def _stream(
    x: tl.tensor,
    weight: tl.tensor,
    x_tiles: tl.tensor,
    w_tiles: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    x_stride: tl.tensor,
    runs: tl.tensor,
    RELU2: tl.constexpr,
    SWIGLU: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    EARLY: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One tile for each program. x_tiles and w_tiles are tensor descriptors, or None.

    Its successors start when it ends, so that their prefetch falls in the gap between two GEMMs.
    With EARLY they start at once.
    """
    top, edge, part = tl.program_id(0) * BLOCK_M, tl.program_id(1) * BLOCK_N, tl.program_id(2)
    m, n, k = top + tl.arange(0, BLOCK_M), edge + tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_K)
    steps, parts = tl.cdiv(K, BLOCK_K), tl.num_programs(2)
    first, last = steps * part // parts, steps * (part + 1) // parts
    if PDL:
        _prefetch(weight + tl.minimum(n, N - 1).to(tl.int64) * K + first * BLOCK_K, runs)
        tl.extra.cuda.gdc_wait()
        if EARLY:
            tl.extra.cuda.gdc_launch_dependents()
    x += m.to(tl.int64)[:, None] * x_stride + k[None, :]
    weight += n.to(tl.int64)[None, :] * K + k[:, None]
    acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for step in range(first, last):
        at = step * BLOCK_K
        if x_tiles is None:
            a = tl.load(x + at, mask=(m[:, None] < rows) & (k[None, :] < K - at), other=0)
            w = tl.load(
                weight + at,
                mask=(n[None, :] < N) & (k[:, None] < K - at),
                other=0,
                eviction_policy="evict_first",
            )
        else:
            a, w = x_tiles.load([top, at]), tl.trans(w_tiles.load([edge, at]))
        acc = dot(a, w, acc)
    if PDL and not EARLY:
        tl.extra.cuda.gdc_launch_dependents()
    acc = finish(acc, bias, n, N, part, RELU2)
    if SWIGLU:
        acc, N = swiglu_tile(acc, RUN), N // 2
        n = tl.program_id(1) * (BLOCK_N // 2) + tl.arange(0, BLOCK_N // 2)
    target = out + (part * rows + m).to(tl.int64)[:, None] * N + n[None, :]
    tl.store(target, acc, mask=(m[:, None] < rows) & (n[None, :] < N))


@triton.jit(do_not_specialize=["rows"])
def _tiled(
    x: tl.tensor,
    w: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    RELU2: tl.constexpr,
    SWIGLU: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PARTS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Programs stay on their SM and take tile after tile.

    x, w and out are tensor descriptors.
    """
    tiles_m, tiles_n = tl.cdiv(rows, BLOCK_M), tl.cdiv(N, BLOCK_N)
    steps = tl.cdiv(tl.cdiv(K, BLOCK_K), PARTS)
    follow(PDL)
    for work in tl.range(
        tl.program_id(0), tiles_m * tiles_n * PARTS, tl.num_programs(0), flatten=True
    ):
        # Neighbouring tiles form a band of 16 row blocks, which stays in L2 as W streams past.
        part, tile = work // (tiles_m * tiles_n), work % (tiles_m * tiles_n)
        band, within = tile // (16 * tiles_n) * 16, tile % (16 * tiles_n)
        height = tl.minimum(tiles_m - band, 16)
        m, n = (band + within % height) * BLOCK_M, within // height * BLOCK_N
        acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
        for step in range(steps):
            k = (part * steps + step) * BLOCK_K
            acc = dot(x.load([m, k]), tl.trans(w.load([n, k])), acc)
        acc = finish(acc, bias, n + tl.arange(0, BLOCK_N), N, part, RELU2)
        if SWIGLU:
            gated = swiglu_tile(acc, RUN).to(out.dtype)
            out.store([part, m, n // 2], gated.reshape(1, BLOCK_M, BLOCK_N // 2))
        else:  # in halves, which leaves shared memory for another stage
            halves = tl.reshape(acc.to(out.dtype), [BLOCK_M, 2, BLOCK_N // 2])
            left, right = tl.split(tl.permute(halves, [0, 2, 1]))
            out.store([part, m, n], left.reshape(1, BLOCK_M, BLOCK_N // 2))
            out.store([part, m, n + BLOCK_N // 2], right.reshape(1, BLOCK_M, BLOCK_N // 2))


@triton.jit
def _store_piece(
    out: tl.tensor,
    acc: tl.tensor,
    bias: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    N: tl.tensor,
    RELU2: tl.constexpr,
    SWIGLU: tl.constexpr,
) -> None:
    acc = finish(acc, bias, n + tl.arange(0, acc.shape[1]), N, 0, RELU2)
    if SWIGLU:
        acc, n = swiglu_tile(acc, RUN), n // 2
    out.store([m, n], acc.to(out.dtype))


@triton.jit(do_not_specialize=["rows"])
def _wide(
    x: tl.tensor,
    w: tl.tensor,
    w_rest: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    out_rest: tl.tensor,
    rows: tl.tensor,
    N: tl.tensor,
    K: tl.constexpr,
    RELU2: tl.constexpr,
    SWIGLU: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One tile as two dots, 256 and 128 wide.

    It can fill the GPU once where 256 would take a second wave.

    K is a constant, or else ptxas would wait after every dot. Narrower pieces are slow.
    """
    rest: tl.constexpr = BLOCK_N // 3
    tiles_m = tl.cdiv(rows, BLOCK_M)
    m, n = tl.program_id(0) % tiles_m * BLOCK_M, tl.program_id(0) // tiles_m * BLOCK_N
    left, right = tl.zeros([BLOCK_M, 2 * rest], tl.float32), tl.zeros([BLOCK_M, rest], tl.float32)
    follow(PDL)
    for k in range(0, K, BLOCK_K):
        a, w_left, w_right = x.load([m, k]), w.load([n, k]), w_rest.load([n + 2 * rest, k])
        left, right = dot(a, tl.trans(w_left), left), dot(a, tl.trans(w_right), right)
    _store_piece(out, left, bias, m, n, N, RELU2, SWIGLU)
    _store_piece(out_rest, right, bias, m, n + 2 * rest, N, RELU2, SWIGLU)


@functools.cache
def multiprocessors() -> int:
    """The SMs of the current GPU."""
    driver = triton.runtime.driver.active
    return int(
        driver.utils.get_device_properties(driver.get_current_device())["multiprocessor_count"]
    )


def multiply(
    tiles: Tiles,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    epilogue: Epilogue,
    dtype: torch.dtype,
    out: Tensor | None,
) -> Tensor:
    """The product [parts, rows, N] with one configuration. SwiGLU takes no `out`, and halves N."""
    library = tiles.m == CUBLAS.m
    gated = epilogue == Epilogue.SWIGLU
    if out is None:
        width = len(weight) // 2 if gated and not library else len(weight)
        dtype = dtype if tiles.parts == 1 else torch.float32
        out = x.new_empty(tiles.parts, len(x), width, dtype=dtype)
    if library:
        return _with_cublas(x, weight, bias, out, epilogue)

    common = {
        "bias": bias,
        "N": weight.shape[0],
        "K": weight.shape[1],
        "RELU2": epilogue == Epilogue.RELU2,
        "SWIGLU": gated,
        "BLOCK_N": tiles.n,
        "BLOCK_K": tiles.k,
        "num_warps": tiles.warps,
    }
    if tiles.m == 1:
        _launch_vector(tiles, x, weight, out, common)
        return out

    common |= {"rows": len(x), "BLOCK_M": tiles.m, "num_stages": tiles.stages}
    if tiles == WIDE:
        _launch_wide(tiles, x, weight, out, common)
    elif tiles.resident:
        _launch_tiled(tiles, x, weight, out, common)
    else:
        _launch_stream(tiles, x, weight, out, common)
    return out


def _with_cublas(
    x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor, epilogue: Epilogue
) -> Tensor:
    wider: dict[str, Any] = {} if out.dtype == x.dtype else {"out_dtype": out.dtype}
    if len(out) > 1:
        a, w = (matrix.unflatten(1, (len(out), -1)).transpose(0, 1) for matrix in (x, weight))
        torch.bmm(a, w.mT, out=out, **wider)
    else:
        torch.mm(x, weight.T, out=out[0], **wider)
    if bias is not None:
        out[0] += bias
    if epilogue == Epilogue.RELU2:
        activate(out[0], gated=False)
    return swiglu(out[0])[None] if epilogue == Epilogue.SWIGLU else out


def _launch_vector(
    tiles: Tiles, x: Tensor, weight: Tensor, out: Tensor, common: dict[str, Any]
) -> None:
    N, K = weight.shape
    launch(
        _vector,
        (tiles.parts * cdiv(N, tiles.n),),
        x=x,
        weight=weight,
        out=out,
        PIECES=cdiv(K, tiles.k * tiles.parts),
        PARTS=tiles.parts,
        **common,
    )


def _launch_stream(
    tiles: Tiles, x: Tensor, weight: Tensor, out: Tensor, common: dict[str, Any]
) -> None:
    N, K = weight.shape
    grid = (cdiv(len(x), tiles.m), cdiv(N, tiles.n), tiles.parts)
    wanted = round(PREFETCHED / (N * tiles.parts * 128 * x.itemsize)) if grid[0] == 1 else 0
    launch(
        _stream,
        grid,
        x=x,
        weight=weight,
        x_tiles=describe(x, tiles.m, tiles.k) if tiles.tma else None,
        w_tiles=describe(weight, tiles.n, tiles.k) if tiles.tma else None,
        out=out,
        x_stride=x.stride(0),
        # On an H200, that gains a thin tile 1 to 2 µs, but loses 4 where another GEMM comes next.
        EARLY=tiles.warps == 1 and not common["SWIGLU"],
        runs=min(wanted, (K // tiles.parts - tiles.k) // 256),
        **common,
    )


def _launch_tiled(
    tiles: Tiles, x: Tensor, weight: Tensor, out: Tensor, common: dict[str, Any]
) -> None:
    work = cdiv(len(x), tiles.m) * cdiv(len(weight), tiles.n) * tiles.parts
    launch(
        _tiled,
        (min(work, multiprocessors() * tiles.resident),),
        x=describe(x, tiles.m, tiles.k),
        w=describe(weight, tiles.n, tiles.k),
        out=describe(out, 1, tiles.m, tiles.n // 2),
        PARTS=tiles.parts,
        **common,
    )


def _launch_wide(
    tiles: Tiles, x: Tensor, weight: Tensor, out: Tensor, common: dict[str, Any]
) -> None:
    rest = tiles.n // 3
    stored = rest // 2 if common["SWIGLU"] else rest
    launch(
        _wide,
        (cdiv(len(x), tiles.m) * cdiv(len(weight), tiles.n),),
        x=describe(x, tiles.m, tiles.k),
        w=describe(weight, 2 * rest, tiles.k),
        w_rest=describe(weight, rest, tiles.k),
        out=describe(out[0], tiles.m, 2 * stored),
        out_rest=describe(out[0], tiles.m, stored),
        **common,
    )
