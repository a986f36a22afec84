"""Compiles, checks and tunes every kernel that serving can launch."""

from __future__ import annotations

import hashlib
import logging
import time
from array import array
from collections.abc import Iterator

import torch

from plait.constants import FOLD, PAGE
from plait.errors import PlaitError
from plait.integers import cdiv
from plait.layers.forward_batch import InputEmbeds
from plait.layers.kernels.compilation import compile_only
from plait.model.arena import Arena, Layout
from plait.model.model import Model
from plait.scheduler.policy.plan import SequenceSlice
from plait.scheduler.worker.batch_builder import BatchBuilder
from plait.scheduler.worker.cublas_warmup import gemms_of, load_kernels
from plait.scheduler.worker.drafter import make_drafter
from plait.scheduler.worker.kernel_check import KernelCheck
from plait.scheduler.worker.shapes import ROW_BUCKETS, draft_counts, kernel_width, most_decode_rows

log = logging.getLogger(__name__)

CONTEXT = 1024  # of a decoding sequence, and the most new tokens with which a long context is tuned
# Fewer decodes are tuned at longer contexts. A KV split of one page would not show what a launch
# gains by loading ahead, which can halve the time of a long one.
FEW_DECODES = 32
SCRATCH_BLOCKS = 64


class WarmUp:
    """The steps that a model takes on a GPU before it serves.

    They run before the pool exists, in a small arena whose slots and pages their sequences share.
    """

    def __init__(
        self, model: Model, layout: Layout, builder: BatchBuilder, max_rows: int, free_bytes: int
    ) -> None:
        self.model = model
        self.builder = builder
        self.drafter = make_drafter(model, builder)
        self.max_rows = max_rows
        blocks = max(SCRATCH_BLOCKS, (1 << 29) // layout.block_bytes)  # well beyond the L2 cache
        self.slots = max(min(blocks, free_bytes // 4 // layout.block_bytes) // 2, 1)
        self.pages = range(
            self.slots * layout.pages_per_block, 2 * self.slots * layout.pages_per_block
        )
        self.arena = Arena(layout, 2 * self.slots, model.runtime.device)
        self.arena.blocks.zero_()
        builder.requests.token_ids.random_(model.vocab_size)

        decode_rows = most_decode_rows(model.runtime, len(builder.requests))
        self.logit_rows = max(decode_rows, 256)
        # Context-parallel ranks share out the check's rows, but not those of a step of decodes.
        rows = max(max_rows, decode_rows * model.runtime.ranks.cp.size, ROW_BUCKETS[0])
        self.check = KernelCheck(model, rows, self.logit_rows, len(builder.requests))

    def run(self) -> int:
        """Returns the most bytes of activations that a step needs."""
        try:
            self._tune()
            self._load_cublas_kernels()
            activations = self._activations()
            return activations + self._probe_long_prefills()
        except torch.OutOfMemoryError:
            raise PlaitError(
                f"the GPU has no room beside the weights for a step of {self.max_rows} tokens or "
                f"{len(self.builder.requests)} requests: lower --max-num-batched-tokens or "
                "--max-num-seqs"
            ) from None

    def _tune(self) -> None:
        tuner, lockstep = self.model.runtime.tuner, self.model.runtime.ranks.lockstep
        self._compile_and_check()
        for step in self.steps():
            lockstep.barrier()  # ranks tune at their own pace, and a kernel's wait is bounded
            with tuner.measuring():
                self.forward(*step)
        # A kernel's choice can change what its successor is given.
        if not lockstep.least(not tuner.measured)[0]:
            self._compile_and_check()
        lockstep.barrier()

    def _compile_and_check(self) -> None:
        """Returns once all that may be launched has matched its reference, now or in an earlier
        start.

        The check's steps have collectives, so all ranks take them if one must.
        """
        tuner, lockstep = self.model.runtime.tuner, self.model.runtime.ranks.lockstep
        while True:
            launches = self.compile()
            if lockstep.least(tuner.has_passed(launches))[0]:
                return

            started = time.monotonic()
            dropped, before = tuner.dropped, self.check.checker.comparisons
            self.check.run()
            compared = self.check.checker.comparisons - before
            log.info(
                "Checked %d launches against plain PyTorch in %.1f s",
                compared,
                time.monotonic() - started,
            )
            if lockstep.least(tuner.dropped == dropped)[0]:  # else their successors need checking
                tuner.note_passed(launches)
                return

    def _load_cublas_kernels(self) -> None:
        model = self.model
        if model.runtime.deterministic:  # which leaves no GEMM to cuBLAS
            return
        batch, memory = self.builder.build([], self._longest_step()), self.arena.memory
        gemms = gemms_of(lambda: model.logits(model.forward(batch, memory)[: self.logit_rows]))
        load_kernels(gemms)
        model.runtime.ranks.lockstep.barrier()

    def _probe_long_prefills(self) -> int:
        """Lets attention try cuDNN. Returns the bytes that it then adds to a step's activations."""
        runtime = self.model.runtime
        batch = self.builder.build([], [self._span(0, 1, 0)])
        scratch = runtime.prefill_router.probe(
            batch, runtime.tuner, self.max_rows, runtime.max_model_len
        )
        runtime.ranks.lockstep.barrier()
        return scratch

    def _activations(self) -> int:
        torch.cuda.reset_peak_memory_stats()
        before, max_num_seqs = torch.cuda.memory_allocated(), len(self.builder.requests)
        self.forward(self._decodes(max_num_seqs, self._widths(max_num_seqs)[0]), [])
        self.forward([], self._longest_step())
        return torch.cuda.max_memory_allocated() - before

    def _longest_step(self) -> list[SequenceSlice]:
        """Prefills that share the whole budget among as many sequences as may run."""
        seats = len(self.builder.requests)
        return [
            self._span(req_index, self._fit(len(range(req_index, self.max_rows, seats))), 0)
            for req_index in range(min(seats, self.max_rows))
        ]

    def compile(self) -> str:
        """Returns a digest of the compiled kernels and of the GEMMs left to libraries."""
        tuner = self.model.runtime.tuner
        tuner.compiled.clear()
        with compile_only() as binaries:
            self.check.sample()
            for step in self.steps():
                self.forward(*step)
            embeds = InputEmbeds(
                self.builder.requests.seq_lens.new_zeros(1, dtype=torch.int64),
                self.model.embedding[:1],
            )
            self.model.forward(
                self.builder.build([], [self._span(0, 1, 0)], input_embeds=embeds),
                self.arena.memory,
            )
        tuned = sorted((site, sorted(configs)) for site, configs in tuner.compiled.items())
        return hashlib.sha256(
            repr((torch.__version__, sorted(binaries), tuned)).encode()
        ).hexdigest()[:24]

    def steps(self) -> Iterator[tuple[list[SequenceSlice], list[SequenceSlice]]]:
        """One step for every bucket of rows, sequences, new tokens and context; each bucket's
        largest comes first.
        """
        runtime, max_num_seqs = self.model.runtime, len(self.builder.requests)
        longest = self._fit(self.max_rows)
        for count in halvings(max_num_seqs):
            for width in self._widths(count):
                yield self._decodes(count, width), []
        for length in sorted(
            {*halvings(runtime.max_model_len), *map(self._fit, runtime.tuner.lengths)},
            reverse=True,
        ):
            if length <= longest:
                yield [], [self._span(0, length, 0)]
            else:
                count = min(longest, CONTEXT)
                yield [], [self._span(0, count, length - count)]
            if (crowd := min(self.max_rows // length, max_num_seqs, 4)) > 1:
                yield [], [self._span(req_index, length, 0) for req_index in range(crowd)]
        for rows in halvings(max(self.max_rows, ROW_BUCKETS[0])):
            if rows > longest:  # more rows than one sequence can have
                crowd = min(cdiv(rows, longest), max_num_seqs)
                yield (
                    [],
                    [
                        self._span(req_index, min(rows // crowd, longest), 0)
                        for req_index in range(crowd)
                    ],
                )

    def _fit(self, length: int) -> int:
        return min(length, self.model.runtime.max_model_len)

    def _span(self, req_index: int, count: int, num_computed: int) -> SequenceSlice:
        needed = cdiv(num_computed + count, PAGE)
        pages = array(
            "i",
            (self.pages[(req_index * needed + page) % len(self.pages)] for page in range(needed)),
        )
        return SequenceSlice(req_index, count, num_computed, pages, req_index % self.slots)

    def _widths(self, decodes: int) -> list[int]:
        """The widest step of so many decodes that each set of kernels takes, the widest first."""
        runtime = self.model.runtime
        counts = draft_counts(runtime, decodes, len(self.builder.requests))
        return sorted({kernel_width(runtime, 1 + n): 1 + n for n in counts}.values(), reverse=True)

    def _decodes(self, count: int, width: int) -> list[SequenceSlice]:
        """Tails of every length, as under load."""
        context = max(CONTEXT, FEW_DECODES * CONTEXT // count // FOLD * FOLD)
        contexts = [
            self._fit(context + (req_index + FOLD // 2) % FOLD) for req_index in range(count)
        ]
        self.builder.requests.seq_lens[:count] = torch.tensor(contexts)
        self.builder.requests.checkpoint_positions[:count] = torch.tensor(contexts) // FOLD * FOLD
        return [
            self._span(req_index, width, num_computed)
            for req_index, num_computed in enumerate(contexts)
        ]

    def forward(self, decodes: list[SequenceSlice], extends: list[SequenceSlice]) -> None:
        batch, memory = self.builder.build(decodes, extends), self.arena.memory
        if self.drafter is not None and decodes and decodes[0].count > 1:
            replicas = self.model.runtime.ranks.dp.size
            self.drafter.propose(batch, memory, 1, [len(decodes)] * replicas)
        hidden = self.model.forward(batch, memory)
        if len(hidden) <= self.logit_rows:
            self.model.logits(hidden)


def halvings(largest: int) -> list[int]:
    """`largest`, then the powers of two below it."""
    return [largest, *(1 << bit for bit in reversed(range((largest - 1).bit_length())))]
