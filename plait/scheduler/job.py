"""A request as the sampler sees it, and the SampleBatch that a step's requests add up to."""

from __future__ import annotations

import struct
from collections.abc import Sequence

import numpy as np
import torch

from plait.layers.kernels.adjust import LARGEST
from plait.layers.kernels.sample_rows import PLACE, ROW, SETTINGS
from plait.layers.sampler import SampleBatch
from plait.scheduler.guide import Guide
from plait.scheduler.messages import GREEDY_BELOW, NewRequest
from plait.scheduler.policy import Work
from plait.scheduler.readout import Pooler
from plait.scheduler.request import Request
from plait.scheduler.transfer import upload

_HOTTEST = 1e6  # already uniform; keeps the noise finite
_EDIT = struct.Struct("ifi")


def _bounded(value: float, least: float = -LARGEST) -> float:
    return min(max(value, least), LARGEST)


class Job:
    def __init__(self, new: NewRequest, vocab_size: int, guide: Guide | None, arrival: float) -> None:
        sampling = new.sampling
        self.request = request = Request(new)
        self.arrival = arrival
        self.packed_scores = new.packed_scores
        self.pooler = Pooler(new.readout, len(new.prompt)) if new.readout else None
        self.queue_time: float | None = None
        self.guide = guide
        self.drafts: Sequence[int] = ()  # those after its last retired token; only a guide needs them
        if guide is not None:
            request.stop_ids = frozenset(guide.stop_ids)

        banned = request.stop_ids if sampling.min_tokens and new.grammar is None else frozenset()
        until = min(request.prompt_length + sampling.min_tokens, request.max_length)
        self.edits = b"".join(
            _EDIT.pack(token, _bounded(sampling.logit_bias.get(token, 0.0)), until if token in banned else 0)
            for token in sorted(banned | sampling.logit_bias.keys())
        )
        penalties = (
            _bounded(sampling.presence_penalty),
            _bounded(sampling.frequency_penalty),
            _bounded(sampling.repetition_penalty, 1 / LARGEST),
        )
        self.penalised = penalties != (0, 0, 1)
        self.settings = SETTINGS.pack(
            len(self.edits) // _EDIT.size,
            request.prompt_length,
            sampling.seed & 0xFFFFFFFF,
            sampling.seed >> 32 & 0xFFFFFFFF,
            sampling.top_k if 0 < sampling.top_k < vocab_size else 0,
            0.0 if sampling.temperature < GREEDY_BELOW else min(sampling.temperature, _HOTTEST),
            sampling.top_p,
            sampling.min_p,
            *penalties,
        )

    def is_masked(self, work: Work) -> bool:
        """Whether `work` can be sampled only once the step before it has retired."""
        span = work.span
        return self.guide is not None and self.guide.constrains(span.context + span.count - self.request.prompt_length)


class SampleBuilder:
    def __init__(self, vocab_size: int, device: torch.device) -> None:
        self._mask_words = -(-vocab_size // 32)
        self._device = device
        self._last: dict[int, tuple[bytes, torch.Tensor]] = {}

    def build(self, decodes: list[tuple[Work, Job]], extends: list[tuple[Work, Job]]) -> SampleBatch:
        """Takes the works that sample."""
        rows, edits, masks = [], [], []
        first_edit, first_mask, penalised, top = 0, 0, False, -1
        for ahead, pairs in ((1, decodes), (0, extends)):
            for work, job in pairs:
                masked = job.guide is not None and not job.request.done and job.is_masked(work)
                for j in range(work.samples):
                    mask = first_mask + j if masked else -1
                    rows.append(PLACE.pack(work.span.seat, ahead + j, 0 if j else work.samples, mask, first_edit))
                    rows.append(job.settings)
                if masked:
                    assert job.guide is not None
                    masks.append(np.empty((work.samples, self._mask_words), np.uint32))
                    job.guide.fill(masks[-1], job.drafts)
                    first_mask += work.samples
                if job.edits:
                    edits.append(job.edits)
                    first_edit += len(job.edits) // _EDIT.size
                penalised |= job.penalised
                if job.request.sampling.logprobs is not None:
                    top = max(top, job.request.sampling.logprobs)
        return SampleBatch(
            table=self._upload(b"".join(rows), ROW.size // 4),
            edits=self._upload(b"".join(edits), _EDIT.size // 4) if edits else None,
            masks=upload(b"".join(mask.data for mask in masks), self._device).view(first_mask, -1) if masks else None,
            penalised=penalised,
            top=top if top >= 0 else None,
        )

    def _upload(self, words: bytes, width: int) -> torch.Tensor:
        """Positions are read on the device, so a step with the last one's rows finds its table there already."""
        if width not in self._last or self._last[width][0] != words:
            self._last[width] = words, upload(words, self._device).view(-1, width)
        return self._last[width][1]
