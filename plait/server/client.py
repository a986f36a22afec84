"""The API process's end of the ranks: starts their processes, carries messages both ways, and notices a death."""

import asyncio
import ipaddress
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress

import msgspec
import zmq
import zmq.asyncio

from plait.options import EngineOptions
from plait.scheduler import process
from plait.scheduler.messages import Abort, Failed, NewRequest, Ready, StepOutput
from plait.scheduler.placement import Placement
from plait.scheduler.process import ARRIVAL_BYTES, WATCH_MS, WATCH_SECONDS, Launch, identity
from plait.server.balancer import Balancer

Message = Ready | StepOutput | Failed

_EXIT_SECONDS = 10


class EngineClient:
    """All replicas as one engine. Its first message is `Ready` or `Failed`; then come `StepOutput`s, until a `Failed`.

    It starts every rank or, given the `place` of rank 0 under torchrun, only that one.
    """

    def __init__(self, options: EngineOptions, place: Placement | None = None) -> None:
        self._options = options
        self._processes: dict[int, subprocess.Popen[bytes]] = {}
        self._launcher = os.getppid() if place else None
        self._ranks = {identity(rank): rank for rank in range(options.ranks)}
        self._lifelines = {identity(rank, "lifeline"): rank for rank in range(options.ranks)}
        self._unanswered: dict[bytes, int] = {}  # by lifeline, once it has connected: probes since its last answer
        self._ready: list[Ready] = []
        self._balancer: Balancer | None = None
        self._failure: Failed | None = None
        self._next_look = 0.0
        self._decoder = msgspec.msgpack.Decoder(Message)

        # Only its owner can enter the folder. A socket's path must fit in about 100 bytes.
        self._folder = tempfile.mkdtemp(prefix="plait-", dir="/tmp" if len(tempfile.gettempdir()) > 70 else None)
        self._context = zmq.Context()
        self._context.sndhwm = self._context.rcvhwm = 0
        self._socket = self._context.socket(zmq.ROUTER)
        self._socket.router_mandatory = True
        if options.ranks > 1:
            process.expect_heartbeats(self._socket)
        self._poller = zmq.asyncio.Poller()
        self._poller.register(self._socket, zmq.POLLIN)
        try:
            places = [place] if place else Placement.all_local(options, f"{self._folder}/store")
            one_machine = places[0].local_ranks == options.ranks
            address = self._bind(f"ipc://{self._folder}/socket") if one_machine else self._bind_for_machines()
            for each in places:
                self._processes[each.rank] = _start(Launch(options, each, os.getpid(), address, self._folder))
        except BaseException:
            self.close()
            raise

    def send(self, messages: Sequence[NewRequest | Abort]) -> None:
        """Never blocks. The messages for one replica reach it before one step, unless they are large."""
        for replica, batch in self._balancer.assign(messages).items() if self._balancer else [(0, messages)]:
            leader = 0 if self._options.enable_dp_attention else replica * self._options.replica_size
            for parcel in _parcels(batch):
                self._reach(identity(leader), msgspec.msgpack.encode((replica, parcel)))  # a loss shows in `receive`

    async def receive(self) -> list[Message]:
        """Wait for a message, and return all that have come."""
        await asyncio.sleep(0)  # a poll that is ready at once would not let other tasks run
        while not (messages := self._collect()):
            await self._poller.poll(WATCH_MS)
        return messages

    def wait(self) -> list[Message]:
        """`receive`, for a caller with no event loop."""
        while not (messages := self._collect()):
            self._socket.poll(WATCH_MS)
        return messages

    def close(self) -> None:
        self._kill()
        for child in self._processes.values():
            with suppress(subprocess.TimeoutExpired):  # a process stuck in a driver outlasts even SIGKILL
                child.wait(_EXIT_SECONDS)
        self._context.destroy(linger=0)  # which ends the ranks on other machines
        shutil.rmtree(self._folder, ignore_errors=True)

    def _bind(self, address: str) -> str:
        self._socket.bind(address)
        return self._socket.get_string(zmq.LAST_ENDPOINT)

    def _bind_for_machines(self) -> str:
        """The other machines know this one as MASTER_ADDR. Only a loopback address says which interface that is."""
        host = os.environ["MASTER_ADDR"]
        host, interface = "127.0.0.1" if host == "localhost" else host, "*"
        self._socket.ipv6 = ":" in host
        name = f"[{host}]" if ":" in host else host
        with suppress(ValueError):  # a host name
            interface = name if ipaddress.ip_address(host).is_loopback else interface
        port = self._bind(f"tcp://{interface}:*").rpartition(":")[2]
        return f"tcp://{name}:{port}"

    def _reach(self, name: bytes, message: bytes) -> bool:
        try:
            self._socket.send(name, zmq.SNDMORE)
            self._socket.send(message)
        except zmq.ZMQError as error:
            if error.errno != zmq.EHOSTUNREACH:
                raise
            return False
        return True

    def _collect(self) -> list[Message]:
        lost = self._look_for_losses()  # first, so that a rank's last words are not missed
        messages: list[Message] = []
        while self._failure is None:
            try:
                sender = self._socket.recv(zmq.NOBLOCK)
            except zmq.Again:
                self._failure = Failed(lost) if lost else None
                break
            body = self._socket.recv()
            if sender in self._ranks:
                messages += self._accept(self._ranks[sender], self._decoder.decode(body))
            elif sender in self._lifelines:
                self._unanswered[sender] = 0
        if self._failure is None:
            return messages
        self._kill()
        return [*messages, self._failure]

    def _accept(self, rank: int, message: Message) -> list[Message]:
        if isinstance(message, StepOutput):
            replica = rank // self._options.replica_size
            return [self._balancer.account(replica, message) if self._balancer else message]
        if isinstance(message, Failed):
            self._failure = message
            return []
        self._ready.append(message)
        if len(self._ready) < self._options.ranks:
            return []
        least = min(self._ready, key=lambda ready: (ready.max_model_len, ready.pages))  # so a request fits anywhere
        if self._options.data_parallel_size > 1:
            self._balancer = Balancer(self._options.data_parallel_size, least, self._options.enable_prefix_caching)
        return [least]

    def _look_for_losses(self) -> str | None:
        if time.monotonic() < self._next_look:
            return None
        self._next_look = time.monotonic() + WATCH_SECONDS
        for rank, child in self._processes.items():
            if (status := child.poll()) is not None:
                how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
                hint = " (as happens when memory runs out)" if status == -signal.SIGKILL else ""
                return f"{self._name(rank)} {how}{hint}"
        for lifeline, probes in self._unanswered.items():
            rank, timeout = self._lifelines[lifeline], self._options.watchdog_timeout
            if not self._reach(lifeline, b"") and not self._is_exiting(rank):
                return f"{self._name(rank)} has died or stopped answering"
            # Probes are counted, not seconds, so that time in which this process too was suspended is no one's fault.
            if timeout and probes * WATCH_SECONDS > timeout:
                self._show_stack(rank)
                return f"{self._name(rank)} has made no progress for {timeout:g} s (--watchdog-timeout)"
            self._unanswered[lifeline] += len(self._ready) == self._options.ranks
        return "torchrun has died" if self._launcher not in (None, os.getppid()) else None

    def _show_stack(self, rank: int) -> None:
        if rank in self._processes:
            self._processes[rank].send_signal(signal.SIGUSR1)
            time.sleep(WATCH_SECONDS)

    def _is_exiting(self, rank: int) -> bool:
        """A process closes its connections a moment before its status, which says more, can be read."""
        with suppress(KeyError, subprocess.TimeoutExpired):
            self._processes[rank].wait(WATCH_SECONDS)
            return True
        return False

    def _name(self, rank: int) -> str:
        return "the engine's process" if self._options.ranks == 1 else f"the process of rank {rank}"

    def _kill(self) -> None:
        for child in self._processes.values():
            child.kill()


def _parcels(batch: Sequence[NewRequest | Abort]) -> Iterator[Sequence[NewRequest | Abort]]:
    """Runs of about what the engine takes in one step. A token packs into three bytes, more or less."""
    start = size = 0
    for end, message in enumerate(batch, 1):
        if isinstance(message, NewRequest):
            size += 3 * len(message.prompt) + message.attached_bytes
        if size >= ARRIVAL_BYTES or end == len(batch):
            yield batch[start:end]
            start, size = end, 0


def _start(launch: Launch) -> subprocess.Popen[bytes]:
    """A fresh interpreter, unlike multiprocessing, neither forks a live server nor runs the host's script again."""
    return subprocess.Popen(
        [sys.executable, "-P", "-m", process.__name__, msgspec.json.encode(launch).decode()],
        stdin=subprocess.DEVNULL,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
    )
