"""One link to a miner, after the handshake: jobs out, and tokens into their streams."""

import asyncio
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from aiohttp import ClientWebSocketResponse, WSMsgType

from spellproof.host.registry import MinerEntry
from spellproof.protocol.evidence import ROW_BYTES, is_well_formed, rows_of
from spellproof.protocol.faults import MinerFault, MissReason, ProtocolError
from spellproof.protocol.job import Job, Token
from spellproof.protocol.messages import (
    Cancel,
    End,
    Generate,
    Grant,
    Message,
    Refusal,
    Report,
    Step,
    decode_from_miner,
    encode,
)
from spellproof.validator.gateway.stream import Listener, Stream, Terms
from spellproof.validator.policy.routing import Speed
from spellproof.validator.policy.standing import Standing

# Tokens and ends are bounded by the jobs that we send. Every other byte from a miner comes out of
# an allowance, so that a flood loses its link before it slows any other.
BYTES_PER_TOKEN = 1024  # five times the usual
BYTES_PER_FRAME = 256  # what even an empty frame is charged
ALLOWANCE_BYTES = 256 * 1024
ALLOWANCE_PER_SECOND = 32 * 1024

PINGS_PER_STALL = 3
# Handing work back in a drain is no miss. Without this rest, it would be a free way to refuse.
REST_SECONDS = 10.0
# Streams are checked for time-outs no more often than this, in a stall.
CHECKS_PER_STALL = 30


@dataclass
class History:
    """What is known of a miner from one link to the next."""

    speed: Speed = field(default_factory=Speed)
    rests_until: float = 0.0  # on the monotonic clock


class _Slot(Stream):
    """Taken until the miner ends the stream, even if we have given up on it."""

    __slots__ = ("cancel_sent", "first_token_at", "sent_at")

    def __init__(self, job: Job, listener: Listener, terms: Terms, miner: str) -> None:
        super().__init__(job, listener, terms, miner=miner, started_at=time.time())
        self.sent_at = time.monotonic()
        self.first_token_at: float | None = None
        self.cancel_sent = False


class Link:
    def __init__(
        self,
        socket: ClientWebSocketResponse,
        entry: MinerEntry,
        grant: Grant,
        terms: Terms,
        history: History,
        on_room: Callable[["Link"], None],
    ) -> None:
        self.entry = entry
        self.release = terms.release.id
        self.grant = grant
        self.speed = history.speed
        self.standing = Standing()
        self.ready = False  # whether its standing lets it serve callers
        self.open = True  # whether it takes new jobs of any kind
        self._socket = socket
        self._history = history
        self._terms = terms
        self._on_room = on_room
        self._slots: dict[int, _Slot] = {}
        self._numbers = itertools.count()
        self._outbox: asyncio.Queue[tuple[bytes, WSMsgType]] = asyncio.Queue()
        self._silence = 0.0
        self._unchecked = 0.0
        self._allowance = float(ALLOWANCE_BYTES)
        self._lost: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    @property
    def free_slots(self) -> int:
        resting = self._history.rests_until
        return self.grant.slots - len(self._slots) if self.open and not resting else 0

    @property
    def streams(self) -> list[Stream]:
        return [slot for slot in self._slots.values() if not slot.settled]

    def start(self, job: Job, listener: Listener) -> Callable[[], None]:
        """Take a slot and send the job. Returns the function that cancels it."""
        number = next(self._numbers)
        self._slots[number] = _Slot(job, listener, self._terms, self.entry.address)
        self._send(Generate(number, job))
        return lambda: self._cancel(number)

    def report(self, report: Report) -> bool:
        """Returns whether it was sent. A miner that reads nothing must not make us hold more."""
        if idle := self._outbox.empty():
            self._send(report)
        return idle

    def recall(self) -> None:
        """Give up every stream, with no blame."""
        for number, slot in list(self._slots.items()):
            slot.settle()
            self._cancel(number)

    def tick(self, seconds: float) -> None:
        self._allowance = min(self._allowance + seconds * ALLOWANCE_PER_SECOND, ALLOWANCE_BYTES)
        if 0 < self._history.rests_until < time.monotonic():
            self._history.rests_until = 0.0
            self._on_room(self)
        self._silence += seconds
        stall = self._terms.stall_seconds
        if self._silence > stall and not self._lost.done():
            silent = MinerFault(MissReason.TIMEOUT, f"the miner was silent for {stall:g} s")
            self._lost.set_exception(silent)
        elif self._silence > stall / PINGS_PER_STALL and self._outbox.empty():
            self._outbox.put_nowait((b"", WSMsgType.PING))
        self._unchecked += seconds
        if self._unchecked >= stall / CHECKS_PER_STALL:
            self._check_streams(self._unchecked)
            self._unchecked = 0.0

    def _check_streams(self, seconds: float) -> None:
        streams = self.streams
        reading = next((s for s in streams if not s.token_ids and s.prefill_seconds > 0), None)
        if reading:
            reading.prefill_seconds -= seconds
        for stream in streams:
            stream.tick(seconds, prefilling=reading is not None)
        for number in [number for number, slot in self._slots.items() if slot.settled]:
            self._cancel(number)

    async def serve(self) -> MinerFault:
        """Work until the link is lost, and return why. Its open streams then take that miss."""
        sides = [self._lost, asyncio.create_task(self._read()), asyncio.create_task(self._write())]
        try:
            done, _ = await asyncio.wait(sides, return_when=asyncio.FIRST_COMPLETED)
            fault = [_as_fault(side.exception()) for side in done].pop()
            self.open = False
            for stream in self.streams:
                stream.fail(fault.reason, str(fault))
            return fault
        finally:
            self.open = False
            for side in sides:
                side.cancel()
            self.recall()

    def _cancel(self, number: int) -> None:
        if (slot := self._slots.get(number)) and not slot.cancel_sent:
            slot.cancel_sent = True
            slot.cancel()
            self._send(Cancel(number))

    def _send(self, message: Message) -> None:
        self._outbox.put_nowait((encode(message), WSMsgType.BINARY))

    async def _write(self) -> None:
        while True:
            await self._socket.send_frame(*await self._outbox.get())

    async def _read(self) -> None:
        while True:
            kind, frame, _ = await self._socket.receive()
            self._silence = 0.0
            expected = 0
            if kind is WSMsgType.PING:
                await self._socket.pong(frame)
            elif kind is not WSMsgType.PONG:
                expected = self._handle(decode_from_miner(binary(kind, frame)))
            self._allowance -= max(0, BYTES_PER_FRAME + len(frame) - expected * BYTES_PER_TOKEN)
            if self._allowance < 0:
                raise MinerFault(MissReason.OVERRUN, "the miner floods the link")

    def _handle(self, message: Message) -> int:
        """Returns how many tokens or ends the message held."""
        match message:
            case Step():
                self._step(message)
                return len(message.ids)
            case End():
                self._end(message)
                return 1
            case Grant():
                self.grant = message
                self._on_room(self)
                return 0
            case Refusal():
                raise ConnectionResetError(f"the miner ended the link: {message.reason}")
        raise ProtocolError(f"{type(message).__name__} came after the handshake")

    def _step(self, step: Step) -> None:
        count, evidence = len(step.streams), step.evidence
        if not len(step.ids) == len(step.spellings) == count == len(evidence) / ROW_BYTES:
            raise ProtocolError("the ids, bytes and logprobs of a step differ in number")
        if not is_well_formed(evidence, self._terms.release.vocab_size):
            raise ProtocolError(
                "a step holds logprobs that are not finite, or ids that do not exist"
            )
        slots, tokens = self._slots, map(Token, step.ids, step.spellings, rows_of(evidence))
        for number, token in zip(step.streams, tokens, strict=True):
            slot = slots.get(number)
            if slot is None:
                raise ProtocolError(f"a token came for stream {number}, which is not open")
            if slot.first_token_at is None:
                slot.first_token_at = time.monotonic()
            slot.accept(token)

    def _end(self, end: End) -> None:
        slot = self._slots.pop(end.stream, None)
        if slot is None:
            raise ProtocolError(f"an end came for stream {end.stream}, which is not open")
        first_token_at = slot.first_token_at or slot.sent_at
        self.speed.observe(
            prompt=len(slot.job.prompt_ids) + len(slot.job.resumed_ids),
            tokens=len(slot.token_ids),
            waiting=first_token_at - slot.sent_at,
            decoding=time.monotonic() - first_token_at,
        )
        draining = self.grant.slots == 0
        if draining and not (slot.finish or slot.cancelled):
            self._history.rests_until = time.monotonic() + REST_SECONDS
        slot.end(end, draining=draining)
        self._on_room(self)


def binary(kind: WSMsgType, frame: object) -> bytes:
    """The content of a WebSocket message, which must be a binary frame."""
    if kind is WSMsgType.BINARY and isinstance(frame, bytes):
        return frame
    if kind is WSMsgType.TEXT:
        raise ProtocolError("garbled frame: text in place of msgpack")
    if kind is WSMsgType.ERROR and not isinstance(frame, OSError):
        raise ProtocolError(f"oversized or garbled frame: {frame}")
    raise ConnectionResetError("the connection closed")


def _as_fault(error: BaseException | None) -> MinerFault:
    match error:
        case MinerFault():
            return error
        case ProtocolError():
            return MinerFault(MissReason.MALFORMED_FRAME, str(error))
        case OSError():
            return MinerFault(MissReason.LINK_LOST, str(error))
    raise RuntimeError("the validator broke a link") from error
