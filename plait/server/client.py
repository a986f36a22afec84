"""The API process's end of an engine: starts its process, carries messages both ways, and notices its death."""

import asyncio
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence

import msgspec
import zmq
import zmq.asyncio

from plait.options import EngineOptions
from plait.scheduler import process
from plait.scheduler.messages import Abort, Failed, NewRequest, Ready, StepOutput

_LIVENESS_MS = 250


class EngineClient:
    """The engine's first message is `Ready` or `Failed`; after that come `StepOutput`s, until a `Failed`."""

    def __init__(self, options: EngineOptions) -> None:
        # Only its owner can enter the folder. A socket's path must fit in about 100 bytes.
        self._folder = tempfile.mkdtemp(prefix="plait-", dir="/tmp" if len(tempfile.gettempdir()) > 70 else None)
        self._context = zmq.Context()
        self._context.sndhwm = self._context.rcvhwm = 0
        self._requests, self._outputs = self._context.socket(zmq.PUSH), self._context.socket(zmq.PULL)
        inbox, outbox = process.addresses(self._folder)
        self._requests.connect(inbox)
        self._outputs.bind(outbox)
        self._poller = zmq.asyncio.Poller()
        self._poller.register(self._outputs, zmq.POLLIN)
        self._decoder = msgspec.msgpack.Decoder(Ready | StepOutput | Failed)
        # A fresh interpreter, unlike multiprocessing, neither forks a live server nor runs the host's script again.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", process.__name__, self._folder, msgspec.json.encode(options).decode()],
            stdin=subprocess.PIPE,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        )

    def send(self, messages: Sequence[NewRequest | Abort]) -> None:
        """Never blocks. The messages reach the engine together, before one step."""
        self._requests.send(msgspec.msgpack.encode(messages))

    async def receive(self) -> list[Ready | StepOutput | Failed]:
        """Wait for a message, and return all that have come."""
        await asyncio.sleep(0)  # a poll that is ready at once would not let other tasks run
        while True:
            status = self._process.poll()  # read first, so that the engine's last words are not missed
            if await self._poller.poll(_LIVENESS_MS):
                break
            if status is not None:
                how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
                return [Failed(f"the engine's process {how}")]
        messages = []
        while self._outputs.get(zmq.EVENTS) == zmq.POLLIN:
            messages.append(self._decoder.decode(self._outputs.recv()))
        return messages

    def close(self) -> None:
        try:
            self._process.communicate(timeout=5)  # closes its stdin, which ends it
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        self._context.destroy(linger=0)
        shutil.rmtree(self._folder, ignore_errors=True)
