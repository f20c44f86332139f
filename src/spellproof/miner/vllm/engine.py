"""One or more stock vLLM servers as one engine."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing

from msgspec.structs import replace

from spellproof.miner.engine import EngineError, OnChange
from spellproof.miner.settings import MinerSettings
from spellproof.miner.vllm.backend import Backend, Checker
from spellproof.miner.vllm.server import Rejection, Server
from spellproof.protocol.job import Job, Token
from spellproof.protocol.messages import MAX_SLOTS, Grant
from spellproof.protocol.release import Release
from spellproof.protocol.vocabulary import Vocabulary

# Prompts that begin with the same so many ids go to one server, which has that prefix cached,
# unless it has this many more jobs than the idlest.
_PREFIX_IDS = 256
_PREFIX_WORTH_JOBS = 2


class VllmEngine:
    """It has no slots until `watch` has found a server up and `check` has passed it."""

    def __init__(
        self, release: Release, vocabulary: Vocabulary, settings: MinerSettings, check: Checker
    ) -> None:
        self._slots = settings.slots  # of each server
        self._longest = settings.longest_job(release)
        # vLLM takes resumed ids for part of the prompt, which penalties and grammars do not count.
        self.capacity = Grant(0, self._longest, resumes=False)
        self._backends = [
            Backend(Server(url, release, vocabulary), check, self._reckon)
            for url in settings.engine_urls
        ]
        self._on_change: OnChange = lambda notes: None

    async def generate(self, job: Job) -> AsyncGenerator[Token, None]:
        """If a server fails, another goes on from the same token, where vLLM can."""
        untried, sent = set(self._backends), list[int]()
        failure = EngineError("no vLLM server is up")
        while backend := self._choose(job, untried):
            untried.remove(backend)
            rest = replace(job, resumed_ids=[*job.resumed_ids, *sent])
            try:
                async with aclosing(backend.generate(rest)) as tokens:
                    async for token in tokens:
                        sent.append(token.id)
                        yield token
                return
            except EngineError as error:
                if isinstance(error, Rejection) or (sent and job.sampling.counts_output):
                    raise
                failure = error
        raise failure

    async def watch(self, on_change: OnChange) -> None:
        self._on_change = on_change
        self._reckon()
        async with asyncio.TaskGroup() as group:
            for backend in self._backends:
                group.create_task(backend.supervise())

    async def close(self) -> None:
        for backend in self._backends:
            await backend.server.close()

    def _choose(self, job: Job, among: set[Backend]) -> Backend | None:
        able = [
            backend
            for backend in among
            if backend.fitness.passes
            and job.span <= backend.context_length
            and (backend.fitness.seeded or job.sampling.greedy)
            and (backend.fitness.constrains or not job.sampling.grammar)
        ]
        if not able:
            return None
        prefix = tuple(job.prompt_ids[:_PREFIX_IDS])
        home = max(able, key=lambda backend: hash((backend.server.url, prefix)))
        idlest = min(able, key=lambda backend: backend.jobs)
        near = home.jobs < min(self._slots, idlest.jobs + _PREFIX_WORTH_JOBS)
        return home if near else idlest

    def _reckon(self) -> None:
        """A grant promises only what every server on offer can do."""
        up = [backend for backend in self._backends if backend.fitness.passes]
        self.capacity = replace(self.capacity, slots=min(self._slots * len(up), MAX_SLOTS))
        if up:
            self.capacity = replace(
                self.capacity,
                context_length=min(self._longest, *(backend.context_length for backend in up)),
                seeded=all(backend.fitness.seeded for backend in up),
                constrains=all(backend.fitness.constrains for backend in up),
            )
        self._on_change([f"{each.server.url}: {each.fitness.summary}" for each in self._backends])
