"""Which steps get a CUDA graph."""

from types import SimpleNamespace
from unittest import mock

import pytest

from plait.layers.distributed.ranks import Ranks
from plait.layers.mixer import Cost
from plait.scheduler.worker import shapes
from plait.scheduler.worker.shapes import (
    BatchShape,
    first_that_holds,
    graph_shapes,
    is_long_and_deep,
    most_graph_rows,
)
from tests.support.checkpoints import write_checkpoint
from tests.support.driver import Driver, random_tokens


def model_of(blocks, flops, ranks=None):
    block = SimpleNamespace(mixer=SimpleNamespace(cost=lambda: Cost(flops=flops // blocks)))
    return SimpleNamespace(blocks=[block] * blocks, runtime=SimpleNamespace(ranks=ranks or Ranks()))


@pytest.mark.parametrize(
    ("blocks", "flops", "rows"),
    [(118, 110 * 10**9, 1024), (128, 60 * 10**9, 1664), (64, 14 * 10**9, 2048), (3, 0, 2048)],
    ids=["dense 56B", "dense 32B", "dense 9B", "no GEMM"],
)
def test_less_work_for_each_block_gets_longer_graphs(blocks, flops, rows):
    assert most_graph_rows(model_of(blocks, flops)) == rows


def test_all_ranks_take_the_least_and_replicas_that_step_together_no_long_graph():
    ranks = mock.Mock(dp=SimpleNamespace(size=1))
    ranks.lockstep.least = lambda rows: [min(rows, 1280)]
    assert most_graph_rows(model_of(3, 0, ranks)) == 1280
    ranks.dp.size = 2
    assert most_graph_rows(model_of(3, 0, ranks)) == 1024


@pytest.mark.parametrize("rows", [1024, 1536])
def test_a_worker_has_graphs_up_to_the_longest_step_that_is_worth_one(tmp_path, rows):
    worker = Driver(write_checkpoint(tmp_path, "dense"), max_num_batched_tokens=4096).engine.worker
    with (
        mock.patch.multiple(worker, _uses_graphs=True, _graph_rows=rows),
        mock.patch.object(worker.runner, "capture") as capture,
    ):
        worker.capture_graphs()
    assert max(call.args[0].rows for call in capture.call_args_list) == rows


def test_a_long_chunk_is_padded_only_near_the_start_of_its_prompt(tmp_path):
    folder = write_checkpoint(tmp_path, "moe", max_position_embeddings=4096)
    driver = Driver(
        folder, max_num_batched_tokens=1100, max_num_seqs=2, enable_prefix_caching=False
    )
    worker = driver.engine.worker
    worker.shapes = graph_shapes(worker.model.runtime, 2, 1100, most_graph_rows(worker.model))

    with (
        mock.patch.object(shapes, "DEEP", 1000),
        mock.patch.object(worker.runner, "forward", wraps=worker.runner.forward) as forward,
    ):
        reply = driver.run(random_tokens(2300, 0), 1)
    steps = [(call.args[0].rows, call.kwargs["eager"]) for call in forward.call_args_list]
    assert steps == [(1152, False), (1100, True), (128, False)]
    driver.check(reply)


def test_short_chunks_keep_their_graph_however_deep():
    def chunks(*counts):
        return [SimpleNamespace(count=count, num_computed=50_000) for count in counts]

    step = BatchShape(1500, 32, 3)
    assert not is_long_and_deep(step, chunks(500, 500, 468))
    assert is_long_and_deep(step, chunks(1024, 400, 44))


@pytest.mark.parametrize(("budget", "longest"), [(20, 32), (200, 256), (1100, 1152), (8192, 2048)])
def test_every_mixed_step_that_is_worth_a_graph_has_one_and_no_graph_is_longer(budget, longest):
    runtime = SimpleNamespace(chooses_drafts=False, decode_width=1)
    graphs = graph_shapes(runtime, 256, budget, 2048)
    assert max(shape.rows for shape in graphs if shape.extends) == longest
    for rows in range(2, min(budget, longest) + 1, 7):
        for decodes in {0, rows // 2, rows - 1} & set(range(256)):
            assert first_that_holds(graphs, [BatchShape(rows, decodes, 1)]), (rows, decodes)
