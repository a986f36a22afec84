"""The whole run: check the files, probe the server, drive each load, and write the results."""

import asyncio
import dataclasses
import gc
import json
import resource
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

from plait.bench.serve.client import Client, printable
from plait.bench.serve.dataset import Dataset, read_dataset
from plait.bench.serve.driver import Driver
from plait.bench.serve.options import MOST_STREAMS, Load, Target, Workload
from plait.bench.serve.report import COLOURS, render_report
from plait.bench.serve.results import FORMAT_VERSION, Point, Results, encode_results, read_results
from plait.bench.serve.speculation import read_speculation, speculation_between
from plait.bench.serve.stream import Sample
from plait.bench.serve.summary import summarise
from plait.bench.serve.tables import number
from plait.bench.serve.terminal import print_results, show_progress
from plait.bench.serve.words import one_token_words
from plait.bench.serve.workload import (
    WORDS,
    Conversation,
    RandomText,
    drawing_from,
    random_dna,
    random_text,
    replayed,
    synthetic,
    user_request,
)
from plait.errors import PlaitError


@dataclasses.dataclass
class Sweep:
    """One run against one server: a workload at each of several loads."""

    target: Target
    workload: Workload
    loads: list[Load]
    path: Path  # of the JSON; the report lies beside it
    goodput_ms: dict[str, float]
    warmups: int
    wait_seconds: float
    label: str | None
    detailed: bool
    compare: Sequence[Path]
    words: Sequence[str] | None = None  # of random prompts. If None, the run finds and keeps them

    def __post_init__(self) -> None:
        if self.path.is_dir():
            raise PlaitError(f"--result-filename must name a file, and {self.path} is a folder")

    @property
    def inputs(self) -> list[Path]:
        return [*self.compare, *filter(None, [self.workload.dataset])]

    @property
    def outputs(self) -> list[Path]:
        return [self.path, self.path.with_suffix(".html")]

    def read_dataset(self) -> Dataset | None:
        path = self.workload.dataset
        return read_dataset(path, self.workload.chat) if path else None

    def run(self) -> Results:
        """Whatever can be refused is refused before any load is sent."""
        page = self.path.with_suffix(".html")
        if len(self.compare) >= len(COLOURS):
            raise PlaitError(f"--compare takes at most {len(COLOURS) - 1} files")
        earlier = [read_results(path) for path in self.compare]
        check_outputs(self.outputs, self.inputs)
        dataset = self.read_dataset()
        _allow_many_sockets()
        results = Results(FORMAT_VERSION, "", "", "", "", {}, self.goodput_ms, [], [])
        on_sigterm = signal.getsignal(signal.SIGTERM)
        try:
            interrupted = asyncio.run(self._measure(dataset, results))
        except (KeyboardInterrupt, asyncio.CancelledError):
            interrupted = True
        finally:
            signal.signal(signal.SIGTERM, on_sigterm)  # the loop leaves the default in its place
        if results.points:
            print_results(results)
            write_file(page, render_report([results, *earlier]).encode())
            print(f"Wrote {printable(str(self.path))} and {printable(str(page))}")
        if interrupted:
            sys.exit(128 + signal.SIGINT)
        if not (last := results.points[-1]).completed:
            raise PlaitError(f"no request succeeded at {last.load.name}, so the sweep ended there")
        return results

    async def _measure(self, dataset: Dataset | None, results: Results) -> bool:
        """Fills in `results`, saving them after each point. Returns whether it was interrupted."""
        workload, task = self.workload, asyncio.current_task()
        chat = dataset.chat if dataset else bool(workload.chat or workload.turns > 1)
        assert task is not None
        # As asyncio.run does for Ctrl-C.
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
        async with Client(self.target, chat=chat, fields=workload.fields) as client:
            await client.connect(self.wait_seconds)
            first, draw = await _greet(client, results.notes)
            conversations: Callable[[], Iterator[Conversation]]
            if dataset:
                conversations = partial(replayed, dataset.records, workload, chat, draw)
                if dataset.ignored:
                    results.notes.append(
                        f"Fields of the file not sent: {client.scrub(', '.join(dataset.ignored))}."
                    )
            else:
                if draw is random_text:
                    draw = drawing_from(await self._find_words(client, results.notes))
                tokens_per_word = await _tokens_per_word(client, first, draw, results.notes)
                conversations = partial(synthetic, workload, chat, tokens_per_word, draw)
            results.url, results.model = printable(client.url), client.scrub(client.model or "")
            results.label = printable(self.label or f"{results.model} at {self.target.root}")
            results.date = datetime.now().astimezone().isoformat(timespec="seconds")
            results.workload = _describe(workload, client)
            if self.words and self.words is not WORDS:
                results.workload["words"] = len(self.words)
            if self.warmups:
                warmup = Load(
                    min(self.warmups, self.loads[-1].concurrency or self.warmups),
                    requests=self.warmups,
                )
                if (
                    await self._point(Driver(client, conversations(), warmup), "Warm-up")
                ).interrupted:
                    return True
            for index, load in enumerate(self.loads, 1):
                driver = Driver(client, conversations(), load, workload.seed)
                results.points.append(
                    point := await self._point(driver, f"{index}/{len(self.loads)} {load.name}")
                )
                write_file(self.path, encode_results(results))
                if point.interrupted or not point.completed:
                    return point.interrupted
        return False

    async def _find_words(self, client: Client, notes: list[str]) -> Sequence[str]:
        self.words = self.words or await one_token_words(client) or WORDS
        if self.words is WORDS:
            notes.append(
                f"Prompts were drawn from only {len(WORDS)} words, which flatters experts and "
                "n-gram drafts: /detokenize and /tokenize gave no more. --dataset-path sends "
                "real text."
            )
        return self.words

    async def _point(self, driver: Driver, title: str) -> Point:
        before, after = await read_speculation(driver.client), None
        gc.collect()
        gc.freeze()  # a full collection of the libraries' objects would stall every stream
        progress, interrupted = asyncio.create_task(show_progress(driver, title)), False
        try:
            await driver.run()
            after = await read_speculation(driver.client)
        except asyncio.CancelledError:
            interrupted = True
        progress.cancel()
        await asyncio.wait([progress])
        gc.unfreeze()
        point = summarise(driver, self.goodput_ms, interrupted=interrupted)
        point.speculation = speculation_between(before, after)
        if not self.detailed:
            point.requests = None
        outcome = (
            f"{point.completed:,} done, {point.failed:,} failed, "
            f"{number(point.output_throughput)} tokens/s"
        )
        print(f"{title}: {outcome} in {point.duration_s:.1f} s", file=sys.stderr)
        return point


def _first_word(draw: RandomText) -> str:
    return "ATG" if draw is random_dna else WORDS[0]


async def _probe(client: Client, text: str) -> Sample:
    await client.send(
        user_request(text, client.chat), sample := Sample(perf_counter(), max_tokens=1)
    )
    return sample


async def _greet(client: Client, notes: list[str]) -> tuple[Sample, RandomText]:
    """The smallest request, and the kind of text that the server takes.

    It finds a wrong key, model or route, and the fields that the server refuses.
    """
    draw: RandomText = random_text
    while (sample := await _probe(client, _first_word(draw))).error:
        if draw is random_text and "is not a base" in sample.message:
            draw = random_dna
            notes.append("The model reads only DNA, so random bases were sent in place of words.")
        elif note := client.adapt(sample):
            notes.append(note)
        else:
            raise PlaitError(
                f"a first request to {client.url} failed with {sample.error}: {sample.message}"
            )
    return sample, draw


async def _tokens_per_word(
    client: Client, first: Sample, draw: RandomText, notes: list[str]
) -> float:
    """From the usage of two prompts, whose difference leaves out the template.

    So no tokenizer is needed.
    """
    second = await _probe(client, _first_word(draw) + draw(len(WORDS)))
    if first.prompt_tokens and second.prompt_tokens and second.prompt_tokens > first.prompt_tokens:
        return (second.prompt_tokens - first.prompt_tokens) / len(WORDS)
    notes.append(
        "The server did not count a trial prompt's tokens, so prompt lengths are in words."
    )
    return 1


def _describe(workload: Workload, client: Client) -> dict[str, Any]:
    names = ["input_len", "output_len", "range_ratio", "prefix_len", "prefixes", "turns", "seed"]
    described: dict[str, Any] = {}
    if workload.dataset:
        names = ["output_len", "verbatim", "seed"]
        described = {"dataset": printable(workload.dataset.name)}
    described |= {name: getattr(workload, name) for name in names}
    return described | {"fields": client.scrub(json.dumps(client.fields, ensure_ascii=False))}


def check_outputs(outputs: list[Path], inputs: list[Path]) -> None:
    if len(set(outputs)) < len(outputs):
        raise PlaitError(
            "--result-filename names the JSON file; the HTML report is written beside it"
        )
    for path in outputs:
        if path.resolve() in map(Path.resolve, inputs):
            raise PlaitError(
                f"the results would overwrite {path}: choose another --result-filename"
            )
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("ab") if path.exists() else tempfile.TemporaryFile(dir=path.parent):
                pass
        except OSError as error:
            raise PlaitError(f"cannot write {path}: {error.strerror}") from None


def write_file(path: Path, data: bytes) -> None:
    try:
        path.write_bytes(data)
    except OSError as error:
        raise PlaitError(f"cannot write {path}: {error.strerror}") from None


def _allow_many_sockets() -> None:
    """Each stream is an open file, and the usual soft limit is 256 or 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = MOST_STREAMS if hard == resource.RLIM_INFINITY else min(hard, MOST_STREAMS)
    if 0 < soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
