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
# is withdrawn until it makes one. A validator allows 15 s, and a second for so many prompt ids.
SILENT_SECONDS = 12.0
SLOWEST_PREFILL = 100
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
        self._heard_at = 0.0  # the last token, or the end of an idle time
        self._unread = 0  # prompt ids of the jobs that have no token yet

    async def generate(self, job: Job) -> AsyncGenerator[Token, None]:
        """A failure withdraws the server before the job hears of it, so that no validator sends
        another job, or counts this one as a miss."""
        if not self.jobs:
            self._heard_at = time.monotonic()
        unread = len(job.prompt_ids) + len(job.resumed_ids)
        self.jobs += 1
        self._unread += unread
        try:
            async with contextlib.aclosing(self.server.generate(job)) as tokens:
                async for token in tokens:
                    self._unread, unread = self._unread - unread, 0
                    self._heard_at = time.monotonic()
                    yield token
        except EngineError as error:
            if self.fitness.passes and not isinstance(error, Rejection):
                self._withdraw(error)
            raise
        finally:
            self.jobs -= 1
            self._unread -= unread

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
            if self.fitness.passes and self._is_silent():
                self._withdraw(EngineError("its jobs get no tokens"))
            if fitness.passes and not self.fitness.passes:
                await self._require_a_token()
                self._become(fitness)

    def _is_silent(self) -> bool:
        allowed = SILENT_SECONDS + self._unread / SLOWEST_PREFILL
        return self.jobs > 0 and time.monotonic() - self._heard_at > allowed

    async def _require_a_token(self) -> None:
        try:
            async with asyncio.timeout(CANARY_SECONDS):
                async for _ in self.server.generate(CANARY):
                    self._heard_at = time.monotonic()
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
