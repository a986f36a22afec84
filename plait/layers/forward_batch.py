"""ForwardBatch: everything that a layer may know about a step.

Rows are tokens: first those of the decoding sequences, then those of the extending (prefilling)
ones, then padding. A pad row is zero on entering a mixer, writes no state or KV and reaches no
expert. A pad sequence has no rows.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor

from plait.constants import MAX_SNAPSHOTS

if TYPE_CHECKING:
    from plait.layers.distributed.context_parallel import RowSplit


class ForwardMode(enum.Enum):
    """The kinds of sequence that a batch has. Pad sequences count, so a graph's mode is fixed."""

    DECODE = enum.auto()
    EXTEND = enum.auto()
    MIXED = enum.auto()
    IDLE = enum.auto()

    @property
    def has_extends(self) -> bool:
        return self in (ForwardMode.EXTEND, ForwardMode.MIXED)


class SequenceMeta(NamedTuple):
    """The record of one sequence in a step: a line of the table that kernels read.

    A prefill's save points follow it on that line, as (position, slot) pairs in order. The
    line's last word is what pictures have shifted its positions by.
    """

    row: int  # its first row
    tokens: int = 0  # its rows; 0 for a pad sequence
    cached: int = 0  # its tokens before this step; 0 selects the empty state
    folded: int = 0  # the position of its checkpoint; the tail holds positions folded to cached - 1
    slot: int = 0  # where its state is written
    source: int = 0  # where its state is read: `slot`, or a snapshot when a prefill resumes
    pages: int = 0  # where its pages start in `ForwardBatch.pages`
    req_index: int = 0  # its line in the request table
    split: int = 0  # decode attention: the first of its KV splits, runs of pages read side by side
    splits: int = 0  # and their number
    stops: int = 0  # prefill: the number of its save points: its snapshots, and last `slot`


# The words of a line: a record, its save points and its shift, rounded up to 16-byte units.
RECORD_WIDTH = (len(SequenceMeta._fields) + 2 * (MAX_SNAPSHOTS + 1) + 1 + 3) // 4 * 4


@dataclass(frozen=True)
class Sequences:
    """The decoding or the extending sequences of a step, as a table on the device."""

    table: Tensor  # int32 [sequences, RECORD_WIDTH]

    def __len__(self) -> int:
        return self.table.shape[0]

    @cached_property
    def real(self) -> list[tuple[SequenceMeta, list[tuple[int, int]]]]:
        """Each real sequence and its save points.

        This waits for the device, so it is for references only.
        """
        found = []
        fields = len(SequenceMeta._fields)
        for line in self.table.tolist():
            record = SequenceMeta(*line[:fields])
            if record.tokens:
                pairs = line[fields : fields + 2 * record.stops]
                found.append((record, list(zip(pairs[::2], pairs[1::2], strict=True))))
        return found

    @cached_property
    def columns(self) -> dict[str, Tensor]:
        """The fields of the real sequences, each int64 [sequences, 1].

        For references only, likewise.
        """
        table = self.table[self.table[:, SequenceMeta._fields.index("tokens")] > 0].long()
        return {name: table[:, index, None] for index, name in enumerate(SequenceMeta._fields)}


class InputEmbeds(NamedTuple):
    """Rows that take the place of tokens: prompt embeddings, and encoded pictures."""

    rows: Tensor  # int64 [n]
    values: Tensor  # [n, hidden], in the model's dtype
    # int32 [real rows, 3], if some are a picture's: how its three positions differ from a row's.
    offsets: Tensor | None = None


@dataclass(frozen=True)
class ForwardBatch:
    """One step's tokens and sequences, as the model and its mixers see them.

    Tensors are int32 and on the device. A CUDA graph freezes their shapes and the plain integers.
    """

    tokens: Tensor  # [rows]
    positions: Tensor  # [rows] for RoPE: after a picture, less than the index in the sequence
    kv_locations: Tensor  # [rows] page * PAGE + offset of each row's KV; -1 for a pad row
    real_rows: Tensor  # [1]
    dp_rows: Tensor  # [replicas] the real rows of each replica that steps with this one
    decodes: Sequences
    extends: Sequences
    pages: Tensor  # the pages of every sequence, end to end
    decode_width: int  # at least the most new tokens in a decoding sequence
    longest_extend: int  # the most new tokens in an extending sequence
    longest_context: int  # the most tokens, old and new, in an extending sequence
    kv_splits: int  # at least the sum of the decodes' splits
    # The real extends' records on the host. Empty if the batch is padded, as for a graph.
    host_extends: tuple[SequenceMeta, ...] = ()
    input_embeds: InputEmbeds | None = None  # in place of their tokens' embeddings
    spatial_positions: Tensor | None = None  # [rows, 3], if some rows are a picture's
    split: RowSplit | None = None  # if context-parallel ranks share these rows

    @property
    def rows(self) -> int:
        return self.tokens.shape[0]

    @property
    def rope_positions(self) -> Tensor:
        return self.positions if self.spatial_positions is None else self.spatial_positions

    @property
    def mode(self) -> ForwardMode:
        if self.extends:
            return ForwardMode.MIXED if self.decodes else ForwardMode.EXTEND
        return ForwardMode.DECODE if self.decodes else ForwardMode.IDLE


class LogitsRows(NamedTuple):
    """The rows of a step whose hidden states are needed."""

    rows: Tensor  # int32 [n]
    # Of those alone, for layers that treat each row alone: its sequences are still the step's.
    batch: ForwardBatch
    # Every row of the step, but of its prefills only those that have one of these rows.
    attending: ForwardBatch
