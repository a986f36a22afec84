"""Chooses each row's experts, and lists the rows of each expert.

    s = sigmoid(x·Wᵀ)                       in float32
    chosen = the top_k of s + bias          a tie goes to the lower expert
    share = scale · s / Σ_chosen s          without the division unless `normalise`

With `softmax`, s is the softmax of all the logits, and the top_k of logits + bias are chosen.
With `shared`, the last logit is the gate of a shared expert. That has a list of its own after the
others, and is every row's last choice, with the share sigmoid(logit).

The first kernel makes the logits, in slices of the hidden size so that even one row occupies many
SMs. The second takes a row a program and joins each chosen expert's list with an integer atomic. So
the order within a list varies from run to run, but no result depends on it.

Every rank that holds experts chooses among all of them, alike, and lists the rows of its own.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from plait.integers import cdiv, power_of_2
from plait.layers.kernels.device_functions import chain, dot
from plait.layers.kernels.gemm.dense import Epilogue, Tiles, multiply
from plait.layers.kernels.launch import launch, tl, triton, uses_triton
from plait.layers.kernels.tuning.checked import checked
from plait.layers.kernels.tuning.tuner import Tuner


class Router(NamedTuple):
    """A layer's routing weights, and its rule for choosing."""

    terms: Tensor  # [terms, logits, hidden], from `split_weight`
    bias: Tensor  # float32 [experts]
    top_k: int
    scale: float
    normalise: bool
    first: int = 0  # of the experts that this rank holds
    softmax: bool = False
    shared: bool = False
    reports: bool = False  # whether its `Routes` have `by_row`


class Routes(NamedTuple):
    """For each expert, the list of the choices that fell on it.

    A choice is a row's pick of its k-th expert, numbered k * rows + row. Lists hold garbage past
    their count.
    """

    counts: Tensor  # int32 [experts]
    choices: Tensor  # int32 [experts, rows]
    shares: Tensor  # float32 [experts, rows]
    top_k: int  # the choices of a row, a shared expert among them
    ranks: int = 1  # how many hold experts, and so share the choices
    by_row: Tensor | None = None  # int32 [rows, router.top_k]: each real row's experts, best first

    def split_off_shared(self) -> tuple[Routes, Routes]:
        """The lists of the routed experts, and that of the shared one."""
        lists = self.counts, self.choices, self.shares
        counts, choices, shares = (part[:-1] for part in lists)
        routed = Routes(counts, choices, shares, top_k=self.top_k - 1, ranks=self.ranks)
        # Kernels are compiled for their pointers' alignment, which must not vary with the rows.
        aligned = len(counts) % 4 == 0
        counts, choices, shares = (part[-1:] if aligned else part[-1:].clone() for part in lists)
        return routed, Routes(counts, choices, shares, top_k=1)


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

_TAKEN = tl.constexpr(-0x7FFFFFFF)  # ranks below every expert that can still be chosen


def split_weight(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Terms in `dtype`, smallest first, that sum to the weight.

    Three bfloat16 terms hold all 24 bits of a float32, and their products with bfloat16 inputs are
    exact. So tensor cores give float32 logits many times faster than float32 arithmetic would. A
    weight that was stored in `dtype` needs only one.
    """
    if weight.is_meta:
        return weight.new_empty(1, *weight.shape, dtype=dtype)
    terms = [weight.to(dtype)]
    rest = weight.float() - terms[0]
    while len(terms) < 3 and (rest.abs() > 0).any():  # NaN needs no more terms
        terms.insert(0, rest.to(dtype))
        rest -= terms[0]
    return torch.stack(terms)


def _empty_routes(router: Router, counts: Tensor, rows: int) -> Routes:
    lists, experts = counts.shape[0], router.bias.shape[0]
    return Routes(
        counts=counts,
        choices=counts.new_empty(lists, rows),
        shares=router.bias.new_empty(lists, rows),
        top_k=router.top_k + router.shared,
        ranks=experts // (lists - router.shared),
        by_row=counts.new_empty(rows, router.top_k) if router.reports else None,
    )


def _logits_ref(x: Tensor, router: Router) -> Tensor:
    return x.float() @ router.terms.float().sum(0).T


def _scores_ref(logits: Tensor, router: Router) -> Tensor:
    """What the routed experts are ranked by, before the bias."""
    logits = logits[:, : len(router.bias)]
    return logits if router.softmax else logits.sigmoid()


def route_ref(x: Tensor, router: Router, real_rows: Tensor, counts: Tensor) -> Routes:
    rows, held = len(x), len(counts) - router.shared
    is_real = torch.arange(rows // len(real_rows)) < real_rows.cpu()[:, None]
    real = is_real.flatten().nonzero()[:, 0].to(x.device)
    logits = _logits_ref(x[real], router)
    scores = _scores_ref(logits, router)
    chosen = (scores + router.bias).argsort(descending=True, stable=True)[:, : router.top_k]
    shares = scores.gather(1, chosen)
    if router.softmax:
        shares = shares.softmax(1) if router.normalise else scores.softmax(1).gather(1, chosen)
    elif router.normalise:
        shares = shares / (shares.sum(1, keepdim=True) + 1e-20)

    expert, order = (chosen.flatten() - router.first).sort(stable=True)
    own = (expert >= 0) & (expert < held)
    expert, order = expert[own], order[own]
    counts.copy_(expert.bincount(minlength=len(counts)))
    place = torch.arange(len(order), device=x.device) - (counts.cumsum(0) - counts)[expert]
    routes = _empty_routes(router, counts, rows)
    choices = order % router.top_k * rows + real[order // router.top_k]
    routes.choices[expert, place] = choices.int()
    routes.shares[expert, place] = shares.flatten()[order] * router.scale
    if routes.by_row is not None:
        routes.by_row[real] = chosen.int()
    if router.shared:
        counts[held] = len(real)
        routes.choices[held, : len(real)] = router.top_k * rows + real
        routes.shares[held, : len(real)] = logits[:, -1].sigmoid()
    return routes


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


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["real_rows"])
def _choose_kernel(
    logits: tl.tensor,
    bias: tl.tensor,
    real_rows: tl.tensor,
    counts: tl.tensor,
    choices: tl.tensor,
    shares: tl.tensor,
    by_row: tl.tensor,
    rows: int,
    scale: float,
    EXPERTS: tl.constexpr,
    STRIDE: tl.constexpr,
    FIRST: tl.constexpr,
    HELD: tl.constexpr,
    REPLICAS: tl.constexpr,
    SPLITS: tl.constexpr,
    TOP_K: tl.constexpr,
    NORMALISE: tl.constexpr,
    SOFTMAX: tl.constexpr,
    SHARED: tl.constexpr,
    ALONE: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A row that is ALONE in its step writes every count itself, and needs no atomic."""
    row = tl.program_id(0)
    expert = tl.arange(0, BLOCK)
    exists = expert < EXPERTS
    offset = tl.load(bias + expert, exists, 0.0)
    replica = row // (rows // REPLICAS) if REPLICAS > 1 else 0
    real = replica * (rows // REPLICAS) + tl.load(real_rows + replica)
    chain(PDL)
    if row >= real:
        if ALONE:
            tl.store(counts + expert, 0, expert < HELD)
            if SHARED:
                tl.store(counts + HELD, 0)
        return

    logits += row.to(tl.int64) * SPLITS * STRIDE
    logit, gate = tl.zeros((BLOCK,), tl.float32), 0.0
    for split in tl.static_range(SPLITS):
        logit += tl.load(logits + split * STRIDE + expert, exists, 0.0)
        if SHARED:
            gate += tl.load(logits + split * STRIDE + EXPERTS)
    if SHARED:  # every real row is in this list, so its place follows from its number
        earlier, total = row - replica * (rows // REPLICAS), 0
        for other in tl.static_range(REPLICAS):
            earlier += tl.where(other < replica, tl.load(real_rows + other), 0)
            total += tl.load(real_rows + other)
        tl.store(counts + HELD, total, earlier == 0)
        tl.store(choices + HELD * rows + earlier, TOP_K * rows + row)
        tl.store(shares + HELD * rows + earlier, tl.sigmoid(gate))

    score = logit if SOFTMAX else tl.sigmoid(logit)
    key = score + offset
    # Even a row of NaN takes TOP_K experts, so the lists stay in bounds.
    key = tl.where(key > -1e30, key, -1e30)
    # As integers in the same order, since a warp finds their maximum in one instruction.
    bits = key.to(tl.int32, bitcast=True)
    order = tl.where(exists, bits ^ (bits >> 31 & 0x7FFFFFFF), _TAKEN)
    rank = tl.full((BLOCK,), -1, tl.int32)
    for turn in range(TOP_K):
        best = expert == tl.min(tl.where(order == tl.max(order), expert, BLOCK))
        rank = tl.where(best, turn, rank)
        order = tl.where(best, _TAKEN, order)

    chosen = rank >= 0
    if by_row is not None:
        tl.store(by_row + row * TOP_K + rank, expert, chosen)
    if SOFTMAX:
        score = tl.exp(score - tl.max(tl.where(chosen, score, float("-inf"))))
    if NORMALISE or SOFTMAX:
        score /= tl.sum(tl.where(chosen if NORMALISE else exists, score, 0.0)) + 1e-20
    expert -= FIRST
    held = (expert >= 0) & (expert < HELD)
    chosen &= held
    place = expert.to(tl.int64) * rows
    if ALONE:
        tl.store(counts + expert, chosen.to(tl.int32), held)
    else:
        place += tl.atomic_add(counts + expert, 1, chosen, sem="relaxed")
    tl.store(choices + place, rank * rows + row, chosen)
    tl.store(shares + place, score * scale, chosen)


def _logits(x: Tensor, router: Router, counts: Tensor, tiles: RouterTiles) -> Tensor:
    """float32 [rows, slices, logits and padding], whose slices sum to the logits."""
    rows, (terms, outputs, hidden) = len(x), router.terms.shape
    if tiles.rows == 1:
        vector = Tiles(m=1, n=tiles.experts, k=tiles.depth, warps=tiles.warps)
        lines = router.terms.flatten(0, 1)
        product = multiply(vector, x, lines, None, Epilogue.NONE, torch.float32, None)
        return product.view(1, terms, outputs)

    stride = cdiv(outputs, 4) * 4  # keeps the rows of logits aligned
    splits, depth = cdiv(hidden, tiles.split), tiles.depth * 2 // x.element_size()
    logits = router.bias.new_empty(rows, splits, stride)
    launch(
        _logits_kernel,
        (cdiv(rows, tiles.rows), cdiv(outputs, tiles.experts), splits),
        x=x,
        terms=router.terms,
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


def _clear_choices(routes: Routes, x: Tensor, router: Router) -> tuple[Tensor, Tensor]:
    """Each row's shares by expert, and how many choices are listed twice or not reported.

    Lists have no fixed order, and a row is left out if rounding could decide its last choice.
    """
    held, rows = routes.choices.shape
    expert, place = (torch.arange(rows, device=x.device) < routes.counts[:, None]).nonzero().T
    choices = routes.choices[expert, place].long()
    shares = routes.shares.new_zeros(rows, held)
    shares.index_put_((choices % rows, expert), routes.shares[expert, place], accumulate=True)
    if router.top_k < len(router.bias):
        keys = (
            (_scores_ref(_logits_ref(x, router), router) + router.bias)
            .topk(router.top_k + 1)
            .values
        )
        shares[keys[:, -2] - keys[:, -1] < 2e-4 + 2e-5 * keys[:, -1].abs()] = 0
    faults = len(choices) - len(choices.unique())
    if routes.by_row is not None:
        routed = choices < router.top_k * rows
        reported = routes.by_row[choices[routed] % rows, choices[routed] // rows]
        faults += int((reported != expert[routed] + router.first).sum())
    return shares, choices.new_tensor([faults])


@checked(route_ref, noise=("x",), view=_clear_choices)
def route(x: Tensor, router: Router, real_rows: Tensor, counts: Tensor, tuner: Tuner) -> Routes:
    """Overwrites `counts` (int32), which has an entry for each list.

    Each replica has an equal part of x, whose `real_rows` come first.
    """
    if not uses_triton(x):
        return route_ref(x, router, real_rows, counts)
    assert x.is_contiguous() and x.dtype == router.terms.dtype
    rows, experts, lists = len(x), router.bias.shape[0], counts.shape[0]
    routes = _empty_routes(router, counts, rows)

    def attempt(tiles: RouterTiles) -> Routes:
        logits = _logits(x, router, counts, tiles)
        launch(
            _choose_kernel,
            (rows,),
            logits=logits,
            bias=router.bias,
            real_rows=real_rows,
            counts=counts,
            choices=routes.choices,
            shares=routes.shares,
            by_row=routes.by_row,
            rows=rows,
            scale=router.scale,
            EXPERTS=experts,
            STRIDE=logits.shape[2],
            FIRST=router.first,
            HELD=lists - router.shared,
            REPLICAS=real_rows.shape[0],
            SPLITS=logits.shape[1],
            TOP_K=router.top_k,
            NORMALISE=router.normalise,
            SOFTMAX=router.softmax,
            SHARED=router.shared,
            ALONE=tiles.rows == 1,
            BLOCK=max(power_of_2(experts), 32),
            num_warps=1,
        )
        return routes

    # Ranks tune separately, and if they summed in different orders they could disagree on a tie.
    candidates: tuple[RouterTiles, ...] = MANY_ROWS if routes.ranks == 1 else ANY_ROWS
    if tuner.deterministic:
        candidates = ANY_ROWS
    elif rows == 1:
        candidates = ONE_ROW
    elif rows <= 256:
        candidates = FEWEST_ROWS if rows <= 128 else FEW_ROWS
    return tuner.run("route", tuple(router.terms.shape[1:]), power_of_2(rows), candidates, attempt)
