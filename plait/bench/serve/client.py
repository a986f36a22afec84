"""The HTTP side: sends requests, names their failures, and blanks the keys that errors quote."""

import asyncio
import json
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from time import perf_counter
from typing import Any, Self, TypeVar
from urllib.parse import parse_qsl, quote

import aiohttp
import msgspec

from plait.bench.serve.options import Target
from plait.bench.serve.stream import Failure, Sample, StreamParser, error_message
from plait.errors import PlaitError

# Below servers' usual 5, so that no request meets a connection that is being closed.
KEEP_ALIVE_SECONDS = 2
LINGER_SECONDS = 0.1  # for the end of a body after [DONE], which lets the connection be used again
LISTING_SECONDS = 30
METRICS_SECONDS = 5
MOST_MESSAGE_CHARACTERS, MOST_ERROR_BYTES, MOST_LISTING_BYTES = 300, 1 << 16, 16 << 20

Reply = TypeVar("Reply")


class _Model(msgspec.Struct):
    id: str


class _Models(msgspec.Struct):
    data: list[_Model]


def printable(text: str) -> str:
    """One line that cannot steer a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in " ".join(text.split()))


class Client:
    """One server as the load test calls it, through completions or chat."""

    def __init__(self, target: Target, *, chat: bool, fields: dict[str, Any]) -> None:
        self.target, self.chat, self.fields = target, chat, dict(fields)
        self.model = target.model
        self.length_field = "max_tokens"
        path = target.endpoint or ("v1/chat/completions" if chat else "v1/completions")
        self._url = f"{target.root}/{path.lstrip('/')}"
        # Without the query, where some servers take a key.
        self.url, _, query = self._url.partition("?")
        self._secrets = _secret_pattern(target.headers, query)

    async def __aenter__(self) -> Self:
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_ALIVE_SECONDS),
            headers={"content-type": "application/json", "accept-encoding": "identity"}
            | self.target.headers,
            timeout=aiohttp.ClientTimeout(),
            # A balancer's cookie would pin every stream to one replica.
            cookie_jar=aiohttp.DummyCookieJar(),
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    def scrub(self, text: str) -> str:
        """Text that is fit to show and to store: servers quote keys in their errors."""
        text = self._secrets.sub("***", text)
        return printable(text[:MOST_MESSAGE_CHARACTERS]) + "…" * (
            len(text) > MOST_MESSAGE_CHARACTERS
        )

    async def connect(self, wait_seconds: float) -> None:
        """Waits for the server to come up, and takes its first model unless one was named."""
        url, deadline = f"{self.target.root}/v1/models", perf_counter() + wait_seconds
        while True:
            try:
                async with self._call("GET", url) as reply:
                    status, body = reply.status, await _read(reply, MOST_LISTING_BYTES)
                if status not in (502, 503) or perf_counter() > deadline:
                    break
            except (aiohttp.ClientError, OSError) as error:
                if perf_counter() > deadline:
                    cause = self.scrub(str(error)) or "no answer"
                    raise PlaitError(f"cannot reach {self.target.root}: {cause}") from None
            await asyncio.sleep(0.25)
        if self.model is None:
            try:
                self.model = msgspec.json.decode(body, type=_Models).data[0].id
            except (ValueError, IndexError, RecursionError):
                advice = "check --api-key" if status in (401, 403) else "give --model"
                cause = f"HTTP {status}: {self.scrub(error_message(body))}"
                raise PlaitError(f"{url} lists no model ({cause}); {advice}") from None

    async def is_up(self) -> bool:
        """Whether the server has started. Until then it refuses connections, or says 502 or 503."""
        try:
            async with self._call("GET", f"{self.target.root}/v1/models") as reply:
                return reply.status not in (502, 503)
        except (aiohttp.ClientError, OSError):
            return False

    async def ask(self, route: str, body: dict[str, Any], kind: type[Reply]) -> Reply | None:
        """The reply of a route that not every server has; None unless it is of this kind."""
        url, data = f"{self.target.root}/{route}", msgspec.json.encode({"model": self.model} | body)
        try:
            async with self._call("POST", url, data) as reply:
                if reply.status != 200:
                    return None
                return msgspec.json.decode(await _read(reply, MOST_LISTING_BYTES), type=kind)
        except (aiohttp.ClientError, OSError, ValueError, RecursionError):
            return None

    async def metrics(self) -> str:
        """The server's Prometheus metrics, or nothing where it does not give them."""
        url = f"{self.target.root}/metrics"
        try:
            async with self._call("GET", url, seconds=METRICS_SECONDS) as reply:
                body = await _read(reply, MOST_LISTING_BYTES) if reply.status == 200 else b""
        except (aiohttp.ClientError, OSError):
            return ""
        return body.decode(errors="replace")

    async def send(self, request: dict[str, Any], sample: Sample) -> str:
        """Fills in `sample` as the reply arrives, and returns a chat's text."""
        body: dict[str, Any] = {
            "model": self.model,
            self.length_field: sample.max_tokens,
            "stream": True,
        }
        body |= {"stream_options": {"include_usage": True}} | request | self.fields
        data = msgspec.json.encode(
            {name: value for name, value in body.items() if value is not None}
        )
        parser = StreamParser(sample)
        try:
            async with asyncio.timeout(self.target.timeout):
                await self._stream(data, parser)
        except Failure as failure:
            sample.error, sample.message = failure.kind, self.scrub(failure.message)
        except TimeoutError:
            sample.error = "timeout"
            sample.message = f"no whole reply within {self.target.timeout:g} s"
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError) as error:
            sample.error = "truncated" if sample.chunks else "connection"
            sample.message = self.scrub(str(error) or type(error).__name__)
        return parser.reply

    def adapt(self, refused: Sample) -> str | None:
        """Gives up the optional field that a strict server's refusal names first, and says what
        that costs.
        """
        if refused.error not in ("HTTP 400", "HTTP 422"):
            return None
        for name in re.findall(r"\w+", refused.message):
            if name == "ignore_eos" and self.fields.pop(name, None):
                return "The server refuses ignore_eos, so replies may end early."
            if name == "stream_options" and name not in self.fields:
                self.fields[name] = None
                return "The server refuses stream_options."
            if name == "max_completion_tokens" and self.length_field != name:
                self.length_field = name
                return "The server wants max_completion_tokens in place of max_tokens."
        return None

    @asynccontextmanager
    async def _call(
        self, method: str, url: str, data: bytes | None = None, seconds: float = LISTING_SECONDS
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """A request beside the load. It follows no redirect, and must be read within `seconds`."""
        async with (
            asyncio.timeout(seconds),
            self._session.request(method, url, data=data, allow_redirects=False) as reply,
        ):
            yield reply

    async def _stream(self, data: bytes, parser: StreamParser) -> None:
        async with self._session.post(self._url, data=data, allow_redirects=False) as reply:
            if reply.status != 200:
                message = error_message(await _read(reply, MOST_ERROR_BYTES))
                raise Failure(f"HTTP {reply.status}", message or reply.reason or "")
            if reply.content_type in ("application/json", "text/html"):
                raise Failure(
                    "malformed",
                    f"not a stream: {error_message(await _read(reply, MOST_ERROR_BYTES))}",
                )
            while not parser.done and (piece := await reply.content.readany()):
                parser.feed(piece, perf_counter())
            parser.close(perf_counter())
            with suppress(TimeoutError, aiohttp.ClientError):
                async with asyncio.timeout(LINGER_SECONDS):
                    await reply.content.readany()


async def _read(reply: aiohttp.ClientResponse, most: int) -> bytes:
    try:
        return await reply.content.readexactly(most)
    except asyncio.IncompleteReadError as short:
        return short.partial


def _secret_pattern(headers: dict[str, str], query: str) -> re.Pattern[str]:
    """The key, and any header or query value long enough to be one, as itself and as JSON and URLs
    write it.
    """
    secrets = {value for _, value in [*headers.items(), *parse_qsl(query)] if len(value) >= 8}
    secrets |= {query, *headers.get("authorization", "").split()[-1:]}
    forms = {
        form
        for secret in secrets
        if secret
        for form in (secret, json.dumps(secret)[1:-1], quote(secret, ""))
    }
    return re.compile("|".join(map(re.escape, sorted(forms, key=len, reverse=True))) or "(?!)")
