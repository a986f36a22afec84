"""The engine's process: arrivals and aborts come in over one ZeroMQ socket, and each step goes out over another.

Run as `python -m plait.scheduler.process FOLDER OPTIONS`, where FOLDER holds the sockets and OPTIONS is JSON.
"""

from __future__ import annotations

import gc
import logging
import os
import shutil
import signal
import sys
import threading
from typing import TYPE_CHECKING, NoReturn

import msgspec
import zmq

from plait.errors import PlaitError
from plait.options import EngineOptions
from plait.scheduler.messages import Abort, Failed, NewRequest

if TYPE_CHECKING:
    from plait.scheduler.engine import Engine


def addresses(folder: str) -> tuple[str, str]:
    """The engine's inbox and outbox. The reader of each binds it, so that a writer never waits for a peer."""
    return f"ipc://{folder}/in", f"ipc://{folder}/out"


def log_to_stderr() -> None:
    """Show plait's log. Only for a process that plait itself starts: a host application sets up its own."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("plait").setLevel(logging.INFO)


def loop(engine: Engine, inbox: zmq.Socket[bytes], outbox: zmq.Socket[bytes]) -> NoReturn:
    """Step for as long as there is work, and sleep on the inbox when there is none."""
    decoder = msgspec.msgpack.Decoder(list[NewRequest | Abort])
    encoder = msgspec.msgpack.Encoder()
    outbox.send(encoder.encode(engine.ready))
    while True:
        if not engine.busy:
            inbox.poll()
        while inbox.get(zmq.EVENTS) == zmq.POLLIN:
            for message in decoder.decode(inbox.recv()):
                if isinstance(message, Abort):
                    engine.abort(message.id)
                else:
                    engine.submit(message)
        outbox.send(encoder.encode(engine.step()))  # also after the last abort, which changes the gauges


def _exit_with_parent(folder: str) -> NoReturn:
    """The parent holds the other end of stdin, which closes however the parent ends."""
    os.read(sys.stdin.fileno(), 1)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


def main(folder: str, options: str) -> None:
    # A signal to the whole process group is the parent's to act on: it may still have requests to drain.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, args=(folder,), daemon=True).start()
    log_to_stderr()

    context = zmq.Context()
    context.sndhwm = context.rcvhwm = 0
    inbox, outbox = context.socket(zmq.PULL), context.socket(zmq.PUSH)
    inbox_address, outbox_address = addresses(folder)
    inbox.bind(inbox_address)
    outbox.connect(outbox_address)
    try:
        from plait.scheduler.engine import Engine  # only here: the API process imports this module, but not torch

        engine = Engine(msgspec.json.decode(options, type=EngineOptions))
        gc.freeze()  # a full collection over torch's objects would stall a step
        loop(engine, inbox, outbox)
    except PlaitError as error:
        reason = str(error)
    except Exception as error:
        logging.getLogger("plait").exception("The engine failed")
        reason = f"the engine failed with {type(error).__name__}; its traceback is in the server's log"
    outbox.send(msgspec.msgpack.encode(Failed(reason)))
    context.destroy(linger=1000)
    os._exit(1)  # a broken device can hang an orderly exit


if __name__ == "__main__":
    main(*sys.argv[1:])
