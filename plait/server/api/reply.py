"""Running a request's choices and sending the result, whole or as server-sent events."""

import asyncio
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from plait.server import costs
from plait.server.admission import Overloaded
from plait.server.api.errors import ApiError
from plait.server.api.keep_alive import KeptAlive
from plait.server.dispatcher import Generation, GenerationError
from plait.server.lanes import Lane
from plait.server.schemas import limits
from plait.server.service import Service
from plait.server.text.choice import Choice, Delta

STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
VERSIONS_USED = "plait.weight_versions"  # in the ASGI scope of a whole reply, for its header
_TOKENS_AT_ONCE = 1024  # more are written in a thread, as they would hold up the other streams
_LOGPROBS_A_TOKEN = 16
_FLOAT_BYTES_AT_ONCE = 2**20  # more scores or embeddings make a large reply


def event(data: Any) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(data)


def named_event(name: str, /, **fields: Any) -> bytes:
    return b"event: %b\n%b" % (name.encode(), event({"type": name, **fields}))


class Reply(ABC):
    """One API's way of writing a request's result."""

    def __init__(self, choices: Sequence[Choice], model: str, stream: bool, id_prefix: str) -> None:
        self.choices = choices
        self.model = model
        self.stream = stream
        self.id = id_prefix + secrets.token_hex(12)
        self.created = int(time.time())

    @abstractmethod
    def whole(self, results: Sequence[Delta]) -> msgspec.Struct:
        """The unstreamed reply, from one joined delta for each choice."""

    @abstractmethod
    def events(self, delta: Delta) -> bytes: ...

    def tokens_in(self, deltas: Sequence[Delta]) -> int:
        """About how many their events hold, with a long list of alternatives as several."""
        logprobs = sum(costs.count_logprobs(delta.logprobs) for delta in deltas)
        return len(deltas) + logprobs // _LOGPROBS_A_TOKEN

    @abstractmethod
    def closing_events(self) -> bytes: ...

    @abstractmethod
    def error_events(self, error: ApiError) -> bytes: ...


class UnstreamedReply(Reply):
    """The reply of a route that has no stream, and so is never asked for events."""

    def __init__(self, choices: Sequence[Choice], model: str) -> None:
        super().__init__(choices, model, False, "")

    def events(self, delta: Delta) -> bytes:
        raise NotImplementedError

    def closing_events(self) -> bytes:
        raise NotImplementedError

    def error_events(self, error: ApiError) -> bytes:
        raise NotImplementedError


class ReplyResponse(Response):
    """The ASGI response that runs a reply's choices and sends the result.

    The request is in the engine only while this runs, so a client that leaves frees its memory.
    """

    def __init__(self, reply: Reply, service: Service, arrived: float) -> None:
        super().__init__()
        self._reply, self._service, self._arrived = reply, service, arrived
        self._dispatcher = service.dispatcher

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._dispatcher.generate(self._reply.choices, self._arrived) as generation:
            watcher = asyncio.create_task(_abandon_on_disconnect(receive, generation))
            try:
                if self._reply.stream:
                    return await self._stream(generation, send)
                response = await self._whole(generation, scope["path"])
                used = (each for choice in self._reply.choices for each in choice.versions_used)
                scope[VERSIONS_USED] = list(dict.fromkeys(used))
            finally:
                watcher.cancel()
        return await response(scope, receive, send)

    async def _stream(self, generation: Generation, send: Send) -> None:
        reply = self._reply
        await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        try:
            with KeptAlive(send) as stream:
                while deltas := await generation.get():
                    events = map(reply.events, deltas)
                    if reply.tokens_in(deltas) > _TOKENS_AT_ONCE:
                        body = await asyncio.to_thread(b"".join, events)
                    else:
                        body = b"".join(events)
                    if body:
                        await stream.write(body)
            last = b"" if generation.abandoned else reply.closing_events()
        except GenerationError as error:
            last = reply.error_events(self._as_api_error(error))
        await send({"type": "http.response.body", "body": last})

    async def _whole(self, generation: Generation, path: str) -> Response:
        service = self._service
        try:
            with service.admission.gathering() as grown:
                gathered, logprobs = await self._gather(generation, grown)
                if generation.abandoned:
                    return Response(status_code=499)
                floats = sum(len(choice.floats) for choice in self._reply.choices)
                large = logprobs > limits.LARGE_REPLY_LOGPROBS or floats > _FLOAT_BYTES_AT_ONCE
                lane = Lane.LARGE_REPLY if large else Lane.QUICK
                body = await service.lanes.run(lane, lambda: self._encode(gathered))
        except GenerationError as error:
            return self._as_api_error(error).response(path)
        except Overloaded as error:
            service.metrics.refused += 1
            return ApiError.overloaded(str(error)).response(path)
        return Response(body, media_type="application/json")

    async def _gather(
        self,
        generation: Generation,
        grown: Callable[[int], None],
    ) -> tuple[list[list[Delta]], int]:
        """Each choice's deltas, and the count of logprobs, which `grown` is told as it rises."""
        reply = self._reply
        gathered: list[list[Delta]] = [[] for _ in reply.choices]
        of_prompts = generated = 0  # the first are bounded with the prompts' tokens
        while deltas := await generation.get():
            for delta in deltas:
                if not gathered[delta.index]:
                    of_prompts += costs.count_logprobs(reply.choices[delta.index].prompt_logprobs)
                generated += costs.count_logprobs(delta.logprobs)
                gathered[delta.index].append(delta)
            # A route that has no stream to offer instead sets a limit of its own beforehand.
            if generated > limits.REPLY_LOGPROBS and not isinstance(reply, UnstreamedReply):
                problem = costs.TOO_MANY_LOGPROBS.format(limits.REPLY_LOGPROBS)
                raise ApiError(400, f"logprobs: {problem}", "logprobs")
            grown(of_prompts + generated)
        return gathered, of_prompts + generated

    def _encode(self, gathered: list[list[Delta]]) -> bytes:
        """The reply as JSON. A batch goes item by item, since the encoder keeps the GIL."""
        whole = self._reply.whole([Delta.join(deltas) for deltas in gathered])
        for name in ("choices", "data"):
            if isinstance(items := getattr(whole, name, None), list):
                for index, item in enumerate(items):
                    items[index] = msgspec.Raw(msgspec.json.encode(item))
        return msgspec.json.encode(whole)

    def _as_api_error(self, error: GenerationError) -> ApiError:
        if error.own_fault:
            return ApiError(400, str(error))
        return ApiError(503 if self._dispatcher.failure else 500, str(error))


async def _abandon_on_disconnect(receive: Receive, generation: Generation) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    generation.abandon()
