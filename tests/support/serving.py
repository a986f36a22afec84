"""Servers on loopback for tests: the real command, and the real app over an engine that follows a
script.
"""

import asyncio
import json
import re
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import httpx
import uvicorn
from prometheus_client.parser import text_string_to_metric_families

import plait
from plait.scheduler.messages import Abort, Logprob, Output, Ready, Stats, StepOutput
from tests.support.thread_transport import ThreadTransport

ROOT = Path(__file__).parents[2]
END_OF_TURN = 4  # in tests.support.checkpoints


def reasoning_template(call):
    """ChatML with tools and reasoning, whose guide shows `call` as the way to call a tool."""
    return (
        "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}\n" + call + "<|im_end|>\n{% endif %}"
        "{% for message in messages %}<|im_start|>{{ message.role }}\n"
        "{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif "
        "%}"
        "{{ message.content }}"
        "{% for call in message.tool_calls %}"
        "[{{ call.function.name }} {{ call.function.arguments | tojson }}]{% endfor %}"
        "<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n"
        "{{ '<think></think>' if enable_thinking is false else '<think>\\n' }}{% endif %}"
    )


TEMPLATES = {
    "xml": reasoning_template("<tool_call><function=NAME></function></tool_call>"),
    "hermes": reasoning_template("<tool_call>JSON</tool_call>"),
    "nano_v2": reasoning_template("<TOOLCALL>[JSON]</TOOLCALL>"),
}


def tool(name="get_time", strict=None, **properties):
    """A tool whose parameters are all required."""
    properties = properties or {"city": {"type": "string"}}
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    function = {"name": name, "description": "Does it.", "parameters": parameters}
    return {"type": "function", "function": function | ({"strict": strict} if strict else {})}


def xml_call(name, **values):
    parameters = "".join(
        f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items()
    )
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def wait_until(condition, what, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.01)
    return result


def _refuse_constant(name):
    raise AssertionError(f"{name} is not JSON")


class Server:
    """A client of one server."""

    def __init__(self, url, **headers):
        self.url = url
        self.http = httpx.Client(
            base_url=url, timeout=120, headers=headers, trust_env=False, transport=ThreadTransport()
        )

    def post(self, path, body):
        return self.http.post(path, content=json.dumps(body))

    def ok(self, path, body):
        response = self.post(path, body)
        assert response.status_code == 200, response.text
        return json.loads(response.text, parse_constant=_refuse_constant)

    def complete(self, prompt, **fields):
        return self.ok("/v1/completions", {"prompt": prompt, **fields})

    def chat(self, text="Hi", **fields):
        return self.ok(
            "/v1/chat/completions", {"messages": [{"role": "user", "content": text}], **fields}
        )

    def stream(self, path, body):
        """The chunks of an OpenAI stream, whose framing is checked."""
        response = self.post(path, {**body, "stream": True})
        assert response.status_code == 200, response.text
        assert response.headers["content-type"].startswith("text/event-stream")
        *events, done, nothing = response.text.split("\n\n")
        assert (done, nothing) == ("data: [DONE]", "")
        assert all(event.startswith("data: {") and "\n" not in event for event in events)
        return [
            json.loads(event.removeprefix("data: "), parse_constant=_refuse_constant)
            for event in events
        ]

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [
            sample
            for family in families
            for sample in family.samples
            if sample.name.split(":")[1] == name
        ]
        (value,) = [sample.value for sample in samples if labels.items() <= sample.labels.items()]
        return value

    def wait_until_idle(self):
        gauges = (
            "num_requests_running",
            "num_requests_waiting",
            "kv_cache_usage_perc",
            "state_slots",
        )
        wait_until(lambda: not any(map(self.metric, gauges)), "the pool balances", seconds=30)

    def open_request(self, path, body, sent=None):
        """A bare connection with a request sent on it, or only `sent` bytes of its body, for the
        test to drop.
        """
        data = json.dumps(body).encode()
        connection = socket.create_connection(
            ("127.0.0.1", int(self.url.rpartition(":")[2])), timeout=60
        )
        head = b"POST %b HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n" % (
            path.encode(),
            len(data),
        )
        connection.sendall(head + data[:sent])
        return connection


@contextmanager
def serving(model, *flags, env=None):
    """`plait serve` on a free port. The server has `process` and `log()`."""
    with tempfile.NamedTemporaryFile("w+") as log:
        command = [
            sys.executable,
            "-m",
            "plait",
            "serve",
            str(model),
            "--port",
            "0",
            *map(str, flags),
        ]
        process = subprocess.Popen(command, cwd=ROOT, env=env, stdout=log, stderr=log)
        read_log = Path(log.name).read_text

        def announced():
            assert process.poll() is None, read_log()
            return re.search(r"at (http://\S+),", read_log())

        try:
            server = Server(wait_until(announced, "the server is ready", seconds=600)[1])
            server.process, server.log = process, read_log
            with server.http:
                yield server
        finally:
            process.send_signal(2)
            try:
                process.wait(30)
            finally:
                process.kill()


class ScriptedEngine:
    """Stands in for `EngineClient`.

    Each request is given `script`, `stride` tokens a step, and then a stop id.
    """

    def __init__(self):
        self.script, self.stride, self.fail_after = [], 1, None
        self.requests, self.aborted = [], []
        self._running = {}
        self._ready = self.paused = False

    def send(self, messages):
        for message in messages:
            if isinstance(message, Abort):
                self.aborted.append(message.id)
                self._running.pop(message.id, None)
            else:
                self.requests.append(message)
                self._running[message.id] = self._outputs(message)
        self._work.set()

    async def receive(self):
        if not self._ready:
            self._ready, self._work = True, asyncio.Event()
            return [Ready(max_model_len=2048, vocab_size=384, max_num_seqs=8, sees=True)]
        await asyncio.sleep(0)
        while self.paused or not self._running:
            self._work.clear()
            await (asyncio.sleep(0.01) if self.paused else self._work.wait())
        outputs = [next(outputs) for outputs in self._running.values()]
        for output in outputs:
            if output.finish_reason:
                del self._running[output.id]
        return [StepOutput(outputs, Stats())]

    def close(self):
        pass

    def _outputs(self, request):
        tokens = [*self.script, END_OF_TURN][: request.sampling.max_tokens]
        for start in range(0, max(len(tokens), 1), self.stride):
            if self.fail_after is not None and start >= self.fail_after:
                yield Output(request.id, [], "error", error="the logits are not finite")
            output = Output(request.id, tokens[start : start + self.stride])
            if request.sampling.logprobs is not None:
                output.logprobs = [
                    Logprob(-0.5, [token, 9], [-0.5, float("-inf")]) for token in output.tokens
                ]
            if request.sampling.prompt_logprobs is not None and start == 0:
                output.prompt_logprobs = [Logprob(-0.5) for _ in request.prompt[1:]]
            if start + self.stride >= len(tokens):
                output.finish_reason = "stop" if tokens[-1:] == [END_OF_TURN] else "length"
            yield output


@contextmanager
def hosting(app):
    """Any ASGI app under uvicorn, in a thread. Yields its URL."""
    host = uvicorn.Server(uvicorn.Config(app, port=0, log_config=None, ws="none"))
    thread = threading.Thread(target=host.run)
    thread.start()
    try:
        wait_until(lambda: host.started or not thread.is_alive(), "the app has started")
        yield f"http://127.0.0.1:{host.servers[0].sockets[0].getsockname()[1]}"
    finally:
        host.should_exit = True
        thread.join()


@contextmanager
def scripted(model, **options):
    """The server has `engine`, `say(text)` to set the script, and `prompt()`, the text of the last
    prompt.
    """
    engine, app = ScriptedEngine(), plait.create_app(model, **options)
    with ExitStack() as stack:
        with mock.patch("plait.server.service.EngineClient", lambda options, place: engine):
            server = Server(stack.enter_context(hosting(app)))
        tokenizer = app.state.service.frontend.tokenizer

        def say(text, stride=1, fail_after=None):
            engine.script = tokenizer.encode(text).ids if isinstance(text, str) else text
            engine.stride, engine.fail_after = stride, fail_after

        server.engine, server.say, server.tokenizer = engine, say, tokenizer
        server.service = app.state.service
        server.prompt = lambda: tokenizer.decode(engine.requests[-1].prompt)
        with server.http:
            yield server
