"""The counts of drafts that `plait bench serve` takes from a server's metrics."""

import re

import pytest
from prometheus_client import CollectorRegistry, Counter, generate_latest

from plait.bench.serve.results import read_results
from tests.support.checkpoints import write_checkpoint
from tests.support.serving import serving

NAMES = {"steps": "drafts", "drafted": "draft_tokens", "accepted": "accepted_tokens"}


def metrics(steps, drafted, accepted):
    """As vLLM gives them, for two engines that each have these counts."""
    registry = CollectorRegistry()
    names = [*NAMES.values(), "accepted_tokens_per_pos"]
    for name, count in zip(names, (steps, drafted, accepted, accepted), strict=True):
        counter = Counter(f"vllm:spec_decode_num_{name}", "", ["engine"], registry=registry)
        for engine in "01":
            counter.labels(engine).inc(count)
    return generate_latest(registry)


def test_each_point_has_the_drafts_of_its_own_requests(bench, mock, tmp_path, capsys):
    mock.metrics = lambda: metrics(*(each * len(mock.bodies) for each in (4, 12, 6)))
    results = bench("--max-concurrency 1,2 --num-prompts 2,5 --num-warmups 1")

    assert [point["speculation"] for point in results["points"]] == [
        {"steps": 16, "drafted": 48, "accepted": 24},
        {"steps": 40, "drafted": 120, "accepted": 60},
    ]
    assert re.search(r"2 streams +40 +3\.00 +50% +2\.50", capsys.readouterr().out)
    assert "<td>2.50</td>" in (tmp_path / "out.html").read_text()
    assert read_results(tmp_path / "out.json").points[1].speculation.accepted == 60


def test_drafts_that_are_always_wrong_give_one_token_a_step(bench, mock, capsys):
    mock.metrics = lambda: metrics(len(mock.bodies), len(mock.bodies), 0)
    bench("--max-concurrency 1 --num-prompts 3")
    assert re.search(r"1 stream +6 +1\.00 +0% +1\.00", capsys.readouterr().out)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(None, id="no route"),
        pytest.param(lambda sent: metrics(7, 21, 9), id="no new drafts"),
        pytest.param(lambda sent: metrics(sent, 3 * sent, 100 - sent), id="a counter falls"),
        pytest.param(lambda sent: b"x:spec_decode_num_drafts_total %d\n" % sent, id="one counter"),
        pytest.param(lambda sent: b"x:spec_decode_num_drafts_total +Inf\n", id="infinite"),
        pytest.param(lambda sent: b"<html>\xff Not found</html>", id="not metrics"),
    ],
)
def test_a_load_is_measured_though_the_server_counts_no_drafts(bench, mock, capsys, page):
    mock.metrics = page and (lambda: page(len(mock.bodies)))
    (point,) = bench("--num-prompts 2")["points"]
    assert point["completed"] == 2 and "speculation" not in point
    assert "Speculation" not in capsys.readouterr().out


@pytest.mark.slow
def test_the_counts_of_plait_serve_add_up_to_its_output(bench, tmp_path):
    flags = "--device", "cpu", "--speculative-tokens", 3
    with serving(write_checkpoint(tmp_path / "model"), *flags) as server:
        repeating = "--extra-body", '{"logit_bias": {"92": 100}}'
        (point,) = bench("--num-prompts 4 --output-len 40", *repeating, url=server.url)["points"]
        counts = {
            field: server.metric(f"spec_decode_num_{name}_total") for field, name in NAMES.items()
        }

    assert point["speculation"] == counts and counts["accepted"] > counts["steps"]
    # A request's first token, and perhaps its last, come from steps without drafts.
    assert 4 <= point["output_tokens"] - counts["steps"] - counts["accepted"] <= 2 * 4
