"""The control routes of a live server, and the same calls on `plait.LLM`."""

import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import partial

import httpx
import pytest
import torch
import torch.distributed as dist
from fastapi.testclient import TestClient
from msgspec.structs import replace

import plait
from plait.errors import PlaitError
from plait.server.api.control_access import check_listener
from plait.server.service import ServerOptions
from tests.support.driver import TOLERANCE, random_tokens
from tests.support.reference import reference_logits
from tests.support.serving import ScriptedEngine, Server, scripted, serving, wait_until
from tests.support.updates import copy_with, old_and_new, weights_in, write_adapter

PROMPT = random_tokens(150, 0)
KEY = {"Authorization": "Bearer k"}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return old_and_new(tmp_path_factory.mktemp("control"), "moe")


def start(folder, *flags):
    return serving(folder, "--enable-control-api", "--device", "cpu", *flags)


@pytest.fixture(scope="module")
def _server(folders):
    with start(folders[0], "--api-key", "k") as server:
        keyed = Server(server.url, **KEY)
        with keyed.http:
            yield keyed


@pytest.fixture
def server(_server, folders):
    _server.ok("/update_weights_from_disk", {"model_path": str(folders[0])})
    return _server


def expected(folder, tokens):
    logprobs = reference_logits(folder, PROMPT + tokens).log_softmax(1)[len(PROMPT) - 1 : -1]
    return pytest.approx(logprobs[range(len(tokens)), tokens].tolist(), abs=TOLERANCE)


def assert_serves(server, folder):
    fields = {"max_tokens": 3, "n": 4, "logprobs": 0, "return_token_ids": True}
    choices = server.complete(PROMPT, ignore_eos=True, **fields)["choices"]
    for choice in choices:
        assert choice["logprobs"]["token_logprobs"] == expected(folder, choice["token_ids"])
    return choices[0]


def refusal(response, status=400):
    assert response.status_code == status, response.text
    return response.json()["error"]["message"]


class Trainer:
    """The sending side of a transfer."""

    def __init__(self, server):
        self.server, size = server, 1 + server.http.get("/get_world_size").json()["world_size"]
        self.store = dist.TCPStore("127.0.0.1", 0, size, True, wait_for_workers=False)
        info = {"master_address": "127.0.0.1", "master_port": self.store.port, "backend": "gloo"}
        body = {"init_info": info | {"rank_offset": 1, "world_size": size}}
        with ThreadPoolExecutor(1) as thread:
            joined = thread.submit(server.ok, "/init_weight_transfer_engine", body)
            self.group = dist.ProcessGroupGloo(self.store, 0, size, timedelta(seconds=30))
            joined.result()

    def send(self, tensors, die_after=None):
        info = {
            "names": list(tensors),
            "dtype_names": [str(each.dtype).removeprefix("torch.") for each in tensors.values()],
            "shapes": [list(each.shape) for each in tensors.values()],
        }
        with ThreadPoolExecutor(1) as thread:
            reply = thread.submit(self.server.post, "/update_weights", {"update_info": info})
            for tensor in list(tensors.values())[:die_after]:
                self.group.broadcast(tensor, 0).wait()
            if die_after is not None:
                del self.group
            return reply.result()


def test_the_routes_need_their_flag_the_key_and_no_foreign_page(script, server):
    assert script.post("/pause", {}).status_code == 404
    assert httpx.post(f"{server.url}/sleep").status_code == 401
    assert refusal(server.http.post("/sleep", headers={"Origin": "http://page.example"}), 403)
    assert "level" in refusal(server.post("/sleep?level=3", {}))
    assert "model_path" in refusal(server.post("/update_weights_from_disk", {}))
    assert "/sleep" in server.http.get("/openapi.json").json()["paths"]


@pytest.mark.parametrize(
    ("options", "client", "host", "origin", "admitted"),
    [
        ({}, "127.0.0.1", "localhost", None, True),
        ({}, "::ffff:127.0.0.1", "localhost", "http://localhost", True),
        ({}, "192.0.2.1", "localhost", None, False),
        ({"allow_keyless_control": True}, "192.0.2.1", "gpu.test", None, True),
        ({"api_key": "k"}, "192.0.2.1", "gpu.test", "http://gpu.test", True),
        ({}, "127.0.0.1", "localhost", "null", False),
        ({}, "127.0.0.1", "localhost", "http://localhost:3000", False),
        ({}, "127.0.0.1", "rebound.test", "http://rebound.test", False),
        ({"allowed_origins": ["*"]}, "127.0.0.1", "localhost", "http://a.test", False),
        ({"allowed_origins": ["http://a.test"]}, "127.0.0.1", "localhost", "http://a.test", False),
    ],
)
def test_without_a_key_only_local_programs_have_control(options, client, host, origin, admitted):
    app = plait.create_app("never-loaded", enable_control_api=True, **options)
    http = TestClient(app, f"http://{host}", client=(client, 1), headers=KEY)  # with no socket
    response = http.post("/sleep", headers={"Origin": origin} if origin else {})
    assert response.status_code == (503 if admitted else 403)  # the engine has not started


def test_open_routes_are_not_offered_to_a_network_unasked():
    control = partial(ServerOptions, enable_control_api=True)
    for address in ("0.0.0.0", "::", "192.0.2.1"):
        with pytest.raises(PlaitError, match="--api-key, or --allow-keyless-control"):
            check_listener(control(), address)
        for options in (ServerOptions(), control(api_key="k"), control(allow_keyless_control=True)):
            check_listener(options, address)
    check_listener(control(), "::1")


def test_weights_from_a_folder_are_served_and_named(server, folders):
    assert_serves(server, folders[0])
    absent = {"model_path": str(folders[0] / "absent")}
    assert "does not exist" in refusal(server.post("/update_weights_from_disk", absent))
    server.ok("/update_weights_from_disk", {"model_path": str(folders[1]), "weight_version": "s7"})
    choice = assert_serves(server, folders[1])
    assert choice["weight_versions"] == [{"version": "s7", "start": 0, "end": 3}]
    assert server.chat(max_tokens=1)["choices"][0]["weight_versions"][0]["version"] == "s7"
    assert server.http.get("/v1/models").headers["x-weight-version"] == "s7"


@pytest.mark.parametrize("max_tokens", [0, 2])
def test_a_whole_reply_names_every_version_that_computed_it(folders, monkeypatch, max_tokens):
    outputs, versions = ScriptedEngine._outputs, iter(["7", "7", "8"])

    def across_an_update(engine, request):
        version = next(versions)
        return (replace(each, weight_version=version) for each in outputs(engine, request))

    monkeypatch.setattr(ScriptedEngine, "_outputs", across_an_update)
    with scripted(folders[0], enable_control_api=True) as server:
        server.say("Hello")
        body = {"prompt": ["a b", "c d", "e f"], "max_tokens": max_tokens, "echo": True}
        response = server.post("/v1/completions", body | {"logprobs": 0})
    assert response.status_code == 200
    assert response.headers.get_list("x-weight-version") == ["7", "8"]


def test_a_broadcast_in_parts_is_one_update_and_a_bad_one_changes_nothing(server, folders):
    trainer, tensors = Trainer(server), weights_in(folders[1])
    server.ok("/start_weight_update", {})
    assert "unexpected: nonsense" in refusal(trainer.send(tensors | {"nonsense": torch.ones(2)}))
    assert "no weight update is open" in refusal(server.post("/finish_weight_update", {}))
    assert_serves(server, folders[0])

    mistyped = '{"update_info": {"names": ["a"], "dtype_names": ["bool"], "shapes": [[1]]}}'
    for body, message in ((mistyped, "dtype_names"), (mistyped[:-1], "not valid JSON")):
        server.ok("/start_weight_update", {})
        assert refusal(server.http.post("/update_weights", headers={"Origin": "null"}), 403)
        assert trainer.send(dict(list(tensors.items())[:3])).status_code == 200
        assert message in refusal(server.http.post("/update_weights", content=body))
        assert "no weight update is open" in refusal(server.post("/finish_weight_update", {}))
    assert_serves(server, folders[0])

    server.ok("/start_weight_update", {})
    assert "update is open" in refusal(server.post("/v1/completions", {"prompt": "a"}), 503)
    for half in (0, 1):
        assert trainer.send(dict(list(tensors.items())[half::2])).status_code == 200
    server.ok("/finish_weight_update", {})
    assert_serves(server, folders[1])

    server.ok("/start_weight_update", {})
    assert refusal(trainer.send(weights_in(folders[0]), die_after=30))
    assert_serves(server, folders[1])  # nothing had been written


def test_an_adapter_is_served_under_its_own_name_until_it_is_unloaded(server, folders, tmp_path):
    name, base = "backbone.layers.0.mixer.in_proj.weight", folders[0]
    merged = copy_with(base, tmp_path / "merged", write_adapter(tmp_path / "a", base, [name]))
    body = {"lora_name": "a", "lora_path": str(tmp_path / "a")}
    assert refusal(server.post("/v1/unload_lora_adapter", body), 404)
    server.ok("/v1/load_lora_adapter", body)
    assert_serves(server, merged)
    assert refusal(server.post("/v1/completions", {"model": str(base), "prompt": "a"}), 404)
    server.ok("/v1/unload_lora_adapter", body)
    assert_serves(server, base)

    server.ok("/v1/load_lora_adapter", body)
    server.ok("/update_weights_from_disk", {"model_path": str(base)})
    assert refusal(server.post("/v1/completions", {"model": "a", "prompt": "a"}), 404)


def test_each_mode_of_pausing_and_sleeping(server, folders):
    def begin(thread, max_tokens):
        future = thread.submit(server.complete, PROMPT, max_tokens=max_tokens, ignore_eos=True)
        wait_until(lambda: future.done() or server.metric("num_requests_running"), "it runs")
        return future

    with ThreadPoolExecutor(1) as thread:
        for path, undo, tokens, reason in (
            ("/pause", "/resume", 1800, "abort"),
            ("/sleep?mode=wait", "/wake_up", 30, "length"),
        ):
            running = begin(thread, tokens)
            server.ok(path, {})
            assert running.result()["choices"][0]["finish_reason"] == reason
            assert refusal(server.post("/v1/completions", {"prompt": "a"}), 503)
            assert server.http.get("/health").status_code == 200
            server.ok(undo, {})
            server.wait_until_idle()

        server.ok("/sleep?mode=keep", {})
        queued = thread.submit(assert_serves, server, folders[1])
        body = {"model_path": str(folders[1])}
        assert "asleep" in refusal(server.post("/update_weights_from_disk", body))
        assert server.ok("/wake_up?tags=weights", {})["status"] == "sleeping"
        server.ok("/update_weights_from_disk", body)
        time.sleep(0.1)
        assert not queued.done() and server.http.get("/is_sleeping").json()["is_sleeping"]
        server.ok("/wake_up?tags=kv_cache", {})
        queued.result()

    server.ok("/reset_prefix_cache", {})
    usage = server.complete(PROMPT, max_tokens=1)["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] == 0


@pytest.mark.slow
@pytest.mark.parametrize("flags", [("-dp", 2), ("-dp", 2, "--enable-dp-attention")])
def test_every_replica_takes_a_broadcast_and_sleeps(folders, flags):
    with start(folders[0], *flags) as server:
        trainer = Trainer(server)
        assert_serves(server, folders[0])
        server.ok("/start_weight_update", {})
        assert trainer.send(weights_in(folders[1])).status_code == 200
        for path in ("/finish_weight_update", "/sleep", "/wake_up"):
            server.ok(path, {})
        assert_serves(server, folders[1])


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_an_llm_takes_tensors_and_sleeps(folders, ranks):
    def generate():
        params = plait.SamplingParams(max_tokens=3, logprobs=0, ignore_eos=True)
        (output,) = llm.generate([PROMPT], params, use_tqdm=False)[0].outputs
        pairs = zip(output.token_ids, output.logprobs, strict=True)
        return output, [logprobs[token].logprob for token, logprobs in pairs]

    with plait.LLM(folders[0], device="cpu", tensor_parallel_size=ranks) as llm:
        generate()
        with pytest.raises(PlaitError, match="unexpected: nonsense"):
            llm.update_weights({"nonsense": torch.ones(1)})
        llm.update_weights(iter(weights_in(folders[1]).items()), "next")
        with pytest.raises(PlaitError, match="in no checkpoint"):
            llm.load_adapter(None)
        llm.sleep()
        with pytest.raises(PlaitError, match="asleep"):
            generate()
        llm.wake_up()
        output, logprobs = generate()
        assert logprobs == expected(folders[1], output.token_ids)
        assert output.weight_versions[0].version == llm.weight_version == "next"
