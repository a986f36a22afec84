"""Chooses each kernel's launch configuration, by measuring the candidates during warm-up."""

from __future__ import annotations

import functools
import hashlib
import inspect
import logging
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch

from plait.errors import PlaitError
from plait.layers.kernels.compilation import is_compiling
from plait.layers.kernels.launch import triton
from plait.layers.kernels.streams import capturing, spare_stream
from plait.layers.kernels.tuning.cache import TuningCache
from plait.options import EngineOptions

log = logging.getLogger(__name__)

Config = TypeVar("Config", bound=tuple[int, ...])
Result = TypeVar("Result")
Key = tuple[str, tuple[int, ...], int]
Choices = dict[str, Any]  # a configuration for each kernel, by its name

# Timing several layers in turn keeps their weights out of the L2 cache, as in a real step.
LAYERS_TIMED = 4
NOISE = 1.005  # among candidates this close to the fastest, the first wins


class Site(NamedTuple):
    """A tuned launch, as a check finds it."""

    chosen: Any
    in_use: list[Any]  # `chosen`, and whatever else may be timed or is chosen in another bucket
    candidates: Sequence[Any]


class Tuner:
    """The choice of launch configuration for each kernel, shape and bucket of lengths.

    `mode` is "runtime", "off" (always the default configuration) or a list of lengths such as
    "512,4096". If `deterministic`, nothing is measured, and operations offer only candidates with
    which a row's result does not depend on its batch.
    """

    def __init__(
        self, mode: str = "off", cache: TuningCache | None = None, *, deterministic: bool = False
    ) -> None:
        self.deterministic = deterministic
        self.enabled = mode != "off" and not deterministic
        self.lengths = (
            () if mode in ("runtime", "off") else tuple(int(length) for length in mode.split(","))
        )
        self.measured = 0
        self.dropped = 0
        self.compiled: dict[tuple[str, tuple[int, ...]], set[Any]] = {}  # by kernel and shape
        self._cache = cache
        self._wrong: dict[str, list[Any]] = {}
        self._trial: tuple[Choices, dict[str, Site]] | None = None
        self._best: dict[Key, Any] = {}
        self._calls: dict[Key, tuple[Sequence[Any], list[Callable[[Any], Any]]]] | None = None

    @classmethod
    def for_options(cls, options: EngineOptions, device: torch.device) -> Tuner:
        if device.type != "cuda":
            return cls(deterministic=bool(options.deterministic))
        cache = TuningCache.for_gpu(torch.cuda.get_device_name(device))
        return cls(options.autotune, cache, deterministic=bool(options.deterministic))

    def bucket(self, length: int) -> int:
        """The bucket of a step whose longest sequence has this length."""
        if not self.enabled:
            return 0
        if self.lengths:
            return next((entry for entry in self.lengths if entry >= length), self.lengths[-1])
        return 1 << (max(length, 1).bit_length() - 1)

    def run(
        self,
        kernel: str,
        shape: tuple[int, ...],
        bucket: int | None,
        candidates: Sequence[Config],
        attempt: Callable[[Config], Result],
    ) -> Result:
        """Calls `attempt` with the best of `candidates`.

        They are NamedTuples of ints, and the first is the default. Without a `bucket` nothing is
        timed, and the others serve only if that one is wrong or does not fit.
        """
        key = (kernel, shape, bucket or 0)
        candidates = self._without_wrong(kernel, candidates)
        if bucket is None:
            best: Config | None = candidates[0]
        else:
            best = self._best.get(key) or self._recall(key, candidates)
        if is_compiling():
            wanted = (
                [*candidates]
                if best is None and self.enabled
                else [candidates[0], best or candidates[0]]
            )
            self.compiled.setdefault((kernel, shape), set()).update(wanted)
            for config in dict.fromkeys(wanted):
                attempt(config)
        elif best is None and self._calls is not None and len(candidates) > 1:
            attempts = self._calls.setdefault(key, (candidates, []))[1]
            if len(attempts) < LAYERS_TIMED:
                attempts.append(attempt)

        forced, sites = self._trial or ({}, None)
        if kernel in forced and forced[kernel] in candidates:
            return attempt(forced[kernel])
        config, result = _first_that_fits(
            candidates if best is None else (best, *candidates), attempt
        )
        if sites is not None:
            compiled = self.compiled.get((kernel, shape), candidates if self.enabled else ())
            sites[kernel] = Site(
                config, [c for c in candidates if c == config or c in compiled], candidates
            )
        return result

    @contextmanager
    def trying(self, choices: Choices) -> Iterator[dict[str, Site]]:
        """Forces `choices` on those kernels inside. Yields the sites of the others, as they run."""
        sites: dict[str, Site] = {}
        self._trial = choices, sites
        try:
            yield sites
        finally:
            self._trial = None

    def drop(self, kernel: str, config: tuple[int, ...]) -> None:
        """Gives up a configuration that was wrong once, for every shape and in later starts."""
        self.dropped += 1
        self._wrong[kernel].append(list(config))
        self._best = {
            key: best for key, best in self._best.items() if (key[0], best) != (kernel, config)
        }
        if self._cache is not None:
            self._cache.save({_wrong_label(kernel, config): self._wrong[kernel]})

    def has_passed(self, launches: str) -> bool:
        """Whether the launches with this digest have passed their check on this kind of GPU."""
        return self._cache is not None and self._cache.entries.get(f"passed {launches}") == [1]

    def note_passed(self, launches: str) -> None:
        if self._cache is not None:
            self._cache.save({f"passed {launches}": [1]})

    @contextmanager
    def measuring(self) -> Iterator[None]:
        """Tunes whatever runs inside, by repeating it afterwards. It must run on scratch state."""
        calls = self._calls = {} if self.enabled else None
        try:
            yield
        finally:
            self._calls = None
        if not calls:
            return
        found, stopwatch = {}, _Stopwatch()
        for key, (candidates, attempts) in calls.items():
            times = {}
            for config in candidates:
                with suppress(triton.OutOfResources):
                    times[config] = stopwatch.microseconds(attempts, config)
            least = min(times.values())
            best = self._best[key] = next(
                config for config, time in times.items() if time <= least * NOISE
            )
            found[_label(key, candidates)] = list(best)
            self.measured += 1
            log.debug(
                "%s: %s", key, ", ".join(f"{tuple(c)} {time:.1f}" for c, time in times.items())
            )
        if self._cache is not None:
            self._cache.save(found)

    def _recall(self, key: Key, candidates: Sequence[Config]) -> Config | None:
        if not self.enabled or self._cache is None or len(candidates) == 1:
            return None
        stored = self._cache.entries.get(_label(key, candidates))
        best = next((config for config in candidates if list(config) == stored), None)
        if best is None or not (is_compiling() or best in self.compiled.get(key[:2], candidates)):
            return None  # a choice that warm-up never met has not been checked
        self._best[key] = best
        return best

    def _without_wrong(self, kernel: str, candidates: Sequence[Config]) -> Sequence[Config]:
        if kernel not in self._wrong:
            stored = (
                self._cache.entries.get(_wrong_label(kernel, candidates[0]))
                if self._cache
                else None
            )
            self._wrong[kernel] = stored if isinstance(stored, list) else []
            if self._wrong[kernel]:
                log.warning(
                    "Not using %s of the kernel %s: an earlier start found it wrong", stored, kernel
                )
        if not self._wrong[kernel]:
            return candidates
        if right := [config for config in candidates if list(config) not in self._wrong[kernel]]:
            return right
        again = f", or delete {self._cache.path} to check again" if self._cache else ""
        raise PlaitError(
            f"every launch configuration of the kernel {kernel} has been computed wrongly on this "
            f"device by Triton {triton.__version__}. Install another release of torch, which "
            f"brings its own Triton{again}"
        )


def _first_that_fits(
    configs: Sequence[Config], attempt: Callable[[Config], Result]
) -> tuple[Config, Result]:
    for config in configs[:-1]:
        try:
            return config, attempt(config)
        except triton.OutOfResources:  # a GPU with less shared memory
            continue
    return configs[-1], attempt(configs[-1])


def _wrong_label(kernel: str, config: Any) -> str:
    return f"wrong {kernel} {_version(type(config))}"  # type: ignore[arg-type]


def _label(key: Key, candidates: Sequence[Any]) -> str:
    kernel, shape, bucket = key
    return f"{kernel} {_version(type(candidates[0]))} {'x'.join(map(str, shape))} {bucket}"  # type: ignore[arg-type]


@functools.cache
def _version(config_type: type) -> str:
    """A digest of the versions of torch and Triton, and of the configurations' source file."""
    source = Path(inspect.getfile(config_type)).read_bytes()
    return hashlib.sha256(
        source + f"{torch.__version__} {triton.__version__}".encode()
    ).hexdigest()[:12]


class _Stopwatch:
    """Times launches from a graph, so that Python's share is left out."""

    def __init__(self) -> None:
        self.stream = spare_stream(torch.cuda.current_device())
        # The last one, whose memory the next one reuses.
        self.graph: torch.cuda.CUDAGraph | None = None

    def microseconds(self, attempts: list[Callable[[Any], Any]], config: Any) -> float:
        torch.cuda.synchronize()
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(8)]
        with torch.cuda.stream(self.stream):
            attempts[0](config)
            with capturing(self.graph.pool() if self.graph else None) as graph:
                for attempt in attempts:
                    attempt(config)
            for mark in marks:
                graph.replay()
                mark.record()
        self.stream.synchronize()
        self.graph = graph
        return (
            statistics.median(map(torch.cuda.Event.elapsed_time, marks, marks[1:]))
            * 1e3
            / len(attempts)
        )
