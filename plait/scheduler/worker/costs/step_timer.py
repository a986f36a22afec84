"""Times steps of make-believe sequences before serving, for a policy that reads no clock."""

from __future__ import annotations

import itertools
import time
from array import array
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from plait.constants import FOLD, PAGE
from plait.integers import cdiv
from plait.layers.kernels.sampling.sample import sample
from plait.layers.kernels.sampling.table import TEMPERATURE, TOP_P, WIDTH
from plait.scheduler.policy.plan import SequenceSlice
from plait.scheduler.worker.transfer import Fence
from plait.scheduler.worker.warmup import CONTEXT
from plait.scheduler.worker.worker import Worker

REPEATS = 2
LONGEST_LAUNCH = 0.2  # seconds: a longer one has stalled, and other ranks would wait for this one
LEAD_CYCLES = 3e9  # for each second of launches: half as many again as a GPU's clock has


class StepTimer:
    """A timer of steps on the device, for the costs that the policy plans by.

    Its sequences are random tokens in zeroed memory, and share pages if there are too few.
    It overwrites the pool, so it must precede serving. All ranks time the same steps together.
    """

    def __init__(self, worker: Worker) -> None:
        self._worker, limits = worker, worker.limits
        self._each = cdiv(min(CONTEXT + FOLD, limits.max_model_len) + worker.builder.width, PAGE)

        slots, per_block = limits.max_num_seqs * limits.has_state, limits.pages_per_block
        blocks = min(slots + cdiv(limits.max_num_seqs * self._each, per_block), limits.blocks)
        self._pages = range(slots * per_block, blocks * per_block) if limits.has_pages else range(1)
        worker.runner.arena.blocks[:blocks].zero_()
        generator = torch.Generator(worker.device).manual_seed(0)
        worker.requests.token_ids.random_(limits.vocab_size, generator=generator)

    def decodes(self, decodes: int, drafts: int) -> list[SequenceSlice]:
        """The first sequences, with tails of every length."""
        requests, longest = self._worker.requests, self._worker.limits.max_model_len
        contexts = [min(CONTEXT + index % FOLD, longest) for index in range(decodes)]
        requests.seq_lens[:decodes] = torch.tensor(contexts)
        requests.checkpoint_positions[:decodes] = torch.tensor(contexts) // FOLD * FOLD
        return [self.slice(index, 1 + drafts, context) for index, context in enumerate(contexts)]

    def slice(self, index: int, count: int, num_computed: int) -> SequenceSlice:
        first = index * self._each
        own = range(first, first + cdiv(num_computed + count, PAGE))
        pages = array("i", [self._pages[page % len(self._pages)] for page in own])
        return SequenceSlice(index, count, num_computed, pages, slot=index)

    @torch.inference_mode()
    def microseconds(
        self, decodes: Sequence[SequenceSlice], extends: Sequence[SequenceSlice] = ()
    ) -> int:
        """Of a step on the device, however long the host takes to launch it."""
        if self._worker.device.type != "cuda":
            return self.host_microseconds(decodes, extends)

        step = self._step(decodes, extends)
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(1 + REPEATS)]
        started = time.perf_counter()
        step()  # not timed: it shows how long the device must wait for the host to get a step ahead
        torch.cuda._sleep(round(min(time.perf_counter() - started, LONGEST_LAUNCH) * LEAD_CYCLES))
        marks[0].record()
        for mark in marks[1:]:
            step()
            mark.record()
        marks[-1].synchronize()
        return self._slowest(min(map(torch.cuda.Event.elapsed_time, marks, marks[1:])) * 1e3)

    @torch.inference_mode()
    def host_microseconds(
        self, decodes: Sequence[SequenceSlice], extends: Sequence[SequenceSlice] = ()
    ) -> int:
        """Of the host's part of a step: on a GPU launches with no graph, and on a CPU all."""
        step, times = self._step(decodes, extends, eager=True), []
        for _ in range(REPEATS):
            started = time.perf_counter()
            step()
            times.append(time.perf_counter() - started)
            Fence(self._worker.device).wait()  # a full queue would hold the next launches up
        return self._slowest(min(times) * 1e6)

    def _step(
        self,
        decodes: Sequence[SequenceSlice],
        extends: Sequence[SequenceSlice],
        *,
        eager: bool = False,
    ) -> Callable[[], None]:
        worker = self._worker
        decode_rows = sum(decode.count for decode in decodes)
        ends = itertools.accumulate(extend.count for extend in extends)
        sampled = [*range(decode_rows), *(decode_rows + end - 1 for end in ends)]
        table = _plain_sampling(len(sampled), worker.device)

        def step() -> None:
            _, hidden = worker.forward(decodes, extends, logits_rows=sampled, eager=eager)
            sample(worker.logits(hidden).contiguous(), table, worker.seq_lens)

        return step

    def _slowest(self, microseconds: float) -> int:
        """The time on the slowest rank, so that every rank gets the same answer."""
        return max(each for (each,) in self._worker.ranks.lockstep.exchange([round(microseconds)]))


def _plain_sampling(rows: int, device: torch.device) -> Tensor:
    """A table of SampleRows with a temperature of 1 and no filter."""
    table = torch.zeros(rows, WIDTH.value, dtype=torch.float32, device=device)
    table[:, TEMPERATURE.value] = table[:, TOP_P.value] = 1
    return table.view(torch.int32)
