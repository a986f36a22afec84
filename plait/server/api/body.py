"""Reads and parses a request's body, within limits on its bytes and on the objects in it."""

import asyncio
import json
from collections.abc import Callable
from typing import Any

from pydantic_core import from_json
from starlette.requests import ClientDisconnect, Request

from plait.server.api.errors import ApiError
from plait.server.schemas import limits

_PIECE = 2**18  # characters that are counted between two chances for the event loop to run


async def read_body(request: Request, grown: Callable[[int], None]) -> bytes:
    """The whole body. `grown` is told the size so far, and may refuse it."""
    if (declared := request.headers.get("content-length", "")).isdecimal():
        _check_size(int(declared))
    chunks, size, patience = [], 0, limits.SILENT_CLIENT_SECONDS
    loop = asyncio.get_running_loop()
    started = loop.time()
    try:
        async with asyncio.timeout(patience) as deadline:
            async for chunk in request.stream():
                chunks.append(chunk)
                size += len(chunk)
                _check_size(size)
                grown(size)
                # A byte now and then must not hold a place in the queue for ever.
                earned = started + size / limits.BODY_BYTES_A_SECOND
                deadline.reschedule(min(loop.time(), earned) + patience)
    except ClientDisconnect:
        raise ApiError(400, "the request body was cut short") from None
    except TimeoutError:
        slowest = f"{limits.BODY_BYTES_A_SECOND} bytes a second"
        problem = f"the request body stopped for {patience} s, or came at under {slowest}"
        raise ApiError(408, problem, headers={"Connection": "close"}) from None
    return b"".join(chunks)


def parse_json(body: bytes) -> Any:
    """The body as JSON, whatever its content type says.

    It may be in any encoding that Windows tools save JSON in.
    """
    try:
        text = body.decode(json.detect_encoding(body))
        if len(text) > limits.JSON_PARTS:
            _check_counts(text)
        return from_json(text)  # which refuses deep nesting
    except UnicodeDecodeError as error:
        raise ApiError(400, f"the request body is not UTF-8 (byte {error.start})") from None
    except ValueError as error:
        raise ApiError(400, f"the request body is not valid JSON: {error}") from None


def _check_size(size: int) -> None:
    if size > limits.BODY_BYTES:
        raise ApiError(
            413, f"the request body is over the limit of {limits.BODY_BYTES // 2**20} MiB"
        )


def _check_counts(text: str) -> None:
    """Refuses JSON that has too many values, without parsing it.

    The parser keeps the GIL until it is done, and its time and memory go with their number.
    """
    quotes = brackets = commas = 0
    escape = ""
    for start in range(0, len(text), _PIECE):
        piece = escape + text[start : start + _PIECE]
        if "\\" in piece:  # base64 has none, and one character is far quicker to find than two
            piece = piece.replace("\\\\", "").replace('\\"', "")
        escape = "\\" if piece.endswith("\\") else ""
        runs = piece.split('"')
        outside = "".join(runs[quotes % 2 :: 2])
        quotes += len(runs) - 1
        brackets += outside.count("[") + outside.count("{")
        commas += outside.count(",")
        if quotes // 2 + brackets > limits.JSON_PARTS:
            raise ApiError(
                413, f"the request body has over {limits.JSON_PARTS} strings, arrays and objects"
            )
        if commas >= limits.JSON_VALUES:
            raise ApiError(
                413, f"the request body has over {limits.JSON_VALUES} values; split the request"
            )
