"""The stored results.

A field may be added with a default; any other change needs a new `FORMAT_VERSION`.
"""

from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from plait.bench.serve.options import Load
from plait.errors import PlaitError
from plait.files import read_text

FORMAT_VERSION = 1


class Spread(Struct):
    """The distribution of one latency."""

    mean: float
    p50: float
    p90: float
    p99: float
    max: float


class Errors(Struct):
    """The failures of one kind."""

    count: int
    example: str


class Request(Struct):
    """The measurements of one request."""

    due_s: float
    ttft_ms: float | None
    tpot_ms: float | None
    e2el_ms: float | None
    input_tokens: int | None
    output_tokens: int
    cached_tokens: int | None
    error: str | None


class Speculation(Struct):
    """A server's own counts of its drafts."""

    steps: int  # one for each sequence in each step where it had drafts
    drafted: int
    accepted: int


class Point(Struct, omit_defaults=True):
    """What one load measured. None stands for what could not be known."""

    load: Load
    interrupted: bool
    duration_s: float
    completed: int
    failed: int
    unfinished: int
    peak_concurrency: int
    input_tokens: int | None
    output_tokens: int
    cached_tokens: int | None
    cache_hit_rate: float | None
    request_throughput: float
    input_throughput: float | None
    output_throughput: float
    request_goodput: float | None
    good_share: float | None
    ttft_ms: Spread | None
    itl_ms: Spread | None
    tpot_ms: Spread | None
    e2el_ms: Spread | None
    errors: dict[str, Errors]
    client_lag_ms: Spread | None
    client_cpu_share: float
    notes: list[str]
    requests: list[Request] | None = None
    speculation: Speculation | None = None


class Results(Struct):
    """A whole load test, as its JSON file holds it."""

    format_version: int
    label: str
    date: str
    url: str
    model: str
    workload: dict[str, Any]
    goodput_ms: dict[str, float]
    notes: list[str]
    points: list[Point]


class _Versioned(Struct):
    format_version: int


def encode_results(results: Results) -> bytes:
    return msgspec.json.format(msgspec.json.encode(results)) + b"\n"


def read_results(path: Path) -> Results:
    text = read_text(path)
    try:
        if (version := msgspec.json.decode(text, type=_Versioned).format_version) != FORMAT_VERSION:
            raise PlaitError(
                f"{path} has format version {version}, but this plait reads {FORMAT_VERSION}"
            )
        return msgspec.json.decode(text, type=Results)
    except (ValueError, RecursionError) as error:
        raise PlaitError(f"{path} is not a result of plait bench serve: {error}") from None
