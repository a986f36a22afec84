"""The blocks after the last sequence mixer take only the sampled rows, and nothing changes."""

import dataclasses
from array import array
from unittest import mock

import pytest
import torch

from plait.layers.forward_batch import Sequences
from plait.layers.mixers.attention import Attention
from plait.model.taps import Tap
from plait.model.trailing import TrailingBlocks
from plait.scheduler.policy.plan import SequenceSlice
from plait.scheduler.worker.shapes import BatchShape
from tests.support.checkpoints import write_checkpoint
from tests.support.driver import Driver, random_tokens

MODELS = {
    "dense": ("dense", {}),
    "moe": ("moe", {}),
    "several": ("latent", {"hybrid_override_pattern": "M-*E-E"}),
    "after-attention": ("dense", {"hybrid_override_pattern": "M-*-"}),
}
SHAPES = [BatchShape(12, 4, 0), BatchShape(48, 4, 2)]


@pytest.fixture(scope="module", params=MODELS)
def folder(request, tmp_path_factory):
    kind, shape = MODELS[request.param]
    return write_checkpoint(tmp_path_factory.mktemp(request.param), kind, **shape)


def spy(driver, block=-1):
    """A list that gains the positions of the real rows whenever that block's mixer runs."""
    mixer, calls = driver.engine.worker.model.blocks[block].mixer, []
    forward = mixer.forward

    def noting(x, batch, memory):
        assert len(x) == batch.rows and batch.dp_rows.tolist() == batch.real_rows.tolist()
        calls.append(batch.positions[: int(batch.real_rows)].tolist())
        return forward(x, batch, memory)

    mixer.forward = noting
    return calls


def capture(worker, shape):
    """With a stand-in for the graph, which repeats the captured call into the tensors that it first
    returned.
    """
    runner, batch = worker.runner, worker.builder.build([], [], shape)
    with mock.patch.object(torch, "cuda", mock.MagicMock()) as cuda:
        runner.capture(batch)
    graph, result = runner._graphs[*shape[:3], batch.decode_width]
    assert graph is cuda.CUDAGraph() and isinstance(result, tuple) == bool(shape.extends)
    captured = runner.trailing.run_before if shape.extends else worker.model.forward

    def replay():
        decodes, extends = (
            Sequences(batch.decodes.table[:]),
            Sequences(batch.extends.table[:]),
        )  # references cache by them
        frozen = dataclasses.replace(batch, decodes=decodes, extends=extends)
        again = captured(frozen, worker.runner.arena.memory)
        for old, new in zip(result, again, strict=True):
            old.copy_(new)

    graph.replay.side_effect = replay
    worker.shapes.append(shape)
    return graph


@pytest.mark.parametrize("sampled", [[], [0], [29], [0, 1, 2], [3, 11, 12, 29], list(range(30))])
@pytest.mark.parametrize("shapes", [[], SHAPES], ids=["unpadded", "padded"])
def test_selected_rows_and_state_are_those_of_the_whole_step(folder, shapes, sampled):
    driver = Driver(folder, kv_cache_memory_bytes=1 << 20)
    worker, seen, results = driver.engine.worker, spy(driver), []
    worker.shapes = shapes
    worker.token_ids[:2, :18] = torch.tensor([random_tokens(18, 0), random_tokens(18, 1)])
    pages = [array("i", [block * worker.limits.pages_per_block]) for block in (2, 3)]
    slices = [
        SequenceSlice(req_index, count, 0, pages[req_index], req_index)
        for req_index, count in enumerate((12, 18))
    ]
    for rows in (None, sampled):
        blocks = worker.runner.arena.blocks.fill_(0xFF)
        results.append((worker.forward([], slices, logits_rows=rows)[1], blocks.clone()))
    (whole, state), (selected, its_state) = results
    torch.testing.assert_close(selected, whole[sampled], atol=1e-5, rtol=0)
    assert torch.equal(its_state, state)
    assert seen[1:] == ([[seen[0][row] for row in sampled]] if sampled else [])

    read = {Tap(len(worker.model.blocks), "normed"): None}
    _, hidden = worker.forward([], slices, read=read, logits_rows=sampled)
    assert torch.equal(read.popitem()[1][sampled], hidden) and seen[-1] == seen[0]


@pytest.mark.parametrize("graphs", [False, True])
def test_chunks_mixed_steps_and_scoring(folder, graphs):
    driver = Driver(folder, max_num_batched_tokens=40, max_num_seqs=4)
    replays = [capture(driver.engine.worker, shape).replay for shape in SHAPES if graphs]
    seen = spy(driver)
    replies = [driver.submit(random_tokens(90, 0), 7)]
    for _ in range(3):
        driver.step()
    assert seen == [[89]]
    replies.append(driver.submit(random_tokens(50, 1), 3))
    for _ in range(3):
        driver.step()
    assert seen[1:] == [[90], [91, 49], [92, 50]]
    replies += [
        driver.submit(random_tokens(5, 2), 1),
        driver.submit(random_tokens(7, 3), 1, prompt_logprobs=0),
    ]
    driver.drain()
    assert seen[4:] == [[93, 51, *range(5), *range(7)], [94], [95]]
    driver.check(*replies)
    assert [replay.call_count for replay in replays] == ([3, 6] if graphs else [])


def test_drafts_beside_a_prefill_are_all_sampled(folder):
    runs = []
    for skips in (True, False):
        driver = Driver(folder, max_num_batched_tokens=40, speculative_tokens=2)
        engine, seen = driver.engine, spy(driver)
        engine.worker.logits = mock.Mock(wraps=engine.worker.logits)
        if not skips:
            engine.worker.runner.trailing.can_skip_rows = lambda batch: False
        replies = [driver.submit([20] * 6, 16, logit_bias={20: 50})]
        driver.step()
        replies.append(driver.run(random_tokens(100, 0), 3))
        driver.check(*replies)
        assert driver.stats.accepted_tokens
        assert [len(rows) for rows in seen[:3]] == ([1, 3, 3] if skips else [6, 40, 40])
        runs.append([call.args[0] for call in engine.worker.logits.call_args_list])
    torch.testing.assert_close(*runs, atol=1e-4, rtol=0)


def test_a_step_of_decodes_is_one_whole_pass(folder):
    driver = Driver(folder)
    reply, worker = driver.submit(random_tokens(5, 0), 4), driver.engine.worker
    driver.step()
    with (
        mock.patch.object(worker.builder, "logits_rows", side_effect=AssertionError),
        mock.patch("plait.scheduler.worker.worker.upload", side_effect=AssertionError),
    ):
        driver.drain()
    driver.check(reply)


def test_a_model_that_ends_in_a_sequence_mixer_takes_every_row(tmp_path):
    driver = Driver(
        write_checkpoint(tmp_path, hybrid_override_pattern="M-*"), max_num_batched_tokens=8
    )
    seen = spy(driver, 1)
    driver.check(driver.run(random_tokens(12, 0), 1))
    assert seen == [[*range(8)], [*range(8, 12)]]


class PluginAttention(Attention):
    pass


@pytest.mark.parametrize("kind", [Attention, PluginAttention])
def test_the_last_attention_layer_attends_only_for_chunks_that_sample(tmp_path, monkeypatch, kind):
    folder = write_checkpoint(tmp_path, hybrid_override_pattern="*M*-")
    driver = Driver(folder, max_num_batched_tokens=40)
    model, calls = driver.engine.worker.model, []
    model.blocks[2].mixer.__class__ = kind
    driver.engine.worker.runner.trailing = TrailingBlocks(model)
    router = model.runtime.prefill_router
    attend = router.attend

    def noting(q, cache, scale, out, batch, tuner):
        calls.append([(record.cached, record.tokens) for record, _ in batch.extends.real])
        attend(q, cache, scale, out.fill_(torch.nan), batch, tuner)  # skipped rows stay NaN

    monkeypatch.setattr(router, "attend", noting)
    replies = [driver.submit(random_tokens(length, length), 1) for length in (10, 90)]
    driver.drain()
    driver.check(*replies)
    both, short, middle, end = [(0, 10), (0, 30)], [(0, 10)], [(30, 40)], [(70, 20)]
    if kind is Attention:
        assert calls == [both, short, middle, end, end]
    else:
        assert calls == [both, both, middle, middle, end, end]
