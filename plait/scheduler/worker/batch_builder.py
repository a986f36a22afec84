"""Turns a step's slices into a ForwardBatch, with one copy to the device and one kernel.

The copy is one run of int32:

    real rows | each replica's real rows | the decodes' records | the extends' records | pages

The kernel (layers/kernels/prepare_batch.py) then fills in what only the device knows.
"""

from __future__ import annotations

import itertools
import struct
from array import array
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace

import torch

from plait.constants import PAGE
from plait.integers import cdiv, power_of_2
from plait.layers.forward_batch import (
    RECORD_WIDTH,
    ForwardBatch,
    InputEmbeds,
    LogitsRows,
    SequenceMeta,
    Sequences,
)
from plait.layers.kernels.prepare_batch import gather
from plait.layers.runtime import Runtime
from plait.scheduler.policy.plan import SequenceSlice
from plait.scheduler.worker.kv_splits import plan_kv_splits
from plait.scheduler.worker.request_table import RequestTable
from plait.scheduler.worker.shapes import BatchShape, kernel_width
from plait.scheduler.worker.transfer import upload

_FIELDS = len(SequenceMeta._fields)
_SAVE_POINT_BYTES = 4 * (RECORD_WIDTH - _FIELDS - 1)
_RECORD = struct.Struct(f"{_FIELDS}i{_SAVE_POINT_BYTES}xi")
"""A line of the table with no save points: a `SequenceMeta`, zeros, and last the shift."""


class BatchBuilder:
    """Builds each step's ForwardBatch from the slices of the requests in `requests`.

    Batches are views of buffers that never move, as CUDA graphs require, so each is valid until the
    next is built.
    """

    def __init__(self, runtime: Runtime, max_num_seqs: int, max_rows: int) -> None:
        self.requests = RequestTable(runtime, max_num_seqs)
        self._runtime = runtime
        self.width = runtime.decode_width
        self.fixed_splits = runtime.deterministic
        self._replicas = runtime.ranks.dp.size
        self._header = cdiv(1 + self._replicas, 4) * 4  # whole 16-byte units

        rows = power_of_2(max(max_rows, max_num_seqs * self.width, 32))
        records = 2 * max_num_seqs + 128  # with room for a graph's pad sequences
        pages = max_num_seqs * (cdiv(runtime.max_model_len + self.width, PAGE) + 1)
        zeros = self.requests.seq_lens.new_zeros
        self._per_row = zeros(3, rows)  # tokens, positions and KV locations
        self.tokens = self._per_row[0]  # every batch's are the first of these
        self.uploaded = zeros(self._header + records * RECORD_WIDTH + pages)
        self._real_rows = self.uploaded[:1]
        self._dp_rows = self.uploaded[1 : 1 + self._replicas]

    def build(
        self,
        decodes: Sequence[SequenceSlice],
        extends: Sequence[SequenceSlice],
        padded: BatchShape | None = None,
        dp_rows: Sequence[int] = (),
        input_embeds: InputEmbeds | None = None,
    ) -> ForwardBatch:
        """The batch of these slices, in order.

        With `padded` it has that shape, and its plain integers depend on nothing else. `dp_rows`
        are the real rows of each replica under data-parallel attention, where all pad to the most.
        """
        shape = padded or BatchShape.of(decodes, extends)
        if dp_rows and not padded:
            shape = shape._replace(rows=max(dp_rows))

        records = _Records()
        kv_splits = records.add_decodes(decodes, shape.decodes, self.fixed_splits)
        records.add_extends(extends, shape.extends)
        table, pages = self._copy_to_device(records, dp_rows)

        if padded:
            longest_extend = longest_context = shape.rows
        else:
            longest_extend = max((each.count for each in extends), default=0)
            longest_context = max((each.num_computed + each.count for each in extends), default=0)

        tokens, positions, kv_locations = self._per_row[:, : shape.rows]
        batch = ForwardBatch(
            tokens=tokens,
            positions=positions,
            kv_locations=kv_locations,
            real_rows=self._real_rows,
            dp_rows=self._dp_rows,
            decodes=Sequences(table[: shape.decodes]),
            extends=Sequences(table[shape.decodes :]),
            pages=pages,
            decode_width=kernel_width(self._runtime, shape.width),
            longest_extend=longest_extend,
            longest_context=longest_context,
            kv_splits=kv_splits,
            host_extends=() if padded else tuple(records.extends),
            input_embeds=input_embeds,
        )
        requests = self.requests
        gather(batch, table, requests.token_ids, requests.seq_lens, requests.checkpoint_positions)
        return _with_spatial_positions(batch)

    def logits_rows(self, batch: ForwardBatch, rows: Sequence[int]) -> LogitsRows:
        """Some real rows of the batch that was built last."""
        # The count is copied rather than filled in, since kernels read it before they wait for
        # their predecessors. It comes first so that it is aligned as in `build`, and nothing
        # recompiles.
        words = upload(array("i", (len(rows), *rows)), self.uploaded.device)
        count, index = words[:1], words[1:]
        tokens, positions, kv_locations = self._per_row.index_select(1, index)
        selected = replace(
            batch,
            tokens=tokens,
            positions=positions,
            kv_locations=kv_locations,
            real_rows=count,
            dp_rows=count,
        )
        return LogitsRows(index, selected, _with_prefills_of(batch, rows))

    def _copy_to_device(
        self, records: _Records, dp_rows: Sequence[int]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the table of records and the pages, on the device."""
        words = array("i", [records.rows, *(dp_rows or [records.rows] * self._replicas)])
        words.extend([0] * (self._header - len(words)))
        words.frombytes(records.table)
        table_end = len(words)

        host = torch.frombuffer(words + records.pages, dtype=torch.int32)
        if self.uploaded.is_cuda:
            host = host.pin_memory()
        self.uploaded[: len(host)].copy_(host, non_blocking=True)
        table = self.uploaded[self._header : table_end].view(-1, RECORD_WIDTH)
        return table, self.uploaded[table_end:]


def _with_prefills_of(batch: ForwardBatch, rows: Sequence[int]) -> ForwardBatch:
    """The batch with only the prefills that have one of `rows`. A padded batch stays whole."""
    records = batch.host_extends
    kept = [
        index
        for index, record in enumerate(records)
        if bisect_left(rows, record.row) < bisect_left(rows, record.row + record.tokens)
    ]
    if len(kept) == len(records):
        return batch
    table = batch.extends.table
    table = table.index_select(0, upload(array("i", kept), table.device)) if kept else table[:0]
    return replace(batch, extends=Sequences(table), host_extends=tuple(records[i] for i in kept))


def _with_spatial_positions(batch: ForwardBatch) -> ForwardBatch:
    """The batch with three positions for each row, if some of its rows are a picture's."""
    embeds = batch.input_embeds
    if embeds is None or embeds.offsets is None:
        return batch
    spatial = batch.positions[:, None].repeat(1, 3)
    spatial[: len(embeds.offsets)] += embeds.offsets
    return replace(batch, spatial_positions=spatial)


class _Records:
    """A step's table of `SequenceMeta` and its list of pages, while the host writes them."""

    def __init__(self) -> None:
        self.table = bytearray()
        self.pages = array("i")
        self.rows = 0
        self.extends: list[SequenceMeta] = []  # the real ones

    def add_decodes(self, decodes: Sequence[SequenceSlice], padded: int, fixed_splits: bool) -> int:
        """Adds `padded` records in all. Returns the batch's `kv_splits`."""
        page_counts = [(each.num_computed + each.count + PAGE - 1) // PAGE for each in decodes]
        split_counts, kv_splits = plan_kv_splits(page_counts, padded, fixed_splits)

        first_split = 0
        for decode, pages, splits in zip(decodes, page_counts, split_counts, strict=True):
            record = SequenceMeta(  # the device fills in `cached` and `folded`
                row=self.rows,
                tokens=decode.count,
                slot=decode.slot,
                source=decode.slot,
                pages=len(self.pages),
                req_index=decode.req_index,
                split=first_split,
                splits=splits,
            )
            self.table += _RECORD.pack(*record, decode.shift)
            self.pages += decode.pages[:pages]
            self.rows += decode.count
            first_split += splits

        pad = SequenceMeta(row=self.rows, split=kv_splits)
        self.table += _RECORD.pack(*pad, 0) * (padded - len(decodes))
        return kv_splits

    def add_extends(self, extends: Sequence[SequenceSlice], padded: int) -> None:
        """Adds `padded` records in all, each real one followed by its save points."""
        for extend in extends:
            end = extend.num_computed + extend.count
            save_points = [*sorted(extend.snapshots), (end, extend.slot)]
            record = SequenceMeta(
                row=self.rows,
                tokens=extend.count,
                cached=extend.num_computed,
                folded=extend.num_computed,
                slot=extend.slot,
                source=extend.slot if extend.source < 0 else extend.source,
                pages=len(self.pages),
                req_index=extend.req_index,
                stops=len(save_points),
            )
            self.extends.append(record)
            words = array("i", [*record, *itertools.chain.from_iterable(save_points)])
            words.extend([0] * (RECORD_WIDTH - 1 - len(words)) + [extend.shift])
            self.table += words.tobytes()
            self.pages += extend.pages[: cdiv(end, PAGE)]
            self.rows += extend.count

        pad = SequenceMeta(row=self.rows)
        self.table += _RECORD.pack(*pad, 0) * (padded - len(extends))
