"""The engines that `plait.LLM` drives. Ctrl-C at any instruction of a call leaves either usable."""

import gc
import tempfile
import threading
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any, TypeVar

import torch
from safetensors.torch import save_file

from plait.errors import PlaitError
from plait.model.update.given import NamedTensors, in_memory, readable
from plait.options import EngineOptions
from plait.scheduler.control.controller import Controller
from plait.scheduler.control.messages import Control, LoadTensors, Status, Update
from plait.scheduler.engine import Engine
from plait.scheduler.messages import Abort, Failed, NewRequest
from plait.server.engine_client.client import EngineClient, Message

Result = TypeVar("Result")


class OwnEngine:
    """One rank, in this process. A call that does not return makes the next reset the engine."""

    def __init__(self, options: EngineOptions) -> None:
        self._engine = Engine(options)
        self._controller = Controller(self._engine)
        self._first: list[Message] = [self._engine.ready]
        self._interrupted = False

    def send(self, messages: Sequence[NewRequest | Abort]) -> None:
        self._call(partial(self._engine.apply, messages))

    def poll(self) -> list[Message]:
        return [self._first.pop() if self._first else self._call(self._engine.step)]

    def control(self, message: Control) -> Status:
        return self._call(partial(self._controller.act, message))

    def load_tensors(self, tensors: NamedTensors, version: str | None) -> Status:
        offered = in_memory(tensors)
        return self._call(partial(self._controller.load_tensors, offered, Update(version=version)))

    def close(self) -> None:
        self._engine.offload.copier.drain()
        del self._engine, self._controller
        gc.collect()
        torch.cuda.empty_cache()

    def _call(self, work: Callable[[], Result]) -> Result:
        # A flag rather than a handler, which a second Ctrl-C could interrupt in its turn.
        if self._interrupted:
            self._engine.reset()
        self._interrupted = True
        result = work()
        self._interrupted = False
        return result


class RankProcesses:
    """Several ranks, each in its own process.

    A thread talks to them. Python raises KeyboardInterrupt in the main thread alone, so no message
    is ever half sent or half read.
    """

    def __init__(self, options: EngineOptions) -> None:
        self._client = EngineClient(options)
        self._calls: SimpleQueue[tuple[Callable[[], Any], SimpleQueue[Any]] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="plait ranks", daemon=True)
        self._thread.start()

    def send(self, messages: Sequence[NewRequest | Abort]) -> None:
        self._call(partial(self._client.send, messages))

    def poll(self) -> list[Message]:
        return self._call(self._client.poll)

    def control(self, message: Control) -> Status:
        return self._call(partial(self._ask, message))

    def load_tensors(self, tensors: NamedTensors, version: str | None) -> Status:
        """They go through temporary files, of which each rank reads only its share."""
        with tempfile.TemporaryDirectory(prefix="plait-weights-") as folder:
            files: list[str] = []
            for name, tensor in readable(tensors):
                files.append(str(Path(folder, f"{len(files)}.safetensors")))
                save_file({name: tensor.contiguous()}, files[-1])
            return self.control(LoadTensors(files, version=version))

    def close(self) -> None:
        self._calls.put(None)
        if threading.current_thread() is not self._thread:  # the collector may run in any thread
            self._thread.join()

    def _call(self, work: Callable[[], Result]) -> Result:
        # Unlike a Future, a SimpleQueue has no lock that an interruption could leave held.
        reply: SimpleQueue[Result | Exception] = SimpleQueue()
        self._calls.put((work, reply))
        result = reply.get()
        if isinstance(result, Exception):
            raise result
        return result

    def _ask(self, message: Control) -> Status:
        """No request runs between a caller's calls, so any outputs on the way can be dropped."""
        self._client.control(message)
        while True:
            for reply in self._client.poll():
                if isinstance(reply, Failed):
                    raise PlaitError(reply.reason)
                if isinstance(reply, Status):
                    return reply

    def _serve(self) -> None:
        for work, reply in iter(self._calls.get, None):
            try:
                reply.put(work())
            except Exception as error:
                reply.put(error)
        self._client.close()
