"""A reply's way to its caller.

The status line waits for the first bytes, so a failure until then is a proper HTTP error. Through a
long silence, filler that clients skip keeps them and their proxies from timing out.
"""

import asyncio
import contextlib
from dataclasses import dataclass
from time import monotonic

from aiohttp import HttpVersion11, web

from spellproof.validator.api.errors import error_response
from spellproof.validator.api.plan import Options

_STREAM_HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",  # or nginx collects the events
}
_PLAIN_HEADERS = {"Content-Type": "application/json; charset=utf-8"}


@dataclass(frozen=True)
class Patience:
    """In seconds."""

    # The longest silence of a stream: under the 5 s that httpx waits by default.
    keep_alive: float = 4.0
    # Filler costs a plain reply its status code, so it comes just before proxies give up, at 60 s.
    plain_keep_alive: float = 50.0


class _Response(web.StreamResponse):
    _send_headers_immediately = False  # they go in one write with the first bytes of the body


class Burst:
    """Writes what the wires have queued, back to back, before the loop next waits. Among the work
    that makes their bytes, each write would cost the kernel twice as much."""

    def __init__(self) -> None:
        self._wires: list[Wire] = []

    def add(self, wire: "Wire") -> None:
        if not self._wires:
            asyncio.get_running_loop().call_soon(self._write)
        self._wires.append(wire)

    def _write(self) -> None:
        wires, self._wires = self._wires, []
        Wire.flush(wires)


class Wire:
    __slots__ = (
        "_burst", "_filling", "_headers", "_held", "_holding", "_id_header", "_interval",
        "_queued", "_request", "_response", "_sent_at", "_socket", "_stream", "_timer", "is_clear",
    )  # fmt: skip

    def __init__(
        self,
        request: web.Request,
        reply_id: str,
        options: Options,
        patience: Patience,
        burst: Burst,
    ) -> None:
        # Whether `queue` may be used: nothing leaves yet, or the socket keeps up.
        self.is_clear = options.audit_first or not options.stream
        self._burst = burst
        self._queued = b""
        self._request = request
        self._stream = options.stream
        self._id_header = {"X-Request-Id": reply_id}
        self._headers = (_STREAM_HEADERS if self._stream else _PLAIN_HEADERS) | self._id_header
        self._interval = patience.keep_alive if self._stream else patience.plain_keep_alive
        self._holding = options.audit_first
        self._held: list[bytes] = []
        self._response: web.StreamResponse | None = None
        self._socket: asyncio.Transport | None = None
        self._sent_at = monotonic()
        self._timer: asyncio.TimerHandle | None = None
        self._filling: asyncio.Task[None] | None = None

    async def send(self, data: bytes) -> None:
        """If the caller asked for the audit first, nothing leaves before `end`."""
        if self._holding:
            self._held.append(data)
            return
        self.flush([self])
        self.is_clear = False
        await (self._response or await self._open()).write(data)
        self._sent_at = monotonic()
        if self._request.version >= HttpVersion11:  # so the body comes in chunks
            self._socket = socket = self._request.transport
            self.is_clear = socket is not None and not socket.get_write_buffer_size()

    def queue(self, data: bytes) -> None:
        """`send`, with no need of a task."""
        if self._holding:
            self._held.append(data)
            return
        if not self._queued:
            self._burst.add(self)
        self._queued += data

    @staticmethod
    def flush(wires: "list[Wire]") -> None:
        now = monotonic()
        for wire in wires:
            data, wire._queued = wire._queued, b""
            if data and (socket := wire._socket):
                wire._sent_at = now
                if socket.is_closing():
                    wire.is_clear = False
                else:
                    socket.write(b"%x\r\n%b\r\n" % (len(data), data))
                    wire.is_clear = not socket.get_write_buffer_size()

    async def end(self, data: bytes) -> web.StreamResponse:
        self.stop_keep_alive()
        self.flush([self])
        data = b"".join((*self._held, data))
        if self._response is None:
            return web.Response(body=data, headers=self._headers)
        await self._response.write_eof(data)
        return self._response

    async def fail(self, error: Exception) -> web.StreamResponse:
        self.stop_keep_alive()
        self.flush([self])
        transport = self._request.transport
        if isinstance(error, ConnectionError) and (transport is None or transport.is_closing()):
            return self._response or web.Response()  # the caller left, and nobody reads this
        response = error_response(error)
        if self._response is None:
            response.headers.update(self._id_header)
            return response
        with contextlib.suppress(ConnectionError):
            if self._stream:
                await self._response.write_eof(f"data: {response.text}\n\n".encode())
            elif transport:
                # The status said 200, so the body is left unfinished, which no client accepts.
                await self._response.write(str(response.text).encode())
                transport.close()
        return self._response

    def keep_alive(self) -> None:
        """One timer a reply, not one a token: when it fires, it looks at the last send."""
        wait = self._sent_at + self._interval - monotonic()
        if wait <= 0:
            wait = self._interval
            # A caller with bytes still to read is not waiting for us.
            if (transport := self._request.transport) and not transport.get_write_buffer_size():
                self._filling = asyncio.create_task(self._fill())
        self._timer = asyncio.get_running_loop().call_later(wait, self.keep_alive)

    def stop_keep_alive(self) -> None:
        for pending in (self._timer, self._filling):
            if pending:
                pending.cancel()

    async def _open(self) -> web.StreamResponse:
        self._response = _Response(headers=self._headers)
        if self._request.version < HttpVersion11:  # with no chunks, only closing ends the body
            self._response.force_close()
        await self._response.prepare(self._request)
        return self._response

    async def _fill(self) -> None:
        with contextlib.suppress(ConnectionError):
            filler = b": keep-alive\n\n" if self._stream else b"\n"
            await (self._response or await self._open()).write(filler)
