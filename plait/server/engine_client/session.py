"""Blocking calls to an engine, one at a time, as `plait.LLM` makes them."""

import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import cast

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from plait.errors import PlaitError
from plait.model.update.given import NamedTensors
from plait.options import EngineOptions
from plait.scheduler.control.messages import Control, Report, Status
from plait.scheduler.messages import Abort, Failed, Ready, Stats, StepOutput
from plait.server.engine_client.client import Message
from plait.server.engine_client.offline import OwnEngine, RankProcesses
from plait.server.text.choice import Choice, Delta


class Session:
    """An engine with one caller, and what must be remembered of it from one call to the next.

    Ctrl-C may end a call anywhere, so each begins by clearing away what the last one left.
    """

    def __init__(self, options: EngineOptions) -> None:
        self._engine = (RankProcesses if options.ranks > 1 else OwnEngine)(options)
        self._closer = weakref.finalize(self, self._engine.close)
        self._running: dict[int, Choice] = {}  # between calls, whatever an interruption left
        self._known: Status | None = Status()  # None after an interruption
        self.stats = Stats()  # as of the last step
        try:
            (ready,) = self._receive()
        except BaseException:
            self.close()
            raise
        assert isinstance(ready, Ready)
        self.ready = ready

    def close(self) -> None:
        self._closer()

    @property
    def status(self) -> Status:
        return self._known or self.control(Report())

    def control(self, message: Control) -> Status:
        """Raises PlaitError if the engine refuses the message."""
        return self._command(lambda: self._engine.control(message))

    def load_tensors(self, tensors: NamedTensors, version: str | None) -> Status:
        return self._command(lambda: self._engine.load_tensors(tensors, version))

    def run(self, choices: list[Choice], doing: str, show: bool) -> dict[Choice, list[Delta]]:
        """Runs the choices to their ends. With `show`, a bar labelled `doing` follows them."""
        self._begin_call()
        if obstacle := self.status.obstacle:
            raise PlaitError(obstacle)
        self._running = running = {choice.request.id: choice for choice in choices}
        deltas: dict[Choice, list[Delta]] = {choice: [] for choice in choices}
        try:
            with _progress(doing, len(choices), show) as update:
                self._engine.send([choice.request for choice in choices])
                tokens = 0
                while running:
                    for choice, delta in self._advance():
                        deltas[choice].append(delta)
                        tokens += len(delta.tokens) or len(choice.request.prompt)
                    update(len(choices) - len(running), tokens)
        finally:
            self._abort_running()  # after an error or Ctrl-C
        return deltas

    def _advance(self) -> Iterator[tuple[Choice, Delta]]:
        """Waits for a step or more, and yields what they gave the running choices."""
        steps = cast(list[StepOutput], self._receive())
        self.stats = steps[-1].stats
        for output in (output for step in steps for output in step.outputs):
            if output.id not in self._running:
                continue
            if output.finish_reason == "error":
                raise PlaitError(output.error)
            choice = self._running[output.id]
            delta = choice.advance(output)
            if delta.finish_reason:
                if not output.finish_reason:  # a stop string ends it only here
                    self._engine.send([Abort(output.id)])
                del self._running[output.id]
            yield choice, delta

    def _command(self, act: Callable[[], Status]) -> Status:
        self._begin_call()
        self._known = None
        self._known = status = act()
        if status.error:
            raise PlaitError(status.error)
        return status

    def _begin_call(self) -> None:
        if not self._closer.alive:
            raise PlaitError("this LLM has been closed")
        self._abort_running()  # a second Ctrl-C may have cut the last call's cleaning short

    def _receive(self) -> list[Message]:
        while not (messages := self._engine.poll()):
            pass
        if isinstance(messages[-1], Failed):
            raise PlaitError(messages[-1].reason)
        return messages

    def _abort_running(self) -> None:
        if self._running:
            self._engine.send([Abort(request_id) for request_id in self._running])
            self._running = {}


@contextmanager
def _progress(doing: str, total: int, show: bool) -> Iterator[Callable[[int, int], None]]:
    """A bar on stderr. Yields a function of the choices that have ended and the tokens so far."""
    columns = (TextColumn(doing), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    speed = TextColumn("{task.fields[speed]:,.0f} tokens/s")
    console = Console(stderr=True)
    with Progress(*columns, speed, console=console, disable=not show, refresh_per_second=4) as bar:
        task, started = bar.add_task("", total=total, speed=0), time.monotonic()

        def update(ended: int, tokens: int) -> None:
            bar.update(task, completed=ended, speed=tokens / (time.monotonic() - started))

        yield update
