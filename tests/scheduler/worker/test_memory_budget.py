"""How a device's memory is shared between the pool and the logits of its requests."""

import pytest
import torch

from plait.scheduler.worker import worker
from plait.scheduler.worker.costs import memory_budget
from plait.scheduler.worker.costs.memory_budget import GRAPH_BYTES, most_running, output_bytes
from tests.support.driver import Driver, random_tokens
from tests.support.heads import write_with_head


@pytest.mark.parametrize("given", [False, True], ids=["sized", "given"])
@pytest.mark.parametrize("fitting", [40, 100, 256])
def test_logits_are_set_aside_only_for_requests_that_can_run(tmp_path, monkeypatch, fitting, given):
    """On a make-believe GPU that has just the room for so many requests and their logits."""
    folder = write_with_head(tmp_path)
    options = {"max_num_seqs": 256, "max_model_len": 64, "host_cache_bytes": 0}
    roomy = Driver(folder, **options).engine.worker
    blocks = next(n for n in range(1000) if most_running(roomy.layout, n) >= fitting)
    pool = blocks * roomy.layout.block_bytes
    free = pool + output_bytes(roomy.model, fitting, []) + GRAPH_BYTES

    def on_a_gpu(options, _, working):
        return memory_budget.pool_bytes(options, torch.device("cuda"), working)

    monkeypatch.setattr(memory_budget, "gpu_memory", lambda _: (free, 2 * free))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda: 0)
    monkeypatch.setattr(worker, "pool_bytes", on_a_gpu)
    driver = Driver(folder, **options, kv_cache_memory_bytes=pool if given else None)
    limits = driver.engine.worker.limits
    assert (limits.max_num_seqs, limits.blocks) == (fitting, blocks)
    driver.check(driver.run(random_tokens(9, 0), 8))
