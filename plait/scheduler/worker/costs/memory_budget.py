"""How large the memory pool can be, and what it then allows the policy to hand out."""

from __future__ import annotations

import logging
from bisect import bisect_left
from collections.abc import Callable, Sequence

import torch

from plait.constants import PAGE
from plait.errors import PlaitError
from plait.model.arena import Layout
from plait.model.loading.device import GIB, divide_experts_hint, gpu_memory, host_memory
from plait.model.model import Model
from plait.options import EngineOptions
from plait.scheduler.policy.plan import Limits
from plait.scheduler.worker.encoder_warmup import encoder_limits
from plait.scheduler.worker.shapes import BatchShape, most_decode_rows

log = logging.getLogger(__name__)

CPU_POOL = 4 * GIB
GRAPH_BYTES = GIB // 2


def output_bytes(model: Model, max_num_seqs: int, graphs: Sequence[BatchShape]) -> int:
    """The memory for a step's logits, and for the results that graphs keep."""
    runtime = model.runtime
    logits = model.logits_bytes(max(most_decode_rows(runtime, max_num_seqs), 256))
    # The graphs with prefills share one result, which may include the residual.
    kept_rows = sum(shape.rows for shape in graphs if not shape.extends)
    kept_rows += 2 * max((shape.rows for shape in graphs if shape.extends), default=0)
    return logits + kept_rows * model.hidden * runtime.dtype.itemsize


def pool_bytes(options: EngineOptions, device: torch.device, working: int) -> int:
    """The size of this rank's pool, which leaves a step `working` bytes on a GPU."""
    if device.type == "cpu":
        room = host_memory()
        # In time, the prefix cache touches all of it.
        default = min(CPU_POOL, room // 4 // options.ranks)
    else:
        torch.cuda.empty_cache()
        free, total = gpu_memory(device)
        allowed = int(options.gpu_memory_utilization * total) - torch.cuda.memory_reserved()
        room = free - working - GRAPH_BYTES
        default = min(allowed, free) - working - GRAPH_BYTES

    if options.kv_cache_memory_bytes is not None and options.kv_cache_memory_bytes > room:
        raise PlaitError(
            f"--kv-cache-memory-bytes asks for {options.kv_cache_memory_bytes / GIB:.2f} GiB, "
            f"but the device has only {max(room, 0) / GIB:.2f} GiB left"
            + divide_experts_hint(options)
        )
    return options.kv_cache_memory_bytes or max(default, 0)


def most_running(layout: Layout, blocks: int) -> int:
    """The requests that so many blocks can hold. A hybrid's takes at least a slot and a page."""
    per_block = layout.pages_per_block
    is_hybrid = layout.state_bytes and layout.page_bytes
    return blocks * per_block // (per_block + 1) if is_hybrid else blocks


def seats_that_fit(
    options: EngineOptions, layout: Layout, wanted: int, pool_beside: Callable[[int], int]
) -> int:
    """The seats, or requests that may run at once: up to `wanted`, as many as the pool can hold.

    `pool_beside(seats)` is the pool that their logits leave. With drafts, the logits of requests
    that could never run would otherwise take gigabytes from the pool, just where it is smallest.
    """
    if given := options.kv_cache_memory_bytes:
        return min(wanted, max(most_running(layout, given // layout.block_bytes), 1))

    def is_too_many(seats: int) -> bool:
        return most_running(layout, pool_beside(seats) // layout.block_bytes) < seats

    if not is_too_many(wanted):
        return wanted
    return max(bisect_left(range(1, wanted), True, key=is_too_many), 1)


def fit_limits(
    options: EngineOptions,
    model: Model,
    layout: Layout,
    *,
    pool: int,
    max_num_seqs: int,
    max_rows: int,
) -> Limits:
    """Lowers the longest request and the concurrency to what a pool of `pool` bytes holds."""
    per_block = layout.pages_per_block
    most_blocks = (1 << 31) // (PAGE * per_block)  # KV locations are int32
    blocks = min(pool // layout.block_bytes, most_blocks)

    drafts = model.runtime.decode_width - 1  # they take pages too
    least = options.max_model_len or PAGE
    if (needed := layout.blocks_for(least + drafts)) > blocks:
        hint = divide_experts_hint(options)
        if model.draft_head is not None:
            hint += "; --speculative-tokens 0 frees the memory that the MTP head takes"
        raise PlaitError(
            f"The memory pool has {pool:,} bytes, but one request of {least:,} tokens needs "
            f"{needed * layout.block_bytes:,}. Raise --gpu-memory-utilization or "
            "--kv-cache-memory-bytes, or lower --max-model-len" + hint
        )

    max_model_len = model.runtime.max_model_len
    if layout.longest(blocks) - drafts < max_model_len:
        max_model_len = int(layout.longest(blocks)) - drafts
        log.warning(
            "The memory pool limits a request to %d tokens, which is less than the model allows%s",
            max_model_len,
            divide_experts_hint(options),
        )

    max_num_seqs = min(max_num_seqs, most_running(layout, blocks))
    log.info(
        "Memory pool: %.2f GiB in %d blocks of one state or %d tokens of KV; "
        "up to %d requests at once",
        blocks * layout.block_bytes / GIB,
        blocks,
        per_block * PAGE,
        max_num_seqs,
    )
    return Limits(
        max_model_len=max_model_len,
        max_num_seqs=max_num_seqs,
        max_num_batched_tokens=max_rows,
        vocab_size=model.vocab_size,
        blocks=blocks,
        pages_per_block=per_block,
        has_state=bool(layout.state_bytes),
        has_pages=bool(layout.page_bytes),
        snapshots_replies=all(block.mixer.snapshots_replies for block in model.blocks),
        encoder=encoder_limits(model),
    )
