"""What the parts of a step that prefills cost on this device, for the policy's pacer."""

from __future__ import annotations

import logging

from plait.scheduler.policy.pacing import LEAST_CHUNK, ROW_UNIT, Pacer, PrefillCosts
from plait.scheduler.worker.costs.step_timer import StepTimer
from plait.scheduler.worker.worker import Worker

log = logging.getLogger(__name__)


def make_pacer(worker: Worker, max_token_gap: str) -> Pacer:
    """The pacer that --max-token-gap asks for. Costs are measured only if it could use them."""
    limits = worker.limits
    if max_token_gap == "off" or limits.max_num_seqs < 2 or limits.max_model_len < 2:
        return Pacer()
    if max_token_gap != "auto":
        shortens = limits.max_num_batched_tokens > LEAST_CHUNK
        return Pacer(measure_prefill_costs(worker) if shortens else None, float(max_token_gap))

    # A CPU's steps are too slow and uneven to time at every start.
    shortens = worker.device.type == "cuda" and limits.max_num_batched_tokens > ROW_UNIT
    return Pacer(measure_prefill_costs(worker) if shortens else None)


def measure_prefill_costs(worker: Worker) -> PrefillCosts:
    """Times a step of one chunk, three that each differ from it in one way, and a launch."""
    timer, limits = StepTimer(worker), worker.limits
    budget, longest = limits.max_num_batched_tokens, limits.max_model_len
    tokens = min(budget // 4, longest // 2)  # about what a paced step has
    depth = min(4 * budget, longest - tokens)
    decodes = min(limits.max_num_seqs - 1, budget - tokens)

    def step_ms(decodes: int = 0, chunks: int = 1, depth: int = 0) -> float:
        extends = [timer.slice(decodes + index, tokens, depth) for index in range(chunks)]
        return timer.microseconds(timer.decodes(decodes, drafts=0), extends) / 1e3

    def launch_ms() -> float:
        """Of a step with both kinds of sequence, which has the most kernels."""
        if worker.device.type != "cuda":
            return 0
        extends = [timer.slice(decodes, tokens, 0)]
        return timer.host_microseconds(timer.decodes(decodes, drafts=0), extends) / 1e3

    one = step_ms()
    # In a tiny model, noise may make a second chunk seem to be free.
    chunk = min(max(step_ms(chunks=2) - one, one / 100), one)
    costs = PrefillCosts(
        step=one - chunk,
        token=chunk / tokens,
        pair=max(step_ms(depth=depth) - one, 0) / (tokens * depth),
        decode=max(step_ms(decodes=decodes) - one, 0) / decodes,
        launch=launch_ms(),
    )
    log.info(
        "A step that prefills takes %.1f ms, plus %.1f ms for 1,000 tokens (%.1f ms at a depth of "
        "100,000) and %.1f ms for 100 decodes; launching it takes %.1f ms",
        costs.step,
        costs.token * 1000,
        (costs.token + costs.pair * 100_000) * 1000,
        costs.decode * 100,
        costs.launch,
    )
    return costs
