"""Drafting with an MTP head. A wrong head changes no output, so these look at its own values."""

import json
import logging
import re
import shutil
from unittest import mock

import pytest
import torch
from llguidance import LLMatcher
from safetensors.torch import load_file, save_file

from plait.errors import PlaitError
from plait.model.loading.load import load_model
from plait.options import EngineOptions
from plait.scheduler.policy.draft_count import DraftCount
from plait.scheduler.worker.costs.draft_costs import measure_costs
from plait.scheduler.worker.shapes import draft_counts, graph_shapes
from tests.support.checkpoints import write_checkpoint
from tests.support.driver import TOLERANCE, Driver, random_tokens
from tests.support.heads import (
    AnyCount,
    add_head,
    assert_drafts_match,
    watch_drafts,
    write_with_head,
)
from tests.support.packed import FIXTURES, dequantized_copy
from tests.support.ranks import layout, on_ranks

HOT = {"temperature": 8.0, "seed": 3}  # the noise decides, so even a random head is often right


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_with_head(tmp_path_factory.mktemp("head"))


@pytest.mark.parametrize(
    "kind",
    ["latent", "qwen", *(pytest.param(k, marks=pytest.mark.slow) for k in ("dense", "qwen moe"))],
)
def test_the_head_is_right_after_chunks_hits_rejections_and_steps_without_it(tmp_path, kind):
    driver = Driver(write_with_head(tmp_path, kind), max_num_batched_tokens=50, max_num_seqs=4)
    worker, driver.policy.drafts = driver.engine.worker, AnyCount()
    worker.shapes = graph_shapes(worker.model.runtime, 4, 50)  # padded as under graphs
    worker.drafter.capture(
        mock.Mock(arena=worker.runner.arena, record=lambda run: (mock.Mock(replay=run), None)),
        [2, 4],
    )
    runs, prompt = watch_drafts(driver.engine), random_tokens(65, 0)

    replies = [driver.submit([9], 12, **HOT), driver.submit(prompt[:60], 12, **HOT)]
    replies += [driver.run(prompt, 5), driver.run([*prompt[:64], 10], 8, **HOT)]
    assert replies[-1].cached_tokens == 64
    assert 0 < driver.stats.accepted_tokens < driver.stats.drafted_tokens
    assert_drafts_match(driver.folder, runs)
    driver.check(*replies)


@pytest.mark.parametrize("name", ["nemotron-mtp-tiny", "qwen3.5-tiny"])
@pytest.mark.parametrize(
    "cases", [slice(6, 7), pytest.param(slice(None), marks=pytest.mark.slow)], ids=["one", "all"]
)
def test_trained_heads_give_the_recorded_values_drafts_and_steps(shared, name, cases):
    folder = shared / "checkpoints" / name
    driver = Driver(folder, speculative_tokens=3, kv_cache_memory_bytes=64 << 20)
    runs = watch_drafts(driver.engine)
    for case in json.loads((folder / "expected.json").read_text())[cases]:
        prompt, greedy = case["prompt"], case["greedy"]
        for cached in (False, True)[: 1 + (len(prompt) > 64)]:
            runs.clear()
            # With room to spare, so that no step near the end has fewer drafts.
            reply = driver.run(prompt, len(greedy) + 8, salt=str(len(prompt)))
            assert reply.tokens[: len(greedy)] == greedy and bool(reply.cached_tokens) == cached

            within = [run for run in runs if len(run[0]) < len(prompt) + len(greedy)]
            assert len(within) == case["steps"]
            for tokens, drafts, logits in within:
                generated = len(tokens) - len(prompt)
                assert drafts == case["drafts"][generated - 1]
                logprob = logits[0].log_softmax(0)[greedy[generated]].item()
                wanted = case["head_logprobs"][len(tokens) - 2]
                assert logprob == pytest.approx(wanted, abs=TOLERANCE)


@pytest.mark.parametrize("kind", ["dense", "qwen"])
def test_the_head_is_right_after_a_hit_on_a_reply_whose_drafts_passed_a_page(tmp_path, kind):
    driver = Driver(write_with_head(tmp_path, kind), max_num_seqs=2)
    prompt, driver.policy.drafts = random_tokens(53, 0), DraftCount(7)
    reply = driver.run(prompt, 30, temperature=1e5, seed=1)
    assert driver.stats.accepted_tokens == driver.stats.drafted_tokens

    runs = watch_drafts(driver.engine)
    assert driver.run([*prompt, *reply.tokens][:65], 4).cached_tokens == 64
    assert_drafts_match(driver.folder, runs)


def test_a_quantized_checkpoint_may_have_a_plain_head(tmp_path):
    folder = shutil.copytree(FIXTURES / "modelopt-nvfp4", tmp_path / "quantized")
    dequantized_copy(folder, tmp_path)
    plain = load_file(add_head(tmp_path, "moe") / "model.safetensors")
    head = {name: tensor for name, tensor in plain.items() if name.startswith("mtp.")}
    save_file(load_file(folder / "model.safetensors") | head, folder / "model.safetensors")

    driver = Driver(folder, speculative_tokens=2)
    runs = watch_drafts(driver.engine)
    driver.run([9, 10, 11], 5)
    assert_drafts_match(tmp_path, runs)


def test_a_draft_meets_the_noise_of_its_token(folder):
    driver = Driver(folder, speculative_tokens=4)
    driver.submit([9, 10], 21, temperature=1e5, seed=1)
    driver.run([9, 10, 11], 21, temperature=1e5, seed=2)
    assert driver.stats.accepted_tokens == driver.stats.drafted_tokens == 32
    assert driver.stats.drafting_decodes == 8
    assert driver.stats.accepted_by_position == (8, 8, 8, 8, 0, 0, 0, 0)


def test_grammars_penalties_and_prompt_embeddings_give_what_they_do_without_drafts(folder):
    def serve(driver):
        grammar = LLMatcher.grammar_from_regex("[^0-9]{60}")
        replies = [
            driver.submit(random_tokens(5, 0), 16, grammar=grammar, **HOT),
            driver.submit(random_tokens(6, 1), 16, presence_penalty=2.0, logprobs=2, **HOT),
            driver.run(random_tokens(30, 2), 16, embed=range(10, 20), **HOT),
        ]
        driver.check(*replies)
        assert not re.search(rb"\d", b"".join(pieces[token] for token in replies[0].tokens))
        return [reply.tokens for reply in replies], replies[0].outputs

    plain = Driver(folder, speculative_tokens=0)
    pieces = plain.engine.vocabulary.pieces
    (tokens, steps), (wanted, plain_steps) = (
        serve(Driver(folder, speculative_tokens=3)),
        serve(plain),
    )
    assert tokens == wanted and steps < plain_steps


def test_a_long_match_takes_the_place_of_the_head(folder):
    driver = Driver(folder)
    runs, driver.policy.drafts = watch_drafts(driver.engine), DraftCount(3)
    text = random_tokens(30, 0)
    for quoted in (11, 10):  # with the token that follows, a match of 12 and of 11
        runs.clear()
        driver.run(text + text[:quoted], 5, logit_bias={text[quoted]: 100})
        assert (runs[0][1] == text[quoted + 1 :][:3]) == (quoted == 11)


def test_an_engine_drafts_only_while_its_head_is_right(folder):
    assert Driver(folder).run([9], 33, temperature=1e5).outputs <= 6
    driver = Driver(folder)
    driver.run(random_tokens(5, 0), 33, temperature=0.3)
    assert 0 < driver.stats.drafting_decodes < 10


def test_measured_costs_cover_every_choice_and_leave_the_engine_sound(folder):
    driver = Driver(folder, max_num_seqs=3, max_model_len=100)
    costs, runtime = measure_costs(driver.engine.worker), driver.engine.worker.model.runtime
    assert {size: tuple(costs[size]) for size in costs} == {
        size: draft_counts(runtime, size, 3) for size in (1, 2, 3)
    }
    assert min(min(each.values()) for each in costs.values()) > 0
    driver.check(driver.run([9, 10], 8))


@pytest.mark.parametrize(
    ("options", "has_head", "width"),
    [
        ({}, True, 8),
        ({"speculative_tokens": 0}, False, 1),
        (
            {"speculative_config": '{"method": "qwen3_next_mtp", "num_speculative_tokens": 2}'},
            True,
            3,
        ),
        ({"speculative_config": {"method": "ngram", "num_speculative_tokens": 4}}, False, 5),
        ({"load_format": "dummy"}, True, 8),
    ],
)
def test_options_choose_the_drafter(folder, options, has_head, width):
    model = Driver(folder, **options).engine.worker.model
    assert (model.draft_head is not None, model.runtime.decode_width) == (has_head, width)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"speculative_config": "mtp"}, "must be JSON such as"),
        ({"speculative_config": '{"method": "eagle3"}'}, "must be mtp or ngram, not 'eagle3'"),
        ({"speculative_config": '{"model": "a/b"}'}, "not 'draft_model'"),
        ({"speculative_config": '{"method": "ngram"}'}, "num_speculative_tokens is needed"),
        ({"speculative_config": '{"num_speculative_tokens": 9}'}, "from 0 to 8, not 9"),
        ({"speculative_config": "{}", "speculative_tokens": 1}, "not both"),
    ],
)
def test_a_bad_config_is_refused(options, message):
    with pytest.raises(PlaitError, match=message):
        EngineOptions("model", **options)


@pytest.mark.parametrize("damaged", [False, True])
def test_a_head_that_is_missing_or_damaged_is_done_without_unless_asked_for(
    tmp_path, caplog, damaged
):
    folder = write_checkpoint(tmp_path, "latent", num_nextn_predict_layers=1)
    if damaged:
        tensors = load_file(folder / "model.safetensors")
        save_file(
            tensors | {"mtp.layers.0.enorm.weight": torch.ones(64)}, folder / "model.safetensors"
        )
    with caplog.at_level(logging.INFO, "plait"):
        assert Driver(folder).engine.worker.drafter is None
    assert ("missing: mtp.layers.0.hnorm" if damaged else "declares an MTP head") in caplog.text
    with pytest.raises(PlaitError, match="missing: mtp" if damaged else "has no head"):
        Driver(folder, speculative_config='{"method": "mtp"}')


def test_a_pool_that_the_head_makes_too_small_says_so(folder):
    plain = Driver(folder, speculative_tokens=0).engine.worker.layout
    pool = plain.blocks_for(1024) * plain.block_bytes
    Driver(folder, speculative_tokens=0, max_model_len=1024, kv_cache_memory_bytes=pool)
    with pytest.raises(PlaitError, match="--speculative-tokens 0"):
        Driver(folder, max_model_len=1024, kv_cache_memory_bytes=pool)


@pytest.mark.parametrize(
    ("options", "has_head"),
    [
        ({}, False),
        ({"max_num_seqs": 2}, True),
        ({"max_num_seqs": 2, "max_model_len": 1 << 20, "load_format": "dummy"}, False),
        ({"speculative_config": '{"method": "mtp"}'}, True),
        ({"speculative_tokens": 1}, True),
        ({"kv_cache_memory_bytes": 1 << 19}, True),
    ],
)
def test_a_head_that_leaves_no_room_to_serve_is_done_without(folder, caplog, options, has_head):
    room = (folder / "model.safetensors").stat().st_size + (1 << 20)  # the weights do fit
    with mock.patch("plait.model.loading.device.host_memory", lambda: room):
        model = load_model(EngineOptions(str(folder), device="cpu", dtype="float32", **options))
    assert (model.draft_head is not None) == has_head
    assert ("lower --max-num-seqs" in caplog.text) != has_head


def start_with_one_rank_short_of_memory(ranks, folder, options):
    def check_fit(size, runtime, options):
        if ranks.replica.rank and runtime.chooses_drafts:
            raise PlaitError("the weights do not fit")

    with mock.patch("plait.model.loading.load.check_fit", check_fit):
        model = load_model(EngineOptions(str(folder), device="cpu", **options), ranks)
    return model.draft_head is not None


@pytest.mark.slow
def test_all_ranks_do_without_a_head_that_one_has_no_room_for(folder):
    options = layout(2)
    heads = on_ranks(options, start_with_one_rank_short_of_memory, folder, options, seconds=60)
    assert heads == [False, False]


def serve_on_ranks(ranks, folder, options):
    """Replicas bring different numbers of decodes and of drafts, and one of them ends early."""
    driver = Driver(folder, ranks, **options, max_num_batched_tokens=40, max_num_seqs=4)
    worker, replica = driver.engine.worker, ranks.dp.rank
    runs, replies = watch_drafts(driver.engine), []
    for padded in (False, True):
        if padded:
            driver.policy.drafts = AnyCount((0, 1) if replica else (0, 2, 3))
            worker.shapes = graph_shapes(worker.model.runtime, 4, 40)
        for length in (70, 3)[replica:]:
            replies.append(driver.submit(random_tokens(length, 0), 8 - 3 * replica, **HOT))
        driver.step()
        driver.drain()
    driver.check(*replies)
    assert_drafts_match(folder, runs)
    return [drafts for _, drafts, _ in runs]


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [layout(2), {"context_parallel_size": 2}, layout(1, 2, True)],
    ids=["tensor", "context", "data-parallel attention"],
)
def test_ranks_draft_what_one_would(folder, options):
    first, second = on_ranks(options, serve_on_ranks, folder, options)
    assert (first == second) != bool(options.get("enable_dp_attention"))
