"""--max-token-gap in a whole engine, and the costs that it measures."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from plait.errors import PlaitError
from plait.options import EngineOptions
from plait.scheduler.policy.pacing import LEAST_CHUNK, PrefillCosts
from plait.scheduler.worker.costs import prefill_costs
from plait.scheduler.worker.costs.prefill_costs import measure_prefill_costs
from plait.scheduler.worker.costs.step_timer import StepTimer
from plait.scheduler.worker.shapes import graph_shapes
from tests.support.checkpoints import write_checkpoint
from tests.support.driver import Driver, random_tokens
from tests.support.ranks import on_ranks

SIZES = {"max_num_batched_tokens": 512, "max_model_len": 700, "max_num_seqs": 3}


def first_chunk(driver):
    """Of a prompt that arrives while another request decodes. Both replies must be right."""
    stream = driver.submit(random_tokens(5, 0), 6)
    driver.step()
    late = driver.submit(random_tokens(400, 1), 2)
    driver.step()
    chunk = driver.policy.running[-1].num_computed
    driver.drain()
    driver.check(stream, late)
    return chunk


@pytest.mark.parametrize(
    ("kind", "options", "chunk"),
    [
        ("dense", {}, 400),
        ("dense", {"max_token_gap": "0.001", "speculative_tokens": 2}, LEAST_CHUNK),
        ("dense", {"max_token_gap": 1e9}, 400),
        # As many seats as the pool has blocks.
        (
            "llama",
            {"max_token_gap": "0.001", "max_num_seqs": 64, "kv_cache_memory_bytes": 1 << 20},
            LEAST_CHUNK,
        ),
    ],
)
def test_the_flag_sets_the_chunk(tmp_path, kind, options, chunk):
    assert first_chunk(Driver(write_checkpoint(tmp_path, kind), **SIZES | options)) == chunk


def test_the_parts_of_a_step_are_told_apart(tmp_path, monkeypatch):
    true = PrefillCosts(step=9, token=0.02, pair=1e-5, decode=0.3)

    def microseconds(timer, decodes, extends):
        chunks = sum(each.count * (true.token + true.pair * each.num_computed) for each in extends)
        return 1000 * (true.step + chunks + true.decode * len(decodes))

    monkeypatch.setattr(StepTimer, "microseconds", microseconds)
    worker = Driver(write_checkpoint(tmp_path), **SIZES).engine.worker
    assert measure_prefill_costs(worker) == pytest.approx(true)


def test_on_a_gpu_the_launch_of_a_mixed_step_is_timed_too(tmp_path, monkeypatch):
    worker, launched = Driver(write_checkpoint(tmp_path), **SIZES).engine.worker, []
    timer = StepTimer(worker)
    host_microseconds = timer.host_microseconds

    def noting(decodes, extends):
        launched.append((len(decodes), len(extends), host_microseconds(decodes, extends)))
        return launched[-1][2]

    timer.host_microseconds, timer.microseconds = noting, lambda *_: 1000
    monkeypatch.setattr(prefill_costs, "StepTimer", lambda _: timer)
    gpu = SimpleNamespace(limits=worker.limits, device=torch.device("cuda"))
    launch = measure_prefill_costs(gpu).launch
    assert launch > 0 and launched == [(2, 1, pytest.approx(launch * 1000))]


def costs_on_a_rank(ranks, folder, options):
    return measure_prefill_costs(Driver(folder, ranks, **SIZES | options).engine.worker)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{"context_parallel_size": 2}, {"data_parallel_size": 2, "enable_dp_attention": True}],
)
def test_ranks_agree_on_the_costs(tmp_path, options):
    first, second = on_ranks(options, costs_on_a_rank, write_checkpoint(tmp_path), options)
    assert first == second and first.token > 0


@pytest.mark.parametrize("gap", ["0", "-5", "nan", "inf", "80ms", None])
def test_a_gap_that_is_no_time(gap):
    with pytest.raises(PlaitError, match="--max-token-gap must be auto, off or"):
        EngineOptions("model", max_token_gap=gap)


def test_a_launch_is_timed_without_a_graph(tmp_path):
    worker = Driver(write_checkpoint(tmp_path), **SIZES).engine.worker
    worker.shapes = graph_shapes(worker.model.runtime, 3, 512)
    timer = StepTimer(worker)
    with mock.patch.object(worker.runner, "forward", wraps=worker.runner.forward) as forward:
        timer.host_microseconds(timer.decodes(1, drafts=0), [timer.slice(1, 100, 0)])
    assert {call.kwargs["eager"] for call in forward.call_args_list} == {True}
