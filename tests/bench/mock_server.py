"""An OpenAI-compatible server with known delays, which counts a word as `tokens_per_word` tokens.

python -m tests.bench.mock_server PORT FIRST_MS GAP_MS
"""

import asyncio
import json
import sys
import threading
from contextlib import contextmanager

from aiohttp import web


def event(value):
    return b"data: %b\n\n" % json.dumps(value).encode()


class Mock:
    """`script(request, body)` may return a response to send in place of the usual one."""

    def __init__(self, first=0.0, gap=0.0):
        self.first, self.gap = first, gap
        self.tokens_per_word, self.usage, self.model, self.script = 1, True, "mock", None
        self.bodies, self.headers = [], []
        self.tokenizer = None  # with one, it has /tokenize and /detokenize
        self.metrics = None  # with this function, it has /metrics
        self.running = self.peak = 0

    def app(self):
        app = web.Application()
        app.router.add_get("/v1/models", self.models)
        app.router.add_get("/health", self.models)
        app.router.add_get("/metrics", self.scrape)
        app.router.add_post("/v1/completions", self.generate)
        app.router.add_post("/v1/chat/completions", self.generate)
        app.router.add_post("/{route:(de)?tokenize}", self.tokenize)
        return app

    async def tokenize(self, request):
        body = await request.json()
        if self.tokenizer is None:
            raise web.HTTPNotFound
        if "prompt" in body:
            return web.json_response({"tokens": self.tokenizer.encode(body["prompt"]).ids})
        if max(body["tokens"]) >= self.tokenizer.get_vocab_size():
            raise web.HTTPBadRequest
        return web.json_response({"prompt": self.tokenizer.decode(body["tokens"])})

    async def scrape(self, request):
        if self.metrics is None:
            raise web.HTTPNotFound
        return web.Response(body=self.metrics())

    async def models(self, request):
        return web.json_response({"data": [{"id": self.model}]})

    async def generate(self, request):
        start, body = asyncio.get_running_loop().time(), await request.json()
        self.bodies.append(body)
        self.headers.append(request.headers)
        if self.script and (response := await self.script(request, body)) is not None:
            return response
        self.running += 1
        self.peak = max(self.peak, self.running)
        try:
            return await self.stream(request, body, start)
        finally:
            self.running -= 1

    async def stream(self, request, body, start):
        chat, count = "messages" in body, body.get("max_tokens") or body["max_completion_tokens"]
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        if chat:
            await response.write(
                event({"choices": [{"index": 0, "delta": {"role": "assistant", "content": ""}}]})
            )
        output = {"index": 0, "delta": {"content": " la"}} if chat else {"index": 0, "text": " la"}
        head = {
            "id": f"cmpl-{len(self.bodies):032}",
            "object": "chunk",
            "created": 1,
            "model": self.model,
        }
        middle, last = (
            event(head | {"choices": [output | {"finish_reason": why}]}) for why in (None, "length")
        )
        for index in range(count):
            await asyncio.sleep(
                start + self.first + index * self.gap - asyncio.get_running_loop().time()
            )
            await response.write(last if index == count - 1 else middle)
        if self.usage:
            prompt = str(
                [m["content"] for m in body["messages"]] if chat else [body["prompt"]]
            ).count(" ")
            usage = {"prompt_tokens": 3 + prompt * self.tokens_per_word, "completion_tokens": count}
            await response.write(event({"choices": [], "usage": usage}))
        await response.write_eof(b"data: [DONE]\n\n")
        return response


@contextmanager
def running(mock):
    """Serves `mock` from a thread, and sets its `url`."""
    loop = asyncio.new_event_loop()
    runner = web.AppRunner(
        mock.app(), handler_cancellation=True, shutdown_timeout=0.1, access_log=None
    )
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0, backlog=1024).start())
    mock.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    try:
        yield mock
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


if __name__ == "__main__":
    port, first_ms, gap_ms = map(float, sys.argv[1:])
    web.run_app(
        Mock(first_ms / 1000, gap_ms / 1000).app(), host="127.0.0.1", port=int(port), backlog=1024
    )
