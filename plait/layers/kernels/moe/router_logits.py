"""The router's logits, x·Wᵀ in float32, from which route.py chooses each row's experts.

W is small, so the product is made in slices of the hidden size, which lets a few rows occupy many
SMs. The kernel that chooses sums the slices.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from plait.integers import cdiv
from plait.layers.kernels.device_functions import chain, dot
from plait.layers.kernels.gemm.dense import Epilogue, Tiles, multiply
from plait.layers.kernels.launch import launch, tl, triton


class RouterTiles(NamedTuple):
    """A launch configuration of the kernel that makes the logits."""

    rows: int  # 1 is the GEMM of one row, whose slices are the weight's terms
    experts: int
    depth: int
    split: int  # the channels in a slice
    warps: int
    stages: int
    early: int = 0  # whether it loads its weights before it waits, if a slice is one tile deep


ONE_ROW = (RouterTiles(rows=1, experts=4, depth=2048, split=0, warps=8, stages=1),)
FEW_ROWS = (RouterTiles(rows=16, experts=16, depth=256, split=256, warps=2, stages=3),)
FEWEST_ROWS = (FEW_ROWS[0]._replace(early=1),)  # 3.6 µs for 6.1 at 64 rows, on an H100
# Sums in one order whatever the rows, as deterministic mode needs.
ANY_ROWS = (RouterTiles(rows=64, experts=128, depth=64, split=1024, warps=4, stages=4),)
MANY_ROWS = (  # shorter slices fill the GPU: 14 µs for 21 at 1,024 rows, on an H200
    RouterTiles(rows=64, experts=128, depth=64, split=384, warps=4, stages=4),
    RouterTiles(rows=64, experts=64, depth=64, split=384, warps=4, stages=4),
    RouterTiles(rows=128, experts=128, depth=64, split=896, warps=8, stages=4),
    *ANY_ROWS,
)


@triton.jit
def _load_rows(
    x: tl.tensor, row: tl.tensor, rows: int, k: tl.tensor, HIDDEN: tl.constexpr
) -> tl.tensor:
    inside = (row < rows)[:, None] & (k < HIDDEN)[None, :]
    return tl.load(x + row[:, None] * HIDDEN + k[None, :], inside, 0.0)


@triton.jit
def _load_term(
    terms: tl.tensor,
    term: tl.tensor,
    expert: tl.tensor,
    k: tl.tensor,
    EXPERTS: tl.constexpr,
    HIDDEN: tl.constexpr,
) -> tl.tensor:
    line = (term * EXPERTS + expert).to(tl.int64)
    inside = (expert < EXPERTS)[None, :] & (k < HIDDEN)[:, None]
    return tl.load(terms + line[None, :] * HIDDEN + k[:, None], inside, 0.0)


@triton.jit(do_not_specialize=["rows"])
def _logits_kernel(
    x: tl.tensor,
    terms: tl.tensor,
    logits: tl.tensor,
    counts: tl.tensor,
    rows: int,
    EXPERTS: tl.constexpr,
    STRIDE: tl.constexpr,
    LISTS: tl.constexpr,
    HIDDEN: tl.constexpr,
    TERMS: tl.constexpr,
    SPLIT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    EARLY: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Fills logits [rows, slices, STRIDE], and empties the lists."""
    row = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    expert = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    split = tl.program_id(2)
    if EARLY:
        k = split * SPLIT + tl.arange(0, BLOCK_K)
        held: tl.tuple = ()
        for term in tl.static_range(TERMS):
            held += (_load_term(terms, term, expert, k, EXPERTS, HIDDEN),)
    chain(PDL)
    if tl.program_id(0) == 0 and split == 0:
        tl.store(counts + expert, 0, expert < LISTS)

    steps: tl.constexpr = SPLIT // BLOCK_K
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    if EARLY:
        a = _load_rows(x, row, rows, k, HIDDEN)
        for term in tl.static_range(TERMS):
            acc = dot(a, held[term], acc)
    else:
        for step in range(TERMS * steps):
            k = split * SPLIT + step % steps * BLOCK_K + tl.arange(0, BLOCK_K)
            a = _load_rows(x, row, rows, k, HIDDEN)
            acc = dot(a, _load_term(terms, step // steps, expert, k, EXPERTS, HIDDEN), acc)
    target = logits + (row[:, None] * tl.num_programs(2) + split) * STRIDE + expert[None, :]
    tl.store(target, acc, (row < rows)[:, None] & (expert < EXPERTS)[None, :])


def router_logits(x: Tensor, weight: Tensor, counts: Tensor, tiles: RouterTiles) -> Tensor:
    """float32 [rows, slices, logits and padding], whose slices sum to the logits.

    `weight` is [terms, logits, hidden]. For several rows it also zeroes the lists' `counts`.
    """
    rows, (terms, outputs, hidden) = len(x), weight.shape
    if tiles.rows == 1:
        vector = Tiles(m=1, n=tiles.experts, k=tiles.depth, warps=tiles.warps)
        lines = weight.flatten(0, 1)
        product = multiply(vector, x, lines, None, Epilogue.NONE, torch.float32, None)
        return product.view(1, terms, outputs)

    stride = cdiv(outputs, 4) * 4  # keeps the rows of logits aligned
    splits, depth = cdiv(hidden, tiles.split), tiles.depth * 2 // x.element_size()
    logits = x.new_empty(rows, splits, stride, dtype=torch.float32)
    launch(
        _logits_kernel,
        (cdiv(rows, tiles.rows), cdiv(outputs, tiles.experts), splits),
        x=x,
        terms=weight,
        logits=logits,
        counts=counts,
        rows=rows,
        EXPERTS=outputs,
        STRIDE=stride,
        LISTS=len(counts),
        HIDDEN=hidden,
        TERMS=terms,
        SPLIT=tiles.split,
        BLOCK_M=tiles.rows,
        BLOCK_N=tiles.experts,
        BLOCK_K=depth,
        EARLY=bool(tiles.early) and tiles.split == depth,
        num_warps=tiles.warps,
        num_stages=tiles.stages,
    )
    return logits
