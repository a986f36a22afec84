"""How a device's memory is shared between the pool and the logits of its requests."""

import pytest

from plait.scheduler.worker import worker
from plait.scheduler.worker.costs.memory_budget import most_running, output_bytes
from tests.support.driver import Driver, random_tokens
from tests.support.heads import write_with_head


@pytest.mark.parametrize("fitting", [40, 100, 256])
def test_logits_are_set_aside_only_for_requests_that_can_run(tmp_path, monkeypatch, fitting):
    """On a device that, like a GPU, has just the room for so many requests and their logits."""
    folder = write_with_head(tmp_path)
    options = {"max_num_seqs": 256, "max_model_len": 64, "host_cache_bytes": 0}
    roomy = Driver(folder, **options).engine.worker
    blocks = next(n for n in range(1000) if most_running(roomy.layout, n) >= fitting)
    room = blocks * roomy.layout.block_bytes + output_bytes(roomy.model, fitting, [])
    monkeypatch.setattr(worker, "pool_bytes", lambda _, __, working: max(room - working, 0))

    driver = Driver(folder, **options)
    limits = driver.engine.worker.limits
    assert (limits.max_num_seqs, limits.blocks) == (fitting, blocks)
    driver.check(driver.run(random_tokens(9, 0), 8))
