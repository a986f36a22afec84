"""How the two processes start and end."""

import json
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.checkpoints import write_checkpoint
from tests.support.serving import ROOT, serving, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]


def engine_of(server):
    """Its process id, and the folder of its sockets."""
    for entry in Path("/proc").glob("[0-9]*"):
        try:
            if f"\nPPid:\t{server.process.pid}\n" in (entry / "status").read_text():
                return int(entry.name), Path(json.loads((entry / "cmdline").read_text().split("\0")[-2])["folder"])
        except OSError:
            continue
    raise AssertionError("the server has no child")


def has_ended(pid):
    try:
        return "\nState:\tZ" in Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return True


def start_request(pool, server, max_tokens):
    reply = pool.submit(server.post, "/v1/completions", {"prompt": "a", "max_tokens": max_tokens, "ignore_eos": True})
    wait_until(lambda: server.metric("generation_tokens_total"), "it is decoding")
    return reply


def test_a_dead_engine_fails_requests_and_health_and_then_the_server(checkpoint):
    with serving(checkpoint, "--device", "cpu") as server, ThreadPoolExecutor(1) as pool:
        reply = start_request(pool, server, 2000)
        os.kill(engine_of(server)[0], signal.SIGKILL)
        for response in (reply.result(), server.http.get("/health"), server.post("/v1/completions", {"prompt": "a"})):
            assert response.status_code == 503 and "killed by signal 9" in response.text
        assert server.process.wait(60) == 1 and "Traceback" not in server.log()


def test_the_engine_dies_with_its_parent_and_leaves_nothing(checkpoint):
    with serving(checkpoint, "--device", "cpu") as server:
        pid, folder = engine_of(server)
        assert folder.stat().st_mode & 0o777 == 0o700
        server.process.kill()
        wait_until(lambda: has_ended(pid), "the engine has ended", seconds=30)
        assert not folder.exists()


@pytest.mark.parametrize(("number", "max_tokens", "status"), [(signal.SIGTERM, 400, 200), (signal.SIGINT, 2000, 503)])
def test_sigterm_drains_and_ctrl_c_does_not(checkpoint, number, max_tokens, status):
    with serving(checkpoint, "--device", "cpu") as server, ThreadPoolExecutor(1) as pool:
        pid, folder = engine_of(server)
        reply = start_request(pool, server, max_tokens)
        for each in (pid, server.process.pid):  # as a terminal or a service manager does
            os.kill(each, number)
        assert reply.result().status_code == status
        assert server.process.wait(60) == 0 and "Traceback" not in server.log()
        assert has_ended(pid) and not folder.exists()


def test_a_failure_to_start_is_one_line(tmp_path):
    def failure(port):
        command = [sys.executable, "-m", "plait", "serve", tmp_path, "--device", "cpu", "--port", str(port)]
        result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
        assert result.returncode == 1
        (line,) = result.stderr.splitlines()
        return line

    (write_checkpoint(tmp_path) / "model.safetensors").write_bytes(b"cut short")
    assert "model.safetensors" in failure(0)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "in use" in failure(taken.getsockname()[1])
