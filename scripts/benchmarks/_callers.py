"""Streaming callers that cost little, so that they leave the cores to what is measured."""

import asyncio
import json
import time

from spellproof.host.listener import LOOPBACK
from spellproof.host.settings import DEFAULT_MODEL

_END = b"data: [DONE]"


def chat_request(key: str, tokens: int, number: int) -> bytes:
    messages = [{"role": "user", "content": f"Tell me story number {number}, please."}]
    fields = {"model": DEFAULT_MODEL, "messages": messages, "max_tokens": tokens, "stream": True}
    body = json.dumps(fields | {"stop": ["\nUser:", "</answer>"]}).encode()
    head = (
        f"POST /v1/chat/completions HTTP/1.1\r\nHost: {LOOPBACK}\r\nAuthorization: Bearer {key}\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
    )
    return head.encode() + body


class Caller(asyncio.Protocol):
    """One connection, kept open from request to request."""

    @classmethod
    async def connect(cls, port: int) -> "Caller":
        return (await asyncio.get_running_loop().create_connection(cls, LOOPBACK, port))[1]

    def connection_made(self, transport: asyncio.Transport) -> None:
        self.transport = transport
        self._done: asyncio.Future[None] | None = None
        self.started = False

    async def stream(self, request: bytes) -> float:
        """Reads the whole reply, and returns the seconds to its first event."""
        self._done, self._tail = asyncio.get_running_loop().create_future(), b""
        self.started, sent = False, time.perf_counter()
        self.transport.write(request)
        await self._done
        return self._first - sent

    def data_received(self, data: bytes) -> None:
        if self._done is None or self._done.done():
            return
        if data.startswith(b"HTTP/1.1 ") and not data.startswith(b"HTTP/1.1 200"):
            self._done.set_exception(RuntimeError(data[:600]))
            return
        if not self.started and b"data: " in data:
            self.started, self._first = True, time.perf_counter()
        self._tail = (self._tail + data[-400:])[-400:]
        if _END in self._tail:
            if b'"length"' in self._tail:
                self._done.set_result(None)
            else:
                self._done.set_exception(RuntimeError(f"the reply was cut short: {self._tail}"))

    def connection_lost(self, error: Exception | None) -> None:
        if self._done and not self._done.done():
            self._done.set_exception(ConnectionError("the server closed the connection"))
