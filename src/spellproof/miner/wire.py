"""A link's WebSocket, in terms of messages."""

import asyncio
import contextlib
from collections import deque

from aiohttp import WSCloseCode, WSMsgType, web

from spellproof.protocol.faults import ProtocolError
from spellproof.protocol.job import Token
from spellproof.protocol.messages import (
    MAX_FRAME_BYTES,
    FromValidator,
    Message,
    Refusal,
    Step,
    decode_from_validator,
    encode,
)

# A silent validator is pinged after this long, and loses its link after half as long again.
HEARTBEAT_SECONDS = 30.0
# The time that a peer gets to take a last frame and answer the close.
CLOSE_SECONDS = 2.0
# Unsent tokens and messages at which streams pause: about 1 MB, well within one frame.
BACKLOG = 4096
# The length of a `Remark`.
REMARK_CHARACTERS = 500


class Wire(web.WebSocketResponse):
    """Sending never blocks: `write_forever` takes what is queued, in order. Those who queue wait
    for `has_room` first, so a validator that stops reading stops the work and not the miner."""

    def __init__(self) -> None:
        super().__init__(
            timeout=CLOSE_SECONDS,
            autoping=False,
            heartbeat=HEARTBEAT_SECONDS,
            compress=False,
            max_msg_size=MAX_FRAME_BYTES + 1,  # aiohttp's bound is exclusive
        )
        self.has_room = asyncio.Event()
        self.has_room.set()
        self._queue: deque[Message | list[tuple[int, Token]] | asyncio.Event] = deque()
        self._backlog = 0
        self._queued = asyncio.Event()
        self._echoes: dict[bytes, asyncio.Event] = {}

    async def read(self) -> FromValidator:
        """The next message. Raises `ConnectionError` once the peer is gone."""
        while True:
            frame = await self.receive()
            if frame.type is WSMsgType.BINARY:
                return decode_from_validator(frame.data)
            if frame.type is WSMsgType.PING:
                await self.pong(frame.data)
            elif frame.type is WSMsgType.PONG:
                if echo := self._echoes.pop(bytes(frame.data), None):
                    echo.set()
            elif frame.type is WSMsgType.TEXT:
                raise ProtocolError("a link carries binary frames, not text")
            else:
                raise ConnectionResetError(str(self.exception() or "the validator closed the link"))

    def queue(self, message: Message) -> None:
        self._queue.append(message)
        self._grow()

    def queue_token(self, stream: int, token: Token) -> None:
        """Tokens that are queued before the writer's next turn share a frame."""
        if self._queue and isinstance(step := self._queue[-1], list):
            step.append((stream, token))
        else:
            self._queue.append([(stream, token)])
        self._grow()

    async def round_trip(self) -> None:
        """Wait until the validator has read all that is queued."""
        echo = asyncio.Event()
        self._queue.append(echo)
        self._grow()
        await echo.wait()

    async def write_forever(self) -> None:
        while True:
            await self._queued.wait()
            self._queued.clear()
            while self._queue:
                entry = self._queue.popleft()
                if isinstance(entry, asyncio.Event):
                    mark = str(id(entry)).encode()
                    self._echoes[mark] = entry
                    await self.ping(mark)
                else:
                    message = _step(entry) if isinstance(entry, list) else entry
                    await self.send_bytes(encode(message))
                self._backlog -= len(entry) if isinstance(entry, list) else 1
                if self._backlog < BACKLOG:
                    self.has_room.set()

    async def refuse(self, reason: str) -> None:
        """Name the cause of the close that follows, if the peer still listens."""
        with contextlib.suppress(ConnectionError, TimeoutError):
            async with asyncio.timeout(CLOSE_SECONDS):
                await self.send_bytes(encode(Refusal(reason[:REMARK_CHARACTERS])))

    async def close(
        self, *, code: int = WSCloseCode.OK, message: bytes = b"", drain: bool = True
    ) -> bool:
        if code == WSCloseCode.MESSAGE_TOO_BIG:  # aiohttp closes before `read` hears of it
            await self.refuse(f"oversized frame: the limit is {MAX_FRAME_BYTES} bytes")
        return await super().close(code=code, message=message, drain=drain)

    def _grow(self) -> None:
        self._backlog += 1
        self._queued.set()
        if self._backlog >= BACKLOG:
            self.has_room.clear()


def _step(tokens: list[tuple[int, Token]]) -> Step:
    return Step(
        [stream for stream, _ in tokens],
        [token.id for _, token in tokens],
        [token.spelling for _, token in tokens],
        b"".join([token.evidence for _, token in tokens]),
    )
