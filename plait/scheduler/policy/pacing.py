"""Pacing: shortens a step's prefills while others decode, so that their streams stay smooth.

A stream gets its next token only when the step ends. The token budget bounds a step's rows but not
its time, since a token deep in a long prompt costs several times as much as an early one. So the
pacer predicts a step's time from costs that warm-up measured, and reads no clock.

The policy still hands out its budget of tokens. A prompt that may have only n of them in a step of
its own pays budget / n for each, and so prompts of any depth can share a step.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from plait.constants import PAGE
from plait.integers import cdiv

SHARE = 0.47
"""Unless a gap is given, a step takes this share of the longest that its prompt would make."""

SMOOTH_MS = 40.0
"""A gap this short is not worth any throughput."""

HOST_MARGIN = 1.25
"""A step takes at least this many times its launch, since the host also plans and retires it."""

ROW_UNIT = 1024
"""Long steps have a multiple of this many rows, which fills GEMM tiles and cuDNN's blocks."""

LEAST_CHUNK = 4 * PAGE
"""However short the given gap, whole pages are left for prompts in turn and for overtakers."""


class PrefillCosts(NamedTuple):
    """The time of a step that prefills, as a sum of these parts, each in ms."""

    step: float  # whatever its size: reading the weights, mostly
    token: float  # for each prefilled token, and each draft
    pair: float  # for each earlier token that one of those attends to
    decode: float  # for each decoding sequence
    launch: float = 0.0  # no part of the sum: the host's time, which passes beside the device's


class Pacer:
    """Turns a step's budget into tokens. Without `costs`, one unit of it is always one token.

    `gap_ms` is the longest that a step with decodes should take. None derives it from `SHARE`.
    """

    def __init__(self, costs: PrefillCosts | None = None, gap_ms: float | None = None) -> None:
        self._costs = costs
        self._gap_ms = gap_ms
        self._decodes = 0
        self._decode_rows = 0
        self._budget = 0

    def begin_step(self, decodes: int, decode_rows: int, budget: int) -> None:
        """Notes the step's decodes, and the budget that they leave for prefills."""
        self._decodes, self._decode_rows, self._budget = decodes, decode_rows, budget

    def affordable(self, start: int, end: int, budget: int) -> int:
        """The tokens that `budget` buys from `start` on, in a prompt that ends at `end`."""
        return budget and budget * self._longest_chunk(start, end) // self._budget

    def price(self, start: int, end: int, tokens: int) -> int:
        """The budget that these tokens use."""
        return cdiv(tokens * self._budget, self._longest_chunk(start, end))

    def _longest_chunk(self, start: int, end: int) -> int:
        """The tokens at this depth that would fill the step."""
        costs, budget = self._costs, self._budget
        if costs is None or not self._decodes:
            return budget

        drafts = self._decode_rows - self._decodes
        fixed_ms = costs.step + costs.decode * self._decodes + costs.token * drafts
        if self._gap_ms is None:
            # Equal steps reach a given worst gap in the fewest steps, so the prompt's end sets it.
            last_depth = end - min(budget, end) / 2
            unpaced_ms = fixed_ms + budget * (costs.token + costs.pair * last_depth)
            gap_ms, least = max(SHARE * unpaced_ms, SMOOTH_MS), self._least_chunk(start, fixed_ms)
        else:
            gap_ms, least = self._gap_ms, LEAST_CHUNK

        # A chunk's tokens attend to each other too. Leaving that out bounds how many there are.
        room_ms = max(gap_ms - fixed_ms, 0)
        most = min(room_ms / (costs.token + costs.pair * start), end - start, budget)
        tokens = int(min(room_ms / (costs.token + costs.pair * (start + most / 2)), budget))
        if tokens == budget:
            return budget

        rows = self._decode_rows + tokens
        unit = ROW_UNIT if rows >= 2 * ROW_UNIT else LEAST_CHUNK
        return min(max(rows // unit * unit - self._decode_rows, least), budget)

    def _least_chunk(self, start: int, fixed_ms: float) -> int:
        """The shortest chunk at this depth that is worth a step, when no gap is given.

        A shorter one would leave the device waiting for the host, or would take less time than
        the `step` cost that it brings.
        """
        costs = self._costs
        assert costs is not None
        least_ms = max(HOST_MARGIN * costs.launch - fixed_ms, costs.step)
        tokens = math.ceil(least_ms / (costs.token + costs.pair * start))
        if tokens <= ROW_UNIT:
            return ROW_UNIT
        return cdiv(self._decode_rows + tokens, ROW_UNIT) * ROW_UNIT - self._decode_rows
