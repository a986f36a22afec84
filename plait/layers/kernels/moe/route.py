"""Chooses each row's experts, and lists the rows of each expert.

    s = sigmoid(x·Wᵀ)                       in float32
    chosen = the top_k of s + bias          a tie goes to the lower expert
    share = scale · s / Σ_chosen s          without the division unless `normalise`

With `softmax`, s is the softmax of all the logits, and the top_k of logits + bias are chosen.
With `shared`, the last logit is the gate of a shared expert. That has a list of its own after the
others, and is every row's last choice, with the share sigmoid(logit).

router_logits.py makes the logits. The kernel here takes a row a program, and joins each chosen
expert's list with an integer atomic. So the order within a list varies from run to run, but no
result depends on it.

Every rank that holds experts chooses among all of them, alike, and lists the rows of its own.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from plait.integers import power_of_2
from plait.layers.kernels.device_functions import chain
from plait.layers.kernels.launch import launch, tl, triton, uses_triton
from plait.layers.kernels.moe.router_logits import (
    ANY_ROWS,
    FEW_ROWS,
    FEWEST_ROWS,
    MANY_ROWS,
    ONE_ROW,
    RouterTiles,
    router_logits,
)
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
        logits = router_logits(x, router.terms, counts, tiles)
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
