"""plait as a Ray Serve application: `plait.ray:build`.

A gateway names each request's conversation and hands it to a replica, which runs the app of `create_app`. To Serve's
router a conversation is a multiplexed model, so it goes back to the replica that has seen it while that one has room.
"""

import asyncio
import contextlib
import hashlib
from collections.abc import AsyncIterator, Mapping
from typing import Any

import msgspec
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Message, Scope

from plait.errors import PlaitError
from plait.server import limits
from plait.server.admission import Admission, Overloaded
from plait.server.api.auth import Key, is_health
from plait.server.api.body import parse_json, read_body
from plait.server.api.errors import ApiError
from plait.server.app import create_app
from plait.sizes import DEFAULT_SEATS, PAGE

try:
    from ray import serve
    from ray.exceptions import RayError
    from ray.serve.exceptions import RayServeException
except ImportError as error:
    raise PlaitError("plait.ray needs Ray Serve: install plait with its extra, plait[ray]") from error

__all__ = ["build"]

_CONVERSATIONS = 1024  # that each replica is known for
_SCOPE = ("type", "http_version", "method", "scheme", "path", "root_path", "query_string", "headers")
_LOST = "the replica that had this request has gone; send it again"


def build(args: Mapping[str, Any]) -> Any:
    """`args` are those of `create_app`. The deployments are named Gateway and Replica."""
    if "model" not in args:
        raise PlaitError("the application's args must name a model")
    options = create_app(**args).state.service.options  # which refuses bad ones before any replica starts
    device = "cpu" if options.device == "cpu" else "cuda"
    seats = (options.max_num_seqs or DEFAULT_SEATS[device]) * options.data_parallel_size
    replica = serve.deployment(
        Replica,
        ray_actor_options={"num_cpus": 1, "num_gpus": 0 if device == "cpu" else options.ranks},
        max_ongoing_requests=seats,  # the rest wait in the gateway, where any replica can take them
        health_check_period_s=2,
    )
    # So many that it is the gateway that bounds the queue, with plait's own refusal.
    gateway = serve.deployment(Gateway, ray_actor_options={"num_cpus": 0}, max_ongoing_requests=2**20)
    key = None if args.get("api_key") is None else Key(args["api_key"])
    return gateway.bind(replica.bind(dict(args)), key, args.get("max_num_queued_reqs", limits.QUEUED_REQUESTS))


class Replica:
    async def __init__(self, args: dict[str, Any]) -> None:  # type: ignore[misc]  # Serve awaits it
        self._lifetime = contextlib.AsyncExitStack()
        self._app = create_app(**args)
        self._name = serve.get_replica_context().replica_id.unique_id.encode()
        await self._lifetime.enter_async_context(self._app.router.lifespan_context(self._app))

    async def __del__(self) -> None:
        await self._lifetime.aclose()

    async def check_health(self) -> None:
        if trouble := self._app.state.service.trouble:
            raise PlaitError(trouble)

    @serve.multiplexed(max_num_models_per_replica=_CONVERSATIONS)
    async def _remember(self, conversation: str) -> str:
        return conversation

    async def answer(self, scope: Scope, body: bytes) -> AsyncIterator[Any]:
        """The status and headers, and then the body. Events that are ready together cross together."""
        if conversation := serve.get_multiplexed_model_id():
            await self._remember(conversation)
        incoming: asyncio.Queue[Message] = asyncio.Queue()
        outgoing: asyncio.Queue[Message] = asyncio.Queue()
        incoming.put_nowait({"type": "http.request", "body": body})
        task = asyncio.create_task(self._app(scope, incoming.get, outgoing.put))
        task.add_done_callback(lambda _: outgoing.put_nowait({}))
        try:
            if start := await outgoing.get():
                yield start["status"], [*start["headers"], (b"x-plait-replica", self._name)]
            sending = bool(start)
            while sending:
                messages = [await outgoing.get(), *(outgoing.get_nowait() for _ in range(outgoing.qsize()))]
                sending = bool(messages[-1])
                if chunk := b"".join(message.get("body", b"") for message in messages):
                    yield chunk
            await task
        finally:
            incoming.put_nowait({"type": "http.disconnect"})  # which aborts whatever is unfinished


class Gateway:
    def __init__(self, replicas: Any, key: Key | None = None, most_waiting: int = limits.QUEUED_REQUESTS) -> None:
        self._replicas = replicas.options(method_name="answer", stream=True)
        self._key, self._admission = key, Admission(most_waiting, limits.QUEUED_TOKENS)

    async def __call__(self, request: Request) -> Response:
        if self._key and (refusal := self._key.refusal(request.scope)):
            return refusal
        try:
            if is_health(request.scope):  # it needs no key, so its body must not name a conversation
                return await self._forward(request, b"")
            with self._admission.preparing() as grown:
                return await self._forward(request, await read_body(request, grown))
        except Overloaded as error:
            return ApiError.overloaded(str(error)).response(request.scope["path"])
        except ApiError as error:
            return error.response(request.scope["path"])

    async def _forward(self, request: Request, body: bytes) -> Response:
        path = request.scope["path"]
        conversation = await asyncio.to_thread(conversation_of, body)
        scope = {key: request.scope[key] for key in _SCOPE if key in request.scope}
        try:
            call = self._replicas.options(multiplexed_model_id=conversation).remote(scope, body)
            status, pairs = await anext(call)
            headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in pairs}
            if headers.get("content-type", "").startswith("text/event-stream"):
                return StreamingResponse(_events(call, path), status, headers)
            return Response(b"".join([chunk async for chunk in call]), status, headers)
        except (RayError, RayServeException) as error:
            return ApiError(503, f"no replica could finish this request ({type(error).__name__})").response(path)


async def _events(call: Any, path: str) -> AsyncIterator[bytes]:
    """A stream that loses its replica ends with an error that its API's clients raise."""
    try:
        async for chunk in call:
            yield chunk
    except RayError:
        named = path.endswith(("/messages", "/responses"))
        yield b"event: error\n" * named + b"data: " + bytes(ApiError(503, _LOST).response(path).body) + b"\n\n"
    finally:
        call.cancel()


def conversation_of(body: bytes) -> str:
    """A name that all turns of a conversation share, or "" to let Serve choose by load. The replica validates."""
    try:
        fields = parse_json(body)
    except ApiError:
        return ""
    if not isinstance(fields, dict):
        return ""
    opening = fields.get("prompt_cache_key") or _opening(
        fields.get("messages") or fields.get("input") or fields.get("prompt")
    )
    if not opening:
        return ""
    named = [opening, fields.get("cache_salt")]
    return hashlib.sha256(msgspec.json.encode(named, order="sorted")).hexdigest()[:32]


def _opening(prompt: Any) -> Any:
    """The first user message's text, or about a page of a plain prompt. Clients move other marks between turns."""
    if isinstance(prompt, str):
        return prompt[: 4 * PAGE]
    if not isinstance(prompt, list):
        return None
    first = next((turn for turn in prompt if isinstance(turn, dict) and turn.get("role") == "user"), None)
    if first is None:
        return prompt[:PAGE]
    content = first.get("content")
    if isinstance(content, list):
        return "".join(str(part.get("text", "")) for part in content if isinstance(part, dict))
    return content
