"""One server behind a miner, which is offered only while it is up and has passed its check."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncGenerator, Awaitable, Callable

from spellproof.miner.engine import CANARY, EngineError
from spellproof.miner.fitness import Fitness
from spellproof.miner.vllm.server import Rejection, Server
from spellproof.protocol.job import Job, Token

log = logging.getLogger(__name__)

POLL_SECONDS = 1.0
# A server can answer /health while its workers hang. After this long with jobs and no token, it
# must make one to stay on offer. A validator allows 15 s of silence.
SILENT_SECONDS = 10.0
# The time that it gets for that token, behind whatever prompts it is reading.
CANARY_SECONDS = 60.0
# A server that failed its check is checked again when it restarts, or else after this long.
RECHECK_SECONDS = 600.0

Checker = Callable[[Server], Awaitable[Fitness]]


class Backend:
    def __init__(self, server: Server, check: Checker, on_change: Callable[[], None]) -> None:
        self.server = server
        self.fitness = Fitness(passes=False, summary="not reached yet")
        self.context_length = 0
        self.jobs = 0
        self._check = check
        self._on_change = on_change
        self._owes_since: float | None = None  # a token, to some job

    async def generate(self, job: Job) -> AsyncGenerator[Token, None]:
        """A failure withdraws the server before the job hears of it, so that no validator sends
        another job, or counts this one as a miss."""
        self.jobs += 1
        self._owes_since = self._owes_since or time.monotonic()
        try:
            async with contextlib.aclosing(self.server.generate(job)) as tokens:
                async for token in tokens:
                    self._owes_since = None
                    yield token
                    self._owes_since = self._owes_since or time.monotonic()
            if self.jobs == 1:
                self._owes_since = None
        except EngineError as error:
            if self.fitness.passes and not isinstance(error, Rejection):
                self._withdraw(error)
            raise
        finally:
            self.jobs -= 1

    async def supervise(self) -> None:
        while True:
            try:
                await self._follow_one_run()
            except EngineError as error:
                self._withdraw(error)
                await asyncio.sleep(POLL_SECONDS)

    async def _follow_one_run(self) -> None:
        """From a server's start until it is gone. What comes back may have other flags, so it is
        checked anew."""
        await self.server.require_health()
        self.context_length = (await self.server.model()).max_model_len
        self._become(Fitness(passes=False, summary="being checked"))
        fitness = await self._check(self.server)
        await self.server.require_health()  # if it died meanwhile, the check says nothing
        self._become(fitness, logging.INFO if fitness.passes else logging.ERROR)
        recheck_at = time.monotonic() + RECHECK_SECONDS
        while fitness.passes or time.monotonic() < recheck_at:
            await asyncio.sleep(POLL_SECONDS)
            await self.server.require_health()
            silence = time.monotonic() - (self._owes_since or time.monotonic())
            if self.fitness.passes and self.jobs and silence > SILENT_SECONDS:
                self._withdraw(EngineError(f"no token came for {SILENT_SECONDS:g} s"))
            if fitness.passes and (not self.fitness.passes or silence > SILENT_SECONDS):
                await self._require_a_token()
                self._become(fitness)

    async def _require_a_token(self) -> None:
        try:
            async with asyncio.timeout(CANARY_SECONDS):
                async for _ in self.server.generate(CANARY):
                    self._owes_since = None
        except TimeoutError:
            raise EngineError(f"no token came for {CANARY_SECONDS:g} s") from None

    def _withdraw(self, error: EngineError) -> None:
        self._become(Fitness(passes=False, summary=f"down: {error}"), logging.WARNING)

    def _become(self, fitness: Fitness, level: int = logging.INFO) -> None:
        if fitness != self.fitness:
            self.fitness = fitness
            log.log(level, "%s", fitness.summary, extra={"engine": self.server.url})
            differences = [f"{s.name} differ. {s.detail}" for s in fitness.stages if not s.agrees]
            for note in (*differences, *fitness.warnings) if fitness.passes else ():
                log.warning("%s", note, extra={"engine": self.server.url})
            self._on_change()
