"""The figures as tables of text, for both the terminal and the report."""

from collections.abc import Sequence
from typing import NamedTuple

from plait.bench.serve.results import Point, Results

LATENCIES = {
    "ttft_ms": "Time to first token (TTFT)",
    "itl_ms": "Time between chunks (ITL)",
    "tpot_ms": "Time per output token (TPOT)",
    "e2el_ms": "Whole request (E2EL)",
}


class Table(NamedTuple):
    """A table whose cells are already text."""

    title: str
    head: list[str]
    rows: list[list[str]]


def number(value: float | None) -> str:
    """At least three significant digits, down to hundredths."""
    return (
        "–"
        if value is None
        else f"{value:,.{0 if value >= 99.95 else 1 if value >= 9.995 else 2}f}"
    )


def throughput_table(results: Results) -> Table:
    head = ["Load", "Done", "Failed", "Out tok/s", "In tok/s", "Req/s", "Cached"]
    limits = ", ".join(f"{name.upper()} ≤ {ms:g} ms" for name, ms in results.goodput_ms.items())

    def row(point: Point) -> list[str]:
        rates = map(
            number, (point.output_throughput, point.input_throughput, point.request_throughput)
        )
        cells = [
            point.load.name,
            f"{point.completed:,}",
            f"{point.failed:,}",
            *rates,
            _share(point.cache_hit_rate),
        ]
        return cells + (
            [f"{number(point.request_goodput)} ({_share(point.good_share)})"] if limits else []
        )

    title = f"Throughput, and goodput within {limits}" if limits else "Throughput"
    return Table(title, head + (["Good req/s"] if limits else []), list(map(row, results.points)))


def latency_table(results: Results, name: str) -> Table:
    columns = ["mean", "p50", "p90", "p99", "max"]
    rows = [
        [
            point.load.name,
            *(number(getattr(getattr(point, name), column, None)) for column in columns),
        ]
        for point in results.points
    ]
    return Table(f"{LATENCIES[name]}, ms", ["Load", *columns], rows)


def speculation_table(results: Results) -> Table:
    """A row for each point at which the server drafted."""
    rows = [
        [
            point.load.name,
            f"{counts.steps:,}",
            number(counts.drafted / counts.steps),
            _share(counts.accepted / counts.drafted),
            number(1 + counts.accepted / counts.steps),
        ]
        for point in results.points
        if (counts := point.speculation) and counts.steps and counts.drafted
    ]
    head = ["Load", "Steps with drafts", "Drafts a step", "Accepted", "Tokens a step"]
    return Table("Speculation, from the server's metrics", head, rows)


def comparison_table(runs: Sequence[Results]) -> Table:
    """Each load's runs together. A ratio is to the first run that has the load."""
    by_load: dict[str, list[tuple[str, Point]]] = {}
    for run in runs:
        for point in run.points:
            by_load.setdefault(point.load.name, []).append((run.label, point))

    rows = []
    for load, points in by_load.items():
        first = points[0][1].output_throughput
        for label, point in points:
            figures = [point.output_throughput, point.output_throughput / first if first else None]
            for spread in (point.ttft_ms, point.itl_ms):
                figures += [spread.p50, spread.p99] if spread else [None, None]
            rows.append([load, label, *map(number, figures), f"{point.failed:,}"])
    head = ["Load", "Run", "Out tok/s", "Ratio", "TTFT p50", "p99", "ITL p50", "p99", "Failed"]
    return Table("Comparison, with times in ms", head, rows)


def tables(results: Results) -> list[Table]:
    latencies = [latency_table(results, name) for name in LATENCIES]
    speculation = speculation_table(results)
    return [throughput_table(results), *latencies, *([speculation] if speculation.rows else [])]


def remarks(results: Results) -> list[str]:
    """Errors, and then notes. A note that several points share is given once."""
    lines = [
        f"{point.load.name}: {errors.count:,} failed with {kind}, such as: {errors.example}"
        for point in results.points
        for kind, errors in point.errors.items()
    ]
    for note in dict.fromkeys(note for point in results.points for note in point.notes):
        lines.append(
            f"{'; '.join(point.load.name for point in results.points if note in point.notes)}: "
            f"{note}"
        )
    return lines + results.notes


def _share(value: float | None) -> str:
    return "–" if value is None else f"{value:.0%}"
