"""What every POST route does around its own work: read a bounded body, validate it off the event loop, and answer."""

import asyncio
import json
import re
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec
from pydantic_core import from_json
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from plait.errors import RequestError
from plait.server import limits
from plait.server.api.errors import ApiError
from plait.server.api.reply import Reply, ReplyResponse
from plait.server.frontend import Frontend
from plait.server.schema import Schema
from plait.server.service import Service


class ModelRequest(Schema):
    model: str = ""


@dataclass(frozen=True)
class Endpoint:
    path: str
    summary: str
    request: type[ModelRequest]
    response: type[msgspec.Struct]
    handler: Callable[[Frontend, Any], Reply | msgspec.Struct]  # given the parsed request, in a worker thread
    renames: Mapping[str, str] = field(default_factory=dict)  # this API's names for the core's fields, for errors

    async def answer(self, request: Request) -> Response:
        arrived = time.monotonic()
        service = ready_service(request)
        result = await asyncio.to_thread(self._handle, service, await read_body(request))
        if isinstance(result, Reply):
            return ReplyResponse(result, service.dispatcher, arrived)
        return json_response(result)

    def _handle(self, service: Service, body: bytes) -> Reply | msgspec.Struct:
        try:
            parsed = self.request.parse(_parse_json(body))
        except RequestError as error:
            raise ApiError(400, str(error), error.field) from None
        parsed.model = served_name(service, parsed.model)
        try:
            return self.handler(service.frontend, parsed)
        except RequestError as error:
            head = re.split(r"[.\[]", error.field or "")[0]
            if name := self.renames.get(head):
                raise ApiError(400, name + str(error).removeprefix(error.field or ""), name) from None
            raise ApiError(400, str(error), error.field) from None


def ready_service(request: Request) -> Service:
    service: Service = request.app.state.service
    if trouble := service.trouble:
        raise ApiError(503, trouble)
    return service


def served_name(service: Service, name: str) -> str:
    if name and name not in service.names:
        message = f"model: {name[:200]!r} is not served here; this server has {', '.join(map(repr, service.names))}"
        raise ApiError(404, message, "model", "model_not_found")
    return name or service.names[0]


def json_response(body: msgspec.Struct) -> Response:
    return Response(msgspec.json.encode(body), media_type="application/json")


async def read_body(request: Request) -> bytes:
    too_large = ApiError(413, f"the request body is over the limit of {limits.BODY_BYTES // 2**20} MiB")
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and int(declared) > limits.BODY_BYTES:
        raise too_large
    chunks, size = [], 0
    try:
        async for chunk in request.stream():
            chunks.append(chunk)
            size += len(chunk)
            if size > limits.BODY_BYTES:
                raise too_large
    except ClientDisconnect:
        raise ApiError(400, "the request body was cut short") from None
    return b"".join(chunks)


def _parse_json(body: bytes) -> Any:
    """Whatever its content type says, and in any encoding that Windows tools save JSON in."""
    try:
        return from_json(body.decode(json.detect_encoding(body)))
    except UnicodeDecodeError as error:
        raise ApiError(400, f"the request body is not UTF-8 (byte {error.start})") from None
    except ValueError as error:
        raise ApiError(400, f"the request body is not valid JSON: {error}") from None
