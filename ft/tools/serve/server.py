"""Listens until it is asked to stop, and then ends each request that is still open."""

import asyncio
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import uvicorn

from ft.tools.serve.access import Access
from ft.tools.serve.app import Routes, make_app

_SECONDS_TO_READ_THE_END = 1


class Server(uvicorn.Server):
    def __init__(self, routes: Routes, access: Access, should_stop: Callable[[], bool]) -> None:
        super().__init__(uvicorn.Config(make_app(routes, access), log_level="error", lifespan="off"))
        self._routes = routes
        self._should_stop = should_stop

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals are the caller's."""
        yield

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or self._should_stop()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._routes.stop()
        asyncio.get_running_loop().call_later(_SECONDS_TO_READ_THE_END, self._drop_connections)
        await super().shutdown(sockets)

    def _drop_connections(self) -> None:
        """A client may never finish sending, or never read."""
        for connection in list(self.server_state.connections):
            connection.transport.abort()
