"""The sizes of batches: a step's own, those of the CUDA graphs, and the other replicas'."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from plait.constants import DRAFT_COUNTS, MOST_DRAFTING_ROWS
from plait.layers.distributed.ranks import Group
from plait.layers.kernels.attention.prefill_router import BLOCKS
from plait.layers.runtime import Runtime
from plait.model.model import Model
from plait.scheduler.policy.plan import Plan, SequenceSlice

DECODE_BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 80, 96, 112, 128, *range(160, 513, 32))

# A step needs a graph if Python takes longer to launch it than the GPU takes to run it.
ROW_BUCKETS = (32, 64, 128, 192, 256, 384, 512, 640, 768, 896, 1024)
MIXED_DECODES = (0, 16, 64, 256)
MIXED_EXTENDS = 4

# So do longer steps, unless the model is large. Each bucket is one more tile of a GEMM's rows.
LONG_ROW_BUCKETS = tuple(range(1152, 2049, 128))
LAUNCH_FLOPS = 8e11  # what an H100 multiplies while a slow CPU launches one block

# A chunk so long and so far into its prompt may use cuDNN, which a graph cannot.
LONG, DEEP = BLOCKS.least_fill * min(BLOCKS.queries), min(BLOCKS.keys)

# An engine that chooses its drafts tries long runs only in small batches, where rows are cheap.
LONG_DRAFTS_DECODES = 16
# Decode kernels are compiled for each of these numbers of tokens in a sequence, and for the most.
KERNEL_WIDTHS = (1, 4)


class BatchShape(NamedTuple):
    """A batch's size, padding included."""

    rows: int
    decodes: int
    extends: int
    width: int = 1  # the most tokens in a decode

    @classmethod
    def of(cls, decodes: Sequence[SequenceSlice], extends: Sequence[SequenceSlice]) -> BatchShape:
        rows = sum(decode.count for decode in decodes) + sum(extend.count for extend in extends)
        width = max((decode.count for decode in decodes), default=1)
        return cls(rows, len(decodes), len(extends), width)


class DPStepInfo(NamedTuple):
    """What one replica brings to a step that several take together, in data-parallel attention."""

    shape: BatchShape
    # It cannot run from a graph, so neither may the others: NCCL wants all ranks to launch alike.
    eager: bool
    busy: bool  # it will need another step

    @classmethod
    def of(cls, plan: Plan, busy: bool) -> DPStepInfo:
        eager = any(
            extend.request.embeds or extend.request.readout or extend.pictures
            for extend in plan.extends
        )
        return cls(BatchShape.of(plan.decodes, plan.extends), eager, busy)

    def exchange(self, dp: Group) -> list[DPStepInfo]:
        """Every replica's. Each must call this before every step, even when it is idle."""
        return [
            DPStepInfo(BatchShape(*shape), bool(eager), bool(busy))
            for *shape, eager, busy in dp.exchange((*self.shape, self.eager, self.busy))
        ]


def draft_counts(runtime: Runtime, decodes: int, max_num_seqs: int) -> tuple[int, ...]:
    """The numbers of drafts, in rising order, that a step of so many decodes may have."""
    if not runtime.chooses_drafts:
        return (runtime.decode_width - 1,)
    if runtime.ranks.dp.size > 1:  # one graph must hold every replica's decodes and drafts
        decodes = max_num_seqs
    width = runtime.decode_width if decodes <= LONG_DRAFTS_DECODES else KERNEL_WIDTHS[-1]
    width = min(width, max(MOST_DRAFTING_ROWS // max(decodes, 1), 1))
    return tuple(count for count in DRAFT_COUNTS if count < width)


def most_decode_rows(runtime: Runtime, max_num_seqs: int) -> int:
    """A bound on the rows of a step's decodes."""
    rows = max_num_seqs * runtime.decode_width
    if runtime.chooses_drafts:
        rows = max(LONG_DRAFTS_DECODES * runtime.decode_width, max_num_seqs * KERNEL_WIDTHS[-1])
        rows = max(min(rows, max_num_seqs * runtime.decode_width, MOST_DRAFTING_ROWS), max_num_seqs)
    return rows


def kernel_width(runtime: Runtime, width: int) -> int:
    """The `decode_width` of a batch whose longest decode has `width` tokens."""
    narrower = KERNEL_WIDTHS if runtime.chooses_drafts else ()
    return next((each for each in narrower if each >= width), runtime.decode_width)


def most_graph_rows(model: Model) -> int:
    """The rows of the longest step that is worth a graph. All ranks call this together."""
    ranks = model.runtime.ranks
    if ranks.dp.size > 1:  # each replica would have to know how deep the others' chunks are
        return ROW_BUCKETS[-1]

    block_flops = sum(block.mixer.cost().flops for block in model.blocks) / len(model.blocks)
    worthwhile = [rows for rows in LONG_ROW_BUCKETS if rows * block_flops < LAUNCH_FLOPS]
    (rows,) = ranks.lockstep.least(max(worthwhile, default=ROW_BUCKETS[-1]))
    return rows


def is_long_and_deep(shape: BatchShape, extends: Sequence[SequenceSlice]) -> bool:
    """Whether a step is better off without a graph, whose attention suits a prompt's start."""
    suits_cudnn = any(each.count >= LONG and each.num_computed >= DEEP for each in extends)
    return shape.rows > ROW_BUCKETS[-1] and suits_cudnn


def graph_shapes(
    runtime: Runtime, max_num_seqs: int, max_rows: int, graph_rows: int = ROW_BUCKETS[-1]
) -> list[BatchShape]:
    """The shapes that get a CUDA graph, in the order in which a step tries them.

    `max_rows` is the longest step, and `graph_rows` the longest that is worth a graph.
    """
    shapes = [
        BatchShape(decodes * (1 + drafts), decodes, extends=0, width=1 + drafts)
        for decodes in sorted({min(bucket, max_num_seqs) for bucket in DECODE_BUCKETS})
        for drafts in draft_counts(runtime, decodes, max_num_seqs)
    ]

    # Beside a prefill, the widest kernels serve every number of drafts.
    widths = {
        decodes: 1 + draft_counts(runtime, decodes, max_num_seqs)[-1] if decodes else 1
        for decodes in sorted({min(bucket, max_num_seqs) for bucket in MIXED_DECODES})
    }
    for rows in (*ROW_BUCKETS, *LONG_ROW_BUCKETS):
        is_last = rows >= min(max_rows, graph_rows)
        shapes += [
            BatchShape(rows, decodes, MIXED_EXTENDS, width)
            for decodes, width in widths.items()
            if decodes <= rows or is_last
        ]
        if is_last:
            break
    return shapes


def first_that_holds(shapes: Sequence[BatchShape], steps: list[BatchShape]) -> BatchShape | None:
    """The first of `shapes` to which every one of `steps` can be padded."""
    rows, decodes, extends, width = map(max, zip(*steps, strict=True))
    for shape in shapes:
        holds_sequences = shape.decodes >= decodes and shape.extends >= extends
        if holds_sequences and shape.rows >= rows and shape.width >= width:
            return shape
    return None
