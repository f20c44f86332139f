"""A TCP relay between a validator and a miner, so that their link can be cut."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from spellproof.host.listener import LOOPBACK
from spellproof.protocol.evidence import ROW_BYTES


class Cable:
    def __init__(self, far_port: int) -> None:
        self.port = 0
        self._far_port = far_port
        self._whole = True
        self._ends: set[asyncio.StreamWriter] = set()
        self._tokens = asyncio.Event()

    @contextlib.asynccontextmanager
    async def laid(self) -> AsyncIterator[None]:
        server = await asyncio.start_server(self._connect, LOOPBACK, 0)
        self.port = server.sockets[0].getsockname()[1]
        try:
            yield
        finally:
            server.close()
            self.cut()

    async def carrying_tokens(self) -> None:
        """Wait for the miner's next tokens. TLS hides what it says, but a ping is far shorter."""
        self._tokens.clear()
        await self._tokens.wait()

    def cut(self) -> None:
        self._whole = False
        for end in self._ends:
            end.transport.abort()

    def mend(self) -> None:
        self._whole = True

    async def _connect(self, reader: asyncio.StreamReader, near: asyncio.StreamWriter) -> None:
        with contextlib.closing(near), contextlib.suppress(OSError):
            answers, far = await asyncio.open_connection(LOOPBACK, self._far_port)
            with contextlib.closing(far):
                if self._whole:
                    out, back = self._carry(reader, far), self._carry(answers, near, self._tokens)
                    await asyncio.gather(out, back)

    async def _carry(
        self,
        source: asyncio.StreamReader,
        sink: asyncio.StreamWriter,
        tokens: asyncio.Event | None = None,
    ) -> None:
        self._ends.add(sink)
        try:
            with contextlib.closing(sink), contextlib.suppress(OSError):
                while (data := await source.read(2**16)) and not sink.is_closing():
                    sink.write(data)
                    if tokens and len(data) > ROW_BYTES:
                        tokens.set()
                    await sink.drain()
        finally:
            self._ends.discard(sink)
