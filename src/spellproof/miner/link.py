"""One validator's link, after the handshake: jobs in, tokens and receipts out."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import dataclass, field
from functools import partial

from msgspec.structs import replace

from spellproof.host.registry import Member
from spellproof.miner.engine import Engine, EngineError
from spellproof.miner.grants import Allowance, objection
from spellproof.miner.metrics import Metrics
from spellproof.miner.wire import CLOSE_SECONDS, REMARK_CHARACTERS, Wire
from spellproof.protocol import evidence
from spellproof.protocol.faults import ProtocolError
from spellproof.protocol.identity import Identity
from spellproof.protocol.job import Job
from spellproof.protocol.messages import Cancel, Cause, End, Generate, Grant, Refusal, Report
from spellproof.protocol.receipt import work_statement
from spellproof.protocol.release import Release

log = logging.getLogger(__name__)

# After a validator has read a drain, jobs that it had already routed here get this long to arrive.
STRAGGLER_SECONDS = 0.25


@dataclass(slots=True)
class Stream:
    """A job, and all that was sent for it."""

    id: int
    job: Job
    token_ids: list[int] = field(default_factory=list)
    evidence: bytearray = field(default_factory=bytearray)


class Link:
    def __init__(
        self,
        wire: Wire,
        validator: Member,
        *,
        engine: Engine,
        identity: Identity,
        release: Release,
        metrics: Metrics,
        on_report: Callable[[Member, Report], None],
    ) -> None:
        self.validator = validator
        self.allowance = Allowance()
        self.streams: dict[int, asyncio.Task[None]] = {}
        self._wire = wire
        self._engine = engine
        self._identity = identity
        self._release = release
        self._metrics = metrics
        self._on_report = on_report
        self._ending: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._out_of_time = False
        self._last_grant: Grant | None = None

    async def serve(self) -> None:
        """Work until the link is lost (`ConnectionError`) or must be refused (`ProtocolError`)."""
        sides = [asyncio.create_task(self._read()), asyncio.create_task(self._wire.write_forever())]
        endings = [self._ending, *sides]
        try:
            ended, _ = await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
            ended.pop().result()
        finally:
            work = [*endings, *self.streams.values()]
            for task in work:
                task.cancel()
            await asyncio.gather(*work, return_exceptions=True)

    def grant(self, slots: int) -> None:
        if (grant := replace(self._engine.capacity, slots=slots)) != self._last_grant:
            self._last_grant = grant
            self.allowance.grant(slots, time.monotonic())
            self._wire.queue(grant)

    def end(self, cause: ConnectionError | ProtocolError) -> None:
        """Make `serve` raise `cause`."""
        if not self._ending.done():
            self._ending.set_exception(cause)

    async def drain(self, seconds: float) -> None:
        """Announce a drain, and return once the validator has the end of every stream. Those still
        open after `seconds` end as failed, with their work signed."""
        self.grant(0)
        if not await self._empties_within(seconds):
            self._out_of_time = True
            for task in self.streams.values():
                task.cancel()
            await self._empties_within(CLOSE_SECONDS)

    async def _empties_within(self, seconds: float) -> bool:
        emptied = asyncio.create_task(self._empty())
        endings = [emptied, self._ending]
        ended, _ = await asyncio.wait(endings, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        emptied.cancel()
        return bool(ended)

    async def _empty(self) -> None:
        await self._wire.round_trip()
        await asyncio.sleep(STRAGGLER_SECONDS)
        while True:
            if self.streams:
                await asyncio.wait(self.streams.values())
            await self._wire.round_trip()
            if not self.streams:
                return

    async def _read(self) -> None:
        while True:
            await self._wire.has_room.wait()
            match message := await self._wire.read():
                case Generate():
                    self._open(Stream(message.stream, message.job))
                case Cancel():
                    task = self.streams.get(message.stream)
                    if task and not task.cancelling():
                        task.cancel()
                case Report():
                    self._on_report(self.validator, message)
                case Refusal():
                    raise ConnectionResetError(f"the validator ended the link: {message.reason}")
                case _:
                    raise ProtocolError(f"{type(message).__name__} came after the handshake")

    def _open(self, stream: Stream) -> None:
        if stream.id in self.streams:
            raise ProtocolError(f"stream {stream.id} is already open")
        if len(self.streams) >= self.allowance.slots(time.monotonic()):
            reason: str | None = f"all {self.allowance.granted} granted slots are in use"
        else:
            reason = objection(stream.job, self._engine.capacity, self._release.vocab_size)
        if reason:
            self._sign(stream, Cause.REFUSED, reason)
            return
        task = self.streams[stream.id] = asyncio.create_task(self._generate(stream))
        # A callback runs even for a task that is cancelled before it starts.
        task.add_done_callback(partial(self._close, stream))

    async def _generate(self, stream: Stream) -> None:
        arrived, wire, vocab_size = time.monotonic(), self._wire, self._release.vocab_size
        async with aclosing(self._engine.generate(stream.job)) as tokens:
            async for token in tokens:
                row = token.evidence
                if len(row) != evidence.ROW_BYTES or not evidence.is_well_formed(row, vocab_size):
                    raise EngineError("the engine's logprobs are malformed or not finite")
                while not wire.has_room.is_set():
                    await wire.has_room.wait()
                if not stream.token_ids:
                    self._metrics.first_token.observe(time.monotonic() - arrived)
                stream.token_ids.append(token.id)
                stream.evidence += row
                wire.queue_token(stream.id, token)

    def _close(self, stream: Stream, task: asyncio.Task[None]) -> None:
        del self.streams[stream.id]
        if task.cancelled() and self._out_of_time:
            self._sign(stream, Cause.FAILED, "the miner stopped before the job was complete")
        elif task.cancelled():
            self._sign(stream, Cause.DONE, outcome="cancelled")
        elif isinstance(error := task.exception(), EngineError):
            self._sign(stream, Cause.FAILED, str(error))
        elif error:
            log.error("the engine broke", exc_info=error)
            self._sign(stream, Cause.FAILED, f"the engine raised {type(error).__name__}")
        else:
            self._sign(stream, Cause.DONE)

    def _sign(self, stream: Stream, cause: Cause, detail: str = "", outcome: str = "") -> None:
        job, ids, name = stream.job, stream.token_ids, self.validator.name
        work = work_statement(
            self.validator.address, self._release.id, job, ids, bytes(stream.evidence)
        )
        signature = self._identity.sign(work)
        self._wire.queue(End(stream.id, cause, signature, detail[:REMARK_CHARACTERS]))
        if detail:
            log.warning("job %s: %s", cause, detail, extra={"validator": name, "job": job.id})
        self._metrics.jobs.labels(name, outcome or cause).inc()
        if ids:
            self._metrics.prompt_tokens.labels(name).inc(len(job.prompt_ids) + len(job.resumed_ids))
            self._metrics.output_tokens.labels(name).inc(len(ids))
