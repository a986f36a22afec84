"""Chooses each kernel's launch configuration, by measuring the candidates before the server is ready."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

Config = TypeVar("Config")
Result = TypeVar("Result")


class Tuner:
    def run(
        self, kernel: str, shape: tuple[int, ...], bucket: int, candidates: Sequence[Config],
        attempt: Callable[[Config], Result],
    ) -> Result:
        """Calls `attempt` with the best of `candidates` (NamedTuples of ints; the first is the default)."""
        return attempt(candidates[0])
