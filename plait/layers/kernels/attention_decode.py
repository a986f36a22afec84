"""Decode attention over the paged cache (see paged_kv.py), with each sequence's pages shared out among programs.

The number of splits is in the sequence's record, so one CUDA graph serves every mix of context lengths. A program
takes one split of one KV head, for all its query heads and drafts at once; a second kernel merges the splits.
"""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from plait.layers.forward_batch import ForwardBatch, Record
from plait.layers.kernels.launch import cdiv, chain, launch, power_of_2, tl, triton, uses_triton
from plait.layers.kernels.paged_kv import LOG2_E, attend, nothing_attended, read_kv
from plait.layers.kernels.records import CACHED, PAGES, RECORD, ROW, SPLIT, SPLITS, TOKENS, find_tile
from plait.layers.tuner import Tuner
from plait.sizes import PAGE


class SplitConfig(NamedTuple):
    warps: int
    stages: int


CANDIDATES = (SplitConfig(4, 2), SplitConfig(4, 5), SplitConfig(4, 1))


def decode_attention_twin(q: Tensor, cache: Tensor, scale: float, out: Tensor, batch: ForwardBatch) -> None:
    alike: dict[tuple[int, int], list[Record]] = defaultdict(list)  # within a group, padding at most doubles the work
    for r, _ in batch.decodes.real:
        alike[r.tokens, power_of_2(cdiv(r.cached + r.tokens, PAGE))].append(r)
    for (tokens, _), records in alike.items():
        length = max(r.cached for r in records) + tokens
        fields = torch.tensor([(r.row, r.cached, r.pages) for r in records], device=q.device)
        row, cached, start = fields[:, :, None].unbind(1)
        position = torch.arange(length, device=q.device)
        pages = batch.pages[start + torch.minimum(position[::PAGE], cached + tokens - 1) // PAGE]
        kv = read_kv(cache, pages)[:, :, :, :length]
        visible = None
        if tokens > 1 or len(records) > 1:
            visible = (position <= (cached + position[:tokens])[..., None])[:, None]
            kv.permute(1, 3, 0, 2, 4)[~visible[:, 0, -1]] = 0  # the rest of a page is garbage, perhaps NaN
        rows = row + position[:tokens]
        attended = F.scaled_dot_product_attention(
            q[rows].transpose(1, 2), kv[0], kv[1], attn_mask=visible, scale=scale, enable_gqa=True
        )
        out[rows] = attended.transpose(1, 2)


@triton.jit(do_not_specialize=["sequences"])
def _split(
    q, cache, values, weights, table, pages, sequences, q_stride, page_stride, scale,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr, WIDTH: tl.constexpr,
    BLOCK_Q: tl.constexpr, BLOCK_D: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    group: tl.constexpr = HEADS // KV_HEADS
    kv_head, item = tl.program_id(0), tl.program_id(1)
    s, split = find_tile(table, sequences, item, SPLIT, 1, 0)
    record = table + s * RECORD
    row, tokens, cached = tl.load(record + ROW).to(tl.int64), tl.load(record + TOKENS), tl.load(record + CACHED)
    splits = tl.load(record + SPLITS)
    pages += tl.load(record + PAGES)
    chain(PDL)
    if split >= splits:
        return
    token, head = tl.arange(0, BLOCK_Q) // group, kv_head * group + tl.arange(0, BLOCK_Q) % group
    d = tl.arange(0, BLOCK_D)[None, :]
    mask = (token[:, None] < tokens) & (d < SIZE)
    query = tl.load(q + ((row + token) * q_stride + head * SIZE)[:, None] + d, mask=mask, other=0)
    count = tl.cdiv(cached + tokens, PAGE)
    acc, peak, total = attend(
        query, cached + token, nothing_attended(BLOCK_Q, BLOCK_D), cache + kv_head * PAGE * SIZE, pages,
        count * split // splits, count * (split + 1) // splits, cached + tokens, page_stride, scale,
        KV_HEADS, SIZE, PAGE, True,
    )  # fmt: skip
    at = (item.to(tl.int64) * WIDTH + token) * HEADS + head
    tl.store(values + at[:, None] * SIZE + d, acc, mask=mask)
    tl.store(weights + 2 * at, peak, mask=token < tokens)
    tl.store(weights + 2 * at + 1, total, mask=token < tokens)


@triton.jit
def _merge(
    values, weights, out, table,
    HEADS: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr, BLOCK_S: tl.constexpr, BLOCK_D: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    query = tl.program_id(0)  # token·HEADS + head
    record = table + tl.program_id(1) * RECORD
    row, tokens = tl.load(record + ROW).to(tl.int64), tl.load(record + TOKENS)
    first, splits = tl.load(record + SPLIT).to(tl.int64), tl.load(record + SPLITS)
    chain(PDL)
    if query // HEADS >= tokens:
        return
    d = tl.arange(0, BLOCK_D)
    acc, peak, total = tl.zeros([BLOCK_D], tl.float32), -1e30, 0.0
    for start in range(0, splits, BLOCK_S):
        split = start + tl.arange(0, BLOCK_S)
        at, live = (first + split) * (WIDTH * HEADS) + query, split < splits
        peaks = tl.load(weights + 2 * at, mask=live, other=-1e30)
        totals = tl.load(weights + 2 * at + 1, mask=live, other=0)
        parts = tl.load(values + at[:, None] * SIZE + d[None, :], mask=live[:, None] & (d[None, :] < SIZE), other=0)
        highest = tl.maximum(peak, tl.max(peaks))
        shares, shrink = tl.exp2(peaks - highest), tl.exp2(peak - highest)
        acc = acc * shrink + tl.sum(shares[:, None] * parts, 0)
        total = total * shrink + tl.sum(shares * totals)
        peak = highest
    tl.store(out + (row * HEADS + query) * SIZE + d, acc / total, mask=d < SIZE)


def decode_attention(q: Tensor, cache: Tensor, scale: float, out: Tensor, batch: ForwardBatch, tuner: Tuner) -> None:
    """Fills the decoding sequences' rows of `out`. q and out are [rows, heads, head_size]."""
    if not uses_triton(q):
        decode_attention_twin(q, cache, scale, out, batch)
        return
    _, heads, size = q.shape
    table, kv_heads, width = batch.decodes.table, cache.shape[2], batch.decode_width
    values = q.new_empty(batch.kv_splits, width, heads, size, dtype=torch.float32)
    weights = values.new_empty(batch.kv_splits, width, heads, 2)
    sizes = {"HEADS": heads, "SIZE": size, "WIDTH": width, "BLOCK_D": max(power_of_2(size), 16)}

    def attempt(config: SplitConfig) -> None:
        launch(
            _split, (kv_heads, batch.kv_splits), q, cache, values, weights, table, batch.pages, len(table),
            q.stride(0), cache.stride(0), scale * LOG2_E, **sizes, KV_HEADS=kv_heads, PAGE=PAGE,
            BLOCK_Q=max(power_of_2(width * heads // kv_heads), 16), num_warps=config.warps, num_stages=config.stages,
        )  # fmt: skip

    tuner.run(
        "decode_attention", (heads, kv_heads, size, q.itemsize, width), power_of_2(len(table)), CANDIDATES, attempt
    )
    launch(_merge, (width * heads, len(table)), values, weights, out, table, **sizes, BLOCK_S=16, num_warps=1)
