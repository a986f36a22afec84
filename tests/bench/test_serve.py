"""`plait bench serve` over HTTP.

Times are only ever bounded from below, by delays that the server imposes.
"""

import asyncio
import itertools
import json
import signal
import socket
import string
import subprocess
import sys
import time

import numpy as np
import pytest
import tokenizers
from aiohttp import web

from plait.bench.serve.client import Client
from plait.bench.serve.driver import Driver
from plait.bench.serve.options import Load, Target, Workload
from plait.bench.serve.summary import summarise
from plait.bench.serve.workload import synthetic
from plait.errors import PlaitError, RequestError
from plait.server.text.dna import read_dna
from plait.server.text.tokenizer import Tokenizer
from tests.bench.conftest import SHORT
from tests.bench.mock_server import event
from tests.support.checkpoints import write_checkpoint
from tests.support.serving import ROOT, serving, wait_until

PROBES = 2


def drive(mock, load, conversations=None):
    async def run():
        async with Client(Target(mock.url, model="m"), chat=False, fields={}) as client:
            driver = Driver(
                client,
                conversations or synthetic(Workload(input_len=4, output_len=2), False, 1),
                load,
            )
            await driver.run()
            return summarise(driver, {})

    return asyncio.run(run())


def test_a_closed_sweep(bench, mock, capsys):
    mock.first, mock.gap, mock.tokens_per_word = 0.05, 0.01, 2
    results = bench(
        "--max-concurrency 1,3 --num-prompts 2,7 --num-warmups 1 --goodput ttft:49 --save-detailed"
    )
    one, three = results["points"]
    assert (results["format_version"], results["model"], one["completed"], three["completed"]) == (
        1,
        "mock",
        2,
        7,
    )
    assert (three["input_tokens"], three["output_tokens"], three["cached_tokens"]) == (
        7 * 23,
        7 * 4,
        None,
    )
    assert (three["peak_concurrency"], three["request_goodput"]) == (3, 0) and mock.peak <= 3
    assert all(
        request["ttft_ms"] >= 50 and request["e2el_ms"] >= 80 for request in three["requests"]
    )
    assert len({body["prompt"] for body in mock.bodies}) == len(mock.bodies) == PROBES + 1 + 2 + 7
    assert mock.bodies[-1]["ignore_eos"] and "3 streams" in capsys.readouterr().out


def test_prompts_draw_on_thousands_of_the_server_s_one_token_words(bench, mock):
    few = bench("--num-prompts 1")
    assert "only 97 words" in few["notes"][0] and "words" not in few["workload"]

    mock.tokenizer = tokenizers.ByteLevelBPETokenizer()
    syllables = [a + b for a in string.ascii_lowercase for b in "aeiou"]
    text = "".join(f" {a}{b}" for a in syllables for b in syllables)
    mock.tokenizer.train_from_iterator([text], 9000, min_frequency=1, show_progress=False)
    many = bench("--num-prompts 3 --input-len 2000")
    prompts = [body["prompt"] for body in mock.bodies[-3:]]
    assert [len(mock.tokenizer.encode(prompt)) for prompt in prompts] == [2000] * 3
    assert 3000 < len(set("".join(prompts).split())) <= many["workload"]["words"]
    assert not many["notes"]


def test_words_are_found_though_each_is_followed_by_a_suffix_in_the_vocabulary(bench, mock):
    mock.tokenizer = Tokenizer.generate(9000).backend
    assert bench("--num-prompts 1")["workload"]["words"] > 3000


def test_an_open_loop_is_poisson_though_the_server_answers_nothing(mock):
    everyone = asyncio.Barrier(400)

    async def hold(request, body):
        await asyncio.wait_for(everyone.wait(), 30)

    mock.script = hold
    point = drive(mock, Load(rate=1000, requests=400))
    gaps = np.diff([request.due_s for request in point.requests])
    assert gaps.mean() == pytest.approx(0.001, rel=0.15) and gaps.std() == pytest.approx(
        0.001, rel=0.2
    )
    assert point.completed == point.peak_concurrency == 400


def test_latency_counts_from_the_schedule(mock):
    mock.first = 0.05
    capped = drive(mock, Load(1, rate=1e4, requests=5))
    assert capped.ttft_ms.max > 5 * 50 - 5 and mock.peak == 1

    def stalling():
        for conversation in synthetic(Workload(input_len=4, output_len=2), False, 1):
            time.sleep(0.1)
            yield conversation

    late = drive(mock, Load(rate=1e4, requests=3), stalling())
    assert (
        late.requests[-1].ttft_ms > 3 * 100 + 50 - 5
        and "lagged behind its schedule" in late.notes[0]
    )


@pytest.mark.parametrize(
    "load", [Load(2, seconds=0.2), Load(rate=50, seconds=0.2), Load(1, 500, seconds=0.2)]
)
def test_time_bounds_a_point(mock, load):
    mock.first = 0.05
    point = drive(mock, load)
    assert point.duration_s >= 0.2 and 0 < point.completed <= (
        5 * load.concurrency if load.concurrency else 20
    )
    assert (point.unfinished > 50) == (load.rate == 500)


def test_a_chat_quotes_its_replies(bench, mock):
    bench("--turns 3 --max-concurrency 1 --num-prompts 5")
    chats = [body["messages"] for body in mock.bodies[PROBES:]]
    assert list(map(len, chats)) == [1, 3, 5, 1, 3]
    assert chats[2][:3] == chats[1] and chats[2][3] == {
        "role": "assistant",
        "content": " la la la la",
    }


def test_a_file_is_replayed(bench, mock, tmp_path):
    (tmp_path / "a.jsonl").write_text(
        '{"prompt": "a", "max_tokens": 2, "id": 0}\n{"prompt": "b", "top_p": 0.5}'
    )
    results = bench(
        "--dataset-name custom --dataset-path a.jsonl --max-concurrency 1 --num-prompts 3"
    )
    sent = [(body["prompt"][-1], body["max_tokens"], body.get("top_p")) for body in mock.bodies[1:]]
    assert (
        sent == [("a", 2, None), ("b", 4, 0.5), ("a", 2, None)]
        and "ignore_eos" not in mock.bodies[-1]
    )
    assert results["notes"] == ["Fields of the file not sent: id."]


def test_errors_are_counted_by_kind(bench, mock):
    faults = itertools.chain(
        [None] * PROBES, ["busy", "event", "drop", "hang up", "whole", "stall", "moved", None]
    )

    async def script(request, body):
        match fault := next(faults):
            case "busy":
                return web.json_response({"error": {"message": "full"}}, status=429)
            case "moved":
                return web.Response(status=307, headers={"Location": "/v1/completions"})
            case "whole":
                return web.json_response({"choices": []})
            case "stall":
                await asyncio.sleep(60)
            case "hang up":
                request.transport.close()
            case "event" | "drop":
                await (response := web.StreamResponse()).prepare(request)
                await response.write(event({"choices": [{"text": "a"}]}))
                await response.write(
                    event({"error": "lost"})
                ) if fault == "event" else request.transport.close()
                return response
        return None

    mock.script = script
    (point,) = bench("--max-concurrency 1 --num-prompts 8 --timeout 2")["points"]
    kinds = [
        "HTTP 429",
        "error event",
        "truncated",
        "connection",
        "malformed",
        "timeout",
        "HTTP 307",
    ]
    assert {kind: errors["count"] for kind, errors in point["errors"].items()} == dict.fromkeys(
        kinds, 1
    )
    assert (point["completed"], point["output_tokens"], point["errors"]["HTTP 429"]["example"]) == (
        1,
        4,
        "full",
    )


def test_a_sweep_ends_where_nothing_succeeds(bench, mock, tmp_path):
    async def script(request, body):
        return web.Response(status=400, text="too long") if body["max_tokens"] > 1 else None

    mock.script = script
    with pytest.raises(PlaitError, match="no request succeeded at 1 stream"):
        bench("--max-concurrency 1,2 --num-prompts 2")
    assert len(mock.bodies) == PROBES + 2 and "too long" in (tmp_path / "out.html").read_text()


def test_a_model_that_reads_only_dna_is_sent_bases(bench, mock, tmp_path):
    async def script(request, body):
        try:
            read_dna(body["prompt"], "prompt")
        except RequestError as error:
            return web.json_response({"error": {"message": str(error)}}, status=400)
        return None

    mock.script = script
    (tmp_path / "d.jsonl").write_text('{"prompt": "GATTACA"}')
    for flags in ("", "--dataset-path d.jsonl"):
        results = bench(f"--max-concurrency 1 --num-prompts 2 {flags}")
        assert results["points"][0]["completed"] == 2 and "only DNA" in results["notes"][0]
    assert mock.bodies[-1]["prompt"].endswith("GATTACA")


def test_a_strict_server_without_usage(bench, mock):
    async def script(request, body):
        if unknown := [name for name in ("stream_options", "ignore_eos") if name in body]:
            return web.json_response({"detail": f"unknown field '{unknown[0]}'"}, status=422)
        if "max_tokens" in body:
            return web.json_response(
                {"error": "max_tokens is gone: use max_completion_tokens"}, status=400
            )
        return None

    mock.script, mock.usage = script, False
    results = bench("--backend openai-chat --num-prompts 2")
    (point,) = results["points"]
    assert (point["output_tokens"], point["input_tokens"], len(results["notes"])) == (8, None, 5)
    assert any("no usage" in note for note in point["notes"])


def test_secrets_stay_out_and_text_stays_text(bench, mock, tmp_path, capsys):
    hostile = "<script>x</script>[red]$\\x$\x1b[2J\u202e"

    async def script(request, body):
        quoted = (
            f"{request.headers['Authorization']} {request.headers['X-Key']} {request.query['k']} "
            f"{hostile}"
        )
        return (
            web.json_response({"why": quoted}, status=500)
            if len(mock.bodies) > PROBES + 1
            else None
        )

    mock.script, mock.model = script, hostile
    flags = (
        '--api-key sk"SECRET --header X-Key=2SECRET2 --endpoint /v1/completions?k=3SECRET3 '
        "--num-prompts 2"
    )
    bench(flags, "--label", hostile)
    assert (
        mock.headers[-1]["Authorization"] == 'Bearer sk"SECRET'
        and mock.bodies[-1]["model"] == hostile
    )
    terminal, page = "".join(capsys.readouterr()), (tmp_path / "out.html").read_text()
    for text in terminal, page, (tmp_path / "out.json").read_text():
        assert "*** *** ***" in text and not any(
            bad in text for bad in ("SECRET", "\x1b", "\u202e")
        )
    assert (
        "<script>x</script>[red]" in terminal
        and "&lt;script&gt;x" in page
        and "<script" not in page
    )


def test_a_report_compares_runs(bench, tmp_path):
    bench("--num-prompts 1 --label before")
    (tmp_path / "out.json").rename(tmp_path / "before.json")
    bench("--num-prompts 1 --label after --compare before.json")
    page = (tmp_path / "out.html").read_text()
    assert "before</h2>" in page and "after</h2>" in page and "runs differ" not in page
    bench("--num-prompts 1 --no-ignore-eos --compare before.json")
    assert "runs differ" in (tmp_path / "out.html").read_text()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--max-concurrency 1,0", "whole numbers above 0"),
        ("--request-rate nan", "numbers above 0"),
        ("--request-rate inf", "needs --max-concurrency"),
        ("--duration inf", "--duration"),
        ("--max-concurrency 1,2 --num-prompts 1,2,3", "one for each point"),
        ("--max-concurrency 99999999", "at most"),
        ("--input-len 99999999999", "at most"),
        ("--goodput ttft=5", "ttft:500"),
        ("--extra-body [1]", "JSON object"),
        ("--header nothing", "NAME=VALUE"),
        ("--api-key é", "ASCII"),
        ("--turns 2 --backend openai", "openai-chat"),
        ("--backend openai-chat --endpoint /v1/completions", "does not fit"),
        ("--dataset-name sharegpt", "random, or custom"),
        ("--dataset-path absent.jsonl", "cannot read"),
        ("--dataset-path out.json", "would overwrite"),
        ("--compare future.json", "format version 2"),
        ("--result-filename future.json/a.json", "cannot write"),
        ("--result-filename .", "is a folder"),
    ],
)
def test_mistakes_are_refused_before_any_request(bench, mock, tmp_path, flags, message):
    (tmp_path / "future.json").write_text('{"format_version": 2}')
    with pytest.raises(PlaitError, match=message):
        bench(flags)
    assert not mock.bodies


def test_a_missing_extra_is_one_line(bench, mock, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(PlaitError, match=r"needs matplotlib: pip install 'plait\[bench\]'"):
        bench("--num-prompts 1")
    assert not mock.bodies


def test_a_wrong_address_or_route_is_one_line(bench, mock):
    with socket.socket() as deaf, pytest.raises(PlaitError, match="cannot reach"):
        deaf.bind(("127.0.0.1", 0))
        bench("", url=f"127.0.0.1:{deaf.getsockname()[1]}")
    with pytest.raises(PlaitError, match=r"HTTP 404.*give --model"):
        bench("", url=f"{mock.url}/elsewhere")
    with pytest.raises(PlaitError, match=r"a first request to .* failed with HTTP 404"):
        bench("--endpoint /elsewhere")
    with pytest.raises(PlaitError, match="cannot hold a login"):
        bench("", url=mock.url.replace("//", "//me:secret@"))


@pytest.mark.parametrize(
    "stop", [signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.slow)]
)
def test_ctrl_c_keeps_what_was_measured_and_torch_is_not_needed(mock, tmp_path, stop):
    async def script(request, body):
        await asyncio.sleep(600 if len(mock.bodies) > PROBES + 2 + 3 else 0)

    mock.script = script
    code = "import sys; sys.modules['torch'] = None; from plait.cli import main; main()"
    flags = (
        f"--base-url {mock.url} {SHORT} --max-concurrency 1,2,3 --num-prompts 2,9,9 --goodput "
        "ttft:9000"
    ).split()
    command = [
        sys.executable,
        "-c",
        code,
        "bench",
        "serve",
        *flags,
        "--result-filename",
        tmp_path / "out.json",
    ]
    with subprocess.Popen(command, cwd=ROOT) as process:
        try:
            wait_until(
                lambda: len(mock.bodies) == PROBES + 2 + 5 or process.poll() is not None,
                "both streams hang",
            )
            process.send_signal(stop)
            assert process.wait(120) == 130
        finally:
            process.kill()
    points = json.loads((tmp_path / "out.json").read_text())["points"]
    assert [(p["completed"], p["unfinished"], p["interrupted"]) for p in points] == [
        (2, 0, False),
        (3, 2, True),
    ]
    assert (tmp_path / "out.html").read_text().count("data:image/svg+xml") == 5


@pytest.mark.slow
def test_its_counts_are_those_of_plait_serve(bench, tmp_path):
    with serving(write_checkpoint(tmp_path / "model"), "--device", "cpu") as server:
        names = "prompt_tokens_total", "generation_tokens_total", "prefix_cache_hits_total"
        sweep = "--max-concurrency 1,2 --num-prompts 6 --temperature 0"
        fresh = bench(f"{sweep} --input-len 200", url=server.url)["points"]
        assert [point["cached_tokens"] for point in fresh] == [0, 0]
        assert fresh[0]["input_tokens"] == pytest.approx(6 * 200, rel=0.05)
        for flags in "--random-prefix-len 200", "--turns 3 --input-len 100":
            before = np.array([server.metric(name) for name in names])
            points = bench(f"{sweep} {flags}", url=server.url)["points"]
            prompt, output, hits = np.array([server.metric(name) for name in names]) - before
            assert output - PROBES == sum(point["output_tokens"] for point in points) == 2 * 6 * 4
            assert 0 < hits == sum(point["cached_tokens"] for point in points) < prompt
