"""Turns the engine's outputs for one choice into text, and decides where it stops."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from msgspec import Struct

from plait.scheduler.messages import Logprob, NewRequest, Output
from plait.server.parsing.cursor import Part
from plait.server.parsing.parser import OutputParser
from plait.server.schemas.sampling import SamplingFields
from plait.server.text.content_logprobs import ContentLogprobs, ScoredToken
from plait.server.text.detokenizer import Detokenizer, StopMatcher
from plait.server.text.routed_experts import RoutedExperts


class Delta(Struct, gc=False):
    """What a choice gained in one step, or in all of them."""

    index: int
    tokens: list[int]
    text: str
    parts: Sequence[Part]  # only in a chat: the text parsed, and cut at a stop string
    logprobs: Sequence[Logprob]
    finish_reason: str | None  # "stop", "length", "tool_calls" or "abort"

    @property
    def has_content(self) -> bool:
        """Whether it adds to a chat's answer, and not only to its reasoning or calls."""
        return any(part.kind == "content" for part in self.parts)

    @classmethod
    def join(cls, deltas: Sequence[Self]) -> Self:
        return cls(
            deltas[0].index,
            [token for delta in deltas for token in delta.tokens],
            "".join(delta.text for delta in deltas),
            [part for delta in deltas for part in delta.parts],
            [logprob for delta in deltas for logprob in delta.logprobs],
            deltas[-1].finish_reason,
        )


class Times(Struct):
    """When the server saw a choice reach each stage, on the monotonic clock; 0 until it has."""

    queued: float = 0.0  # this one is a duration
    scheduled: float = 0.0
    first: float = 0.0
    first_content: float = 0.0
    last: float = 0.0


@dataclass
class WeightVersionSpan:
    """The generated tokens from `start` up to `end`, which one version of the weights chose."""

    version: str
    start: int
    end: int


class Choice:
    """One of a request's `n` outputs: its text so far, its counts, and why it stopped."""

    def __init__(
        self,
        index: int,
        request: NewRequest,
        params: SamplingFields,
        detokenizer: Detokenizer,
        parser: OutputParser | None,
    ) -> None:
        self.index = index
        self.request = request
        self.generated = 0
        self.reasoning_tokens = 0
        self.cached_tokens = 0
        self.prompt_logprobs: list[Logprob] | None = None
        self.times = Times()
        self.routed_experts: RoutedExperts | None = None  # set if its request asks for them
        self.weight_versions: list[WeightVersionSpan] = []
        self.last_version: str | None = None  # known also where no token is generated
        self.floats = b""  # its readout or packed scores
        # The stop string, or one of the request's own stop ids.
        self.stop_reason: str | int | None = None
        self.content_logprobs: ContentLogprobs | None = None  # set by a reply that reads them
        self._params = params
        self._detokenizer = detokenizer
        self._parser = parser
        self._called = False  # whether a tool call has come whole
        stops = params.stop_strings
        self._stops = StopMatcher(stops, params.include_stop_str_in_output) if stops else None

    def advance(self, output: Output) -> Delta:
        """What a step's output adds to the choice.

        If the delta finishes and the output did not, the caller aborts the request.
        """
        if not self.generated:
            self.cached_tokens = min(output.cached_tokens, len(self.request.prompt))
            self.prompt_logprobs, self.floats = output.prompt_logprobs, output.floats
        if self.routed_experts is not None:
            self.routed_experts.add(output.routes)
        stops, parser = self._stops, self._parser
        finish: str | None = output.finish_reason
        text, count = "", 0
        parts: list[Part] = []
        for token in output.tokens:
            count += 1
            if finish == "stop" and count == len(output.tokens):
                self.stop_reason = token if token in self._params.stop_token_ids else None
                if not self._params.include_stop_str_in_output:
                    break
            if parser:
                self.reasoning_tokens += parser.in_reasoning
            piece, known = self._detokenizer.add(token), len(parts)
            text += self._read(piece, parts, self.generated + count)
            if self.content_logprobs and output.logprobs:
                scored = ScoredToken(token, output.logprobs[count - 1], piece)
                self.content_logprobs.add(scored, parts[known:])
            if (stops and stops.matched) or (parser and parser.done):
                finish = "stop"
                break
        self._note_version(output.weight_version, count)
        if output.finish_reason != "abort":  # no weights made that output
            self.last_version = output.weight_version
        self.generated += count
        if finish:
            if not (stops and stops.matched):
                known = len(parts)
                text += self._read(self._detokenizer.flush(), parts, self.generated, last=True)
                if self.content_logprobs:
                    self.content_logprobs.add(None, parts[known:])
            if stops and stops.matched:
                finish, self.stop_reason = "stop", stops.matched
            if finish == "stop" and self._called:
                finish = "tool_calls"
        logprobs = output.logprobs[:count] if output.logprobs else ()
        return Delta(self.index, output.tokens[:count], text, parts, logprobs, finish)

    @property
    def versions_used(self) -> list[str]:
        """Of the weights that computed its results so far, the earliest first."""
        if self.weight_versions or self.last_version is None:
            return [span.version for span in self.weight_versions]
        return [self.last_version]

    def _note_version(self, version: str, count: int) -> None:
        spans = self.weight_versions
        if spans and spans[-1].version == version:
            spans[-1].end += count
        elif count:
            spans.append(WeightVersionSpan(version, self.generated, self.generated + count))

    def _read(self, piece: str, parts: list[Part], generated: int, *, last: bool = False) -> str:
        """The text that `piece` makes due. In a chat, its parsed form is added to `parts`.

        There, stop strings apply to the content alone: not to the reasoning, nor inside a call.
        """
        stops, armed = self._stops, generated > self._params.min_tokens
        if self._parser is None:
            return stops.add(piece, armed) + (stops.flush() if last else "") if stops else piece

        def add_content(text: str) -> None:
            if text:
                parts.append(Part("content", text))

        for part in self._parser.feed(piece, last=last):
            if stops and part.kind == "content":
                add_content(stops.add(part.text, armed))
                if stops.matched:
                    break
                continue
            if stops:
                add_content(stops.flush())
            parts.append(part)
            self._called |= part.kind == "end"
        if stops and last:
            add_content(stops.flush())
        return piece
