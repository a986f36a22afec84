"""Requests as real clients send them, each with its answer, against a trained tiny model."""

import json

import pytest

from tests.support.serving import serving

# Cases whose recorded answer is the likeliest of several. In this one, the model's own logits
# nearly cancel the bias toward the end of the turn, and one reply in eight goes on.
GREEDY = {"force_nonempty_content"}


@pytest.mark.slow
def test_every_recorded_request_gets_its_answer(shared):
    lines = (shared / "cases" / "http.jsonl").read_text().splitlines()
    flags = ("--served-model-name", "MODEL", "--max-model-len", 4096, "--device", "cpu")
    # Sampled replies must repeat: about one in 250 ends before the thinking that a case expects.
    flags += ("--seed", 0)
    wrong = {}
    with serving(shared / "checkpoints" / "nemotron-3-tiny", *flags) as server:
        for case in map(json.loads, lines):
            body = case["body"] | ({"temperature": 0} if case["name"] in GREEDY else {})
            response, expected = server.post(case["path"], body), case["expect"]
            if (
                response.status_code != expected["status"]
                or expected.get("contains", "") not in response.text
            ):
                wrong[case["name"]] = response.text
        assert "Traceback" not in server.log()
    assert lines and not wrong
