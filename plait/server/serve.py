"""`plait serve`: the app on uvicorn, from binding the port to the exit status."""

import asyncio
import gc
import logging
import os
import signal
import socket
import time
from contextlib import suppress
from types import FrameType

import uvicorn

from plait.errors import PlaitError
from plait.options import EngineOptions
from plait.scheduler import process
from plait.scheduler.placement import Placement
from plait.server.app import build_app
from plait.server.service import ServerOptions, Service

log = logging.getLogger(__name__)

_LAST_WORDS_SECONDS = 5  # after the engine dies, /health says why for this long before the server exits


class _Server(uvicorn.Server):
    """SIGTERM lets running requests finish, and Ctrl-C fails them at once."""

    def __init__(self, config: uvicorn.Config, service: Service) -> None:
        super().__init__(config)
        self._service = service
        self._interrupted = False
        self.failure: str | None = None

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self.should_exit = True
        if sig == signal.SIGINT and (dispatching := self._service.dispatching):
            self.force_exit, self._interrupted = self._interrupted, True
            dispatching.get_loop().call_soon_threadsafe(dispatching.cancel)

    async def run_service(self, listener: socket.socket, url: str) -> None:
        started = time.monotonic()
        async with self._service.running():
            assert self._service.dispatching is not None
            self._service.dispatching.add_done_callback(self._on_engine_end)
            gc.freeze()  # a full collection over the imported modules would stall every stream
            listener.listen(self.config.backlog)
            log.info("Serving %s at %s, ready in %.1f s", self._service.names[0], url, time.monotonic() - started)
            await self.serve([listener])

    def _on_engine_end(self, dispatching: asyncio.Task[None]) -> None:
        if not dispatching.cancelled():
            self.failure = self._service.trouble
            dispatching.get_loop().call_later(_LAST_WORDS_SECONDS, setattr, self, "should_exit", True)


def run(options: EngineOptions, server_options: ServerOptions, host: str, port: int) -> None:
    place = Placement.from_torchrun(options)
    if place is not None and place.rank > 0:  # only the first process serves HTTP; each other one is a rank
        process.run(process.Launch(options, place, os.getppid()))
    app = build_app(options, server_options, place)
    config = uvicorn.Config(app, lifespan="off", log_config=None, access_log=False, timeout_keep_alive=75, ws="none")
    server = _Server(config, app.state.service)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # until uvicorn takes over, there is nothing to drain
    with _bind(host, port) as listener, suppress(KeyboardInterrupt):
        url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        with asyncio.Runner(loop_factory=config.get_loop_factory()) as runner:
            runner.run(server.run_service(listener, url))
    if server.failure:
        raise PlaitError(server.failure)


def _bind(host: str, port: int) -> socket.socket:
    """Bound before the model loads, so that a port in use is found at once. It listens only once all is ready."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise PlaitError(f"cannot listen on {host} port {port}: {error.strerror}") from None
    return listener
