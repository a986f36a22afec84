"""`plait bench step`: the time of a steady step through the whole engine, beside its floor."""

from __future__ import annotations

import atexit
import dataclasses
import gc
import itertools
import json
import re
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from plait.bench.floor import Ceilings, chosen_expert_bytes
from plait.constants import FOLD
from plait.errors import PlaitError
from plait.model.loading.load import make_runtime
from plait.model.loading.source import ModelSource
from plait.options import EngineOptions
from plait.scheduler.engine import Engine
from plait.scheduler.messages import NewRequest, Sampling

TIMED_DECODES = 8 * FOLD  # whole tail cycles, so that every write of a checkpoint counts
UNTIMED_DECODES = 5 * FOLD  # at most: to settle, to count experts and to profile
PREFILL_SECONDS = 1.0


class Row(NamedTuple):
    """One step's time, beside the least that it could take."""

    name: str
    ms: float
    floor_ms: float


class StepBench:
    """A timer of one engine's steps. Prompts are random, so no cache helps. Sampling is greedy."""

    def __init__(self, engine: Engine, ceilings: Ceilings, *, profile: bool = False) -> None:
        self.engine, self.ceilings, self.profile = engine, ceilings, profile
        self.model, self.limits = engine.worker.model, engine.worker.limits
        self._ids, self._random = itertools.count(1), np.random.default_rng()

    def decode(self, batch: int, context: int) -> Row:
        """Sequences average `context` tokens over the timed steps, and are spread evenly over the
        tail's cycle.
        """
        name, policy = f"decode {batch}", self.engine.policy
        # While the others prefill.
        head_start = batch * context // self.limits.max_num_batched_tokens // 2
        shortest = max(context - head_start - FOLD - TIMED_DECODES // 2 - min(batch, FOLD) // 2, 1)
        lengths = [shortest + index % FOLD for index in range(batch)]
        requests = [self._request(length, self.limits.max_model_len - length) for length in lengths]
        preemptions = policy.preemptions
        self._prefill(requests, name)
        self._repeat(self._step, FOLD)
        before = (
            statistics.fmean(request.num_computed for request in policy.running)
            if policy.running
            else 0
        )
        ms = self._repeat(self._step, TIMED_DECODES)
        if len(policy.running) != batch or policy.preemptions != preemptions:
            raise PlaitError(f"{name}: the sequences outgrew the memory pool or --max-model-len")
        held = (before + statistics.fmean(request.num_computed for request in policy.running)) / 2
        experts = []
        for _ in range(FOLD):
            self._step()
            experts.append(chosen_expert_bytes(self.model))
        self._report_profile(name, self._step, FOLD)
        for request in requests:
            self.engine.abort(request.id)
        self._drain()
        return Row(
            name, ms, self.ceilings.decode_ms(self.model, batch, held, statistics.fmean(experts))
        )

    def prefill(self, batch: int, length: int) -> Row:
        """A batch beyond the token budget takes several steps, and the time is theirs together."""
        name = f"prefill {batch}x{length}"

        def mean_ms(repeats: int) -> float:
            batches = [[self._request(length, 1) for _ in range(batch)] for _ in range(repeats)]
            return self._repeat(lambda: self._prefill(batches.pop(), name), repeats)

        on_gpu = self.engine.worker.device.type == "cuda"
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
        ms = mean_ms(min(max(round(PREFILL_SECONDS * 1e3 / mean_ms(1)), 1), 200))
        if on_gpu:
            working = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
            print(
                f"{name}: {working / 2**20:,.0f} MiB of activations outside graphs", file=sys.stderr
            )
        # Only a scored prompt takes every row through trailing experts.
        if experts := chosen_expert_bytes(self.model):
            self._prefill([self._request(length, 1, prompt_logprobs=0) for _ in range(batch)], name)
            experts = chosen_expert_bytes(self.model)
        self._report_profile(
            name, lambda: self._prefill([self._request(length, 1) for _ in range(batch)], name), 1
        )
        self._drain()
        return Row(name, ms, self.ceilings.prefill_ms(self.model, batch, length, experts))

    def _request(
        self, length: int, max_tokens: int, prompt_logprobs: int | None = None
    ) -> NewRequest:
        prompt = self._random.integers(self.limits.vocab_size, size=length).tolist()
        return NewRequest(
            next(self._ids), prompt, Sampling(max_tokens, prompt_logprobs=prompt_logprobs)
        )

    def _step(self) -> None:
        for output in self.engine.step().outputs:
            if output.error:
                raise PlaitError(f"a benchmark request failed: {output.error}")

    def _prefill(self, requests: list[NewRequest], name: str) -> None:
        """Steps until all their prompts have been launched."""
        policy = self.engine.policy
        for request in requests:
            self.engine.submit(request)
        self._step()
        while (
            prefilling := any(r.num_computed < r.prefill_end for r in policy.running)
        ) or policy.waiting:
            if not prefilling and any(
                r.num_computed > r.prefill_end + FOLD for r in policy.running[-1:]
            ):
                raise PlaitError(
                    f"{name}: only {len(policy.running)} such sequences fit in the engine at once"
                )
            self._step()

    def _drain(self) -> None:
        while self.engine.busy:
            self._step()

    def _repeat(self, work: Callable[[], None], repeats: int) -> float:
        """The mean time in ms, from an idle device to an idle device."""
        self._wait()
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        self._wait()
        return (time.perf_counter() - start) * 1e3 / repeats

    def _wait(self) -> None:
        if self.engine.worker.device.type == "cuda":
            torch.cuda.synchronize()

    def _report_profile(self, name: str, work: Callable[[], None], repeats: int) -> None:
        if self.profile:
            print_profile(name, lambda: self._repeat(work, repeats), repeats)


def print_profile(name: str, work: Callable[[], object], repeats: int) -> None:
    """Lists the GPU kernels of `work`, which takes `repeats` steps and waits for the device.

    Kernels overlap, so each is charged the time from its predecessor's end to its own. Copies to
    and from the host run beside them, and are left out.
    """
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
        work()
    kernels = [
        event
        for event in trace.events()
        if event.device_type == torch.autograd.DeviceType.CUDA
        and not event.name.startswith(("Memcpy DtoH", "Memcpy HtoD"))
    ]
    times: Counter[str] = Counter()
    calls: Counter[str] = Counter()
    for before, kernel in itertools.pairwise(
        sorted(kernels, key=lambda event: event.time_range.end)
    ):
        label = f"{kernel.name[:40]} after {before.name[:24]}"
        times[label] += (kernel.time_range.end - before.time_range.end) / repeats
        calls[label] += 1
    print(f"{name}: µs a step, launches a step", file=sys.stderr)
    for label, microseconds in times.most_common(24):
        print(f"{microseconds:10.0f} {calls[label] / repeats:6.1f}  {label}", file=sys.stderr)


def run(
    options: EngineOptions, decode: str, prefill: str, context: int, as_json: bool, profile: bool
) -> None:
    decodes = [count for (count,) in _parse("--decode", decode, r"([1-9]\d*)", "1,8,64")]
    prefills = _parse("--prefill", prefill, r"([1-9]\d*)x([1-9]\d*)", "1x512,4x2048")
    if options.speculation.tokens is None:  # the floor is that of a step without drafts
        options = dataclasses.replace(options, speculative_tokens=0, speculative_config=None)
    source = ModelSource.open(options)
    # The sequences' lengths are worked out for prefills that take the whole budget.
    options = dataclasses.replace(source.pin(options), max_token_gap="off")
    runtime = make_runtime(options, source)
    if profile and runtime.device.type != "cuda":
        raise PlaitError("--profile lists GPU kernels, so it needs a GPU")
    most = max(decodes, default=0)
    growth = (
        most * context // (options.max_num_batched_tokens or 1024) + TIMED_DECODES + UNTIMED_DECODES
    )
    longest = max(
        [
            context + growth * runtime.decode_width if decodes else 0,
            *(length + 1 for _, length in prefills),
        ]
    )
    if options.max_model_len is None and longest > runtime.max_model_len:
        options = dataclasses.replace(options, max_model_len=longest)
    # A prefill's seats are freed only after the next one has been planned.
    if options.max_num_seqs is None:
        options = dataclasses.replace(
            options, max_num_seqs=max([most, 1, *(2 * count for count, _ in prefills)])
        )

    fp8 = options.quantization == "fp8" or source.quantization is not None
    ceilings = Ceilings.measure(runtime.device, runtime.dtype, fp8=fp8)
    bench = StepBench(Engine(options), ceilings, profile=profile)
    gc.freeze()  # as the server's engine process does
    atexit.register(gc.unfreeze)  # or Triton 3.9 reports the frozen objects as leaks
    card = torch.cuda.get_device_name() if runtime.device.type == "cuda" else "CPU"
    print(
        f"{card}: read {ceilings.bytes_per_second / 1e12:.3g} TB/s, "
        f"{ceilings.flops_per_second / 1e12:.3g} TFLOP/s",
        file=sys.stderr,
    )
    rows = []
    for row in itertools.chain(
        (bench.decode(n, context) for n in decodes), itertools.starmap(bench.prefill, prefills)
    ):
        rows.append(row)
        line = (
            f"{row.name:20}{row.ms:10.2f} ms   floor {row.floor_ms:9.2f} ms   "
            f"{row.ms / row.floor_ms:.2f}x floor"
        )
        print(line, file=sys.stderr if as_json else sys.stdout, flush=True)
    if as_json:
        print(json.dumps([row._asdict() for row in rows]))


def _parse(flag: str, text: str, pattern: str, example: str) -> list[tuple[int, ...]]:
    matches = [re.fullmatch(pattern, part.strip()) for part in text.split(",") if part.strip()]
    if not all(matches):
        raise PlaitError(f"{flag} must be a list such as {example}, not {text!r}")
    return [tuple(map(int, match.groups())) for match in matches if match]
