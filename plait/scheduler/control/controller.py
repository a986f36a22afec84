"""Acts on control messages, for one rank's engine."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import torch

from plait.errors import PlaitError
from plait.model.update.incoming import Incoming, in_files
from plait.scheduler.control import messages
from plait.scheduler.control.messages import Control, Status
from plait.scheduler.control.sleep import Sleeper
from plait.scheduler.control.together import together
from plait.scheduler.control.trainer import Trainer
from plait.scheduler.control.weights import Weights
from plait.scheduler.engine import Engine

log = logging.getLogger(__name__)


class Controller:
    """The owner of an engine's control state. `rank` is its place among all the server's."""

    def __init__(self, engine: Engine, rank: int = 0) -> None:
        self.engine, self._rank = engine, rank
        self._ranks = engine.worker.ranks.lockstep
        self._sleeper = Sleeper(engine.worker)
        self._weights = Weights(engine, self._sleeper)
        self._trainer: Trainer | None = None
        self._paused = False
        self._dozing = False  # asleep, even if it has given no memory back

    def act(self, message: Control) -> Status:
        return self._between_steps(lambda: self._act(message))

    def load_tensors(self, tensors: Iterable[Incoming], update: messages.Update) -> Status:
        """As `LoadTensors`, for tensors in this process."""
        return self._between_steps(lambda: self._weights.load_tensors(tensors, update))

    def _between_steps(self, work: Callable[[], None]) -> Status:
        engine, problem = self.engine, None
        engine.settle()
        version, started = engine.weight_version, time.monotonic()
        try:
            with torch.inference_mode(False), torch.no_grad():
                work()
        except PlaitError as error:
            problem = str(error)
        finally:  # also after Ctrl-C
            status = self._status(problem)
            engine.halted = status.obstacle is not None
            engine.refusal = status.obstacle if status.broken else None
        if engine.refusal is not None:
            engine.end_all(error=engine.refusal)
        if status.version != version:
            seconds = time.monotonic() - started
            log.info("The weights are now version %a (%.2f s)", status.version, seconds)
        return status

    def _status(self, error: str | None) -> Status:
        weights = self._weights
        return Status(
            error=error,
            paused=self._paused,
            sleeping=self._dozing or (self._sleeper.is_asleep and not weights.is_open),
            updating=weights.is_open,
            broken=weights.broken,
            version=self.engine.weight_version,
            identity=weights.identity,
        )

    def _act(self, message: Control) -> None:
        engine, weights = self.engine, self._weights
        match message:
            case messages.Pause():
                self._paused = True
                if message.abort:
                    engine.end_all()
                if message.clear_cache:
                    engine.forget_cache()
            case messages.Resume():
                self._paused = False
            case messages.AbortAll():
                engine.end_all()
            case messages.ResetCache():
                engine.forget_cache(message.identity if message.folder else None)
            case messages.Sleep():
                self._sleep(message)
            case messages.Wake():
                self._weights.check_closed()
                self._sleeper.restore(message.memories)
                self._dozing = self._sleeper.is_asleep
            case messages.LoadCheckpoint():
                weights.load_checkpoint(message.model, message)
            case messages.LoadAdapter():
                weights.load_adapter(message.adapter, message)
            case messages.LoadTensors():
                with together(self._ranks):
                    tensors = in_files(map(Path, message.files))
                weights.load_tensors(tensors, message)
            case messages.JoinTrainer():
                weights.give_up()
                self._trainer = None
                with together(self._ranks):
                    trainer = Trainer(message, self._rank, engine.worker.device)
                self._trainer = trainer
            case messages.LeaveTrainer():
                self._trainer = None
                weights.give_up()
            case messages.StartUpdate():
                weights.start()
            case messages.Receive():
                self._in_update(lambda: self._receive(message))
            case messages.FinishUpdate():
                self._check_an_update_is_open()
                self._in_update(lambda: weights.finish(message))
            case messages.GiveUpUpdate():
                weights.give_up()
            case messages.SetVersion():
                engine.weight_version = message.version

    def _sleep(self, message: messages.Sleep) -> None:
        self._weights.check_closed()
        if message.abort:
            self.engine.end_all()
        if message.memories:
            self.engine.forget_cache()
            self._sleeper.release(message.memories)
        self._dozing = True

    def _in_update(self, part: Callable[[], None]) -> None:
        """Does a part of the open update. If that fails, so does the whole update."""
        try:
            part()
        except PlaitError:
            self._weights.give_up()
            raise

    def _check_an_update_is_open(self) -> None:
        if not self._weights.is_open:
            raise PlaitError("no weight update is open: it was never started, or it has failed")

    def _receive(self, message: messages.Receive) -> None:
        trainer = self._trainer
        if trainer is None:
            raise PlaitError("there is no trainer: call /init_weight_transfer_engine first")
        dtypes = [getattr(torch, name) for name in message.dtypes]
        specs = list(zip(message.shapes, dtypes, strict=True))
        arriving = trainer.receive(specs)
        with together(self._ranks):
            try:
                self._check_an_update_is_open()
                announced = zip(message.names, specs, strict=True)
                used = self._weights.check(Incoming(n, *spec, _not_yet) for n, spec in announced)
                uses: dict[str, list[str]] = {}  # a tied embedding may have two
                for name, incoming in used.items():
                    uses.setdefault(incoming.name, []).append(name)
                for sent, tensor in zip(message.names, arriving, strict=True):
                    for name in uses.get(sent, ()):
                        self._weights.add(name, Incoming.of(sent, tensor))
            finally:  # the trainer waits until all that it announced has been taken
                for _ in arriving:
                    pass


def _not_yet() -> None:
    raise AssertionError("an announced tensor has no values")
