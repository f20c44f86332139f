"""Ports. A daemon binds before its slow start, so that a taken port is reported at once."""

import contextlib
import errno
import socket
import ssl
import sys
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING

from spellproof.protocol.faults import SetupError

if TYPE_CHECKING:
    from aiohttp import web

LOOPBACK = "127.0.0.1"

# Room for a burst of callers to connect at once; the kernel may cap it lower.
_BACKLOG = 4096
# Closing waits to flush, so without this a peer that never reads would keep its socket for ever.
_UNREAD_MILLISECONDS = 120_000


def bind(host: str, port: int) -> socket.socket:
    """A socket that holds the port and refuses connections until `serve` takes it."""
    try:
        family, kind, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind)
    except OSError as error:
        raise SetupError(f"cannot listen on {host}: {error.strerror}") from None
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if sys.platform == "linux":  # connections inherit it
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _UNREAD_MILLISECONDS)
        listener.bind(address)
    except OSError as error:
        listener.close()
        raise _cannot_listen(host, port, error) from None
    return listener


def free_port() -> int:
    with bind(LOOPBACK, 0) as listener:
        return int(listener.getsockname()[1])


@contextlib.asynccontextmanager
async def serve(
    app: "web.Application", listener: socket.socket, tls: ssl.SSLContext | None = None
) -> AsyncIterator[None]:
    """Serve `app`. A handler is cancelled when its peer leaves. On exit, handlers that still run
    get a second, so a daemon drains its streams first."""
    from aiohttp import web  # settings import this module, and `--help` should be quick

    runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=1)
    await runner.setup()
    try:
        try:
            listener.listen(_BACKLOG)
        except OSError as error:  # two daemons that start together can both bind
            host, port, *_ = listener.getsockname()
            raise _cannot_listen(host, port, error) from None
        await web.SockSite(runner, listener, ssl_context=tls, backlog=_BACKLOG).start()
        yield
    finally:
        await runner.cleanup()


def _cannot_listen(host: str, port: int, error: OSError) -> SetupError:
    if error.errno == errno.EADDRINUSE:
        return SetupError(f"port {port} on {host} is taken; stop its owner or choose another port")
    return SetupError(f"cannot listen on {host} port {port}: {error.strerror}")
