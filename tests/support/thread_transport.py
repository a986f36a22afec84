"""An HTTP transport for tests that send from many threads through one client."""

import threading

import httpx


class ThreadTransport(httpx.BaseTransport):
    """An httpx transport with a pool of connections for each thread.

    In httpx's own, one thread may close a connection as idle just as another begins to use it, and
    that request then fails through no fault of the server.
    """

    def __init__(self):
        self._pools = {}

    def handle_request(self, request):
        thread = threading.get_ident()
        if thread not in self._pools:
            # Test servers speak plain HTTP, and loading certificates is slow.
            self._pools[thread] = httpx.HTTPTransport(verify=False)
        return self._pools[thread].handle_request(request)

    def close(self):
        for pool in list(self._pools.values()):
            pool.close()
