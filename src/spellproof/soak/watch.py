"""Follows the network for as long as a soak lasts: its log, its standing and its processes."""

import asyncio
import contextlib
import time
from collections.abc import Callable

import aiohttp

from spellproof.protocol.faults import SetupError
from spellproof.soak.client import NETWORK_ERRORS
from spellproof.soak.journal import Journal
from spellproof.soak.network import LocalNetwork
from spellproof.soak.records import Sample
from spellproof.soak.target import Lookout, Target
from spellproof.validator.operator.overview import MinerView, ReleaseView

LOOK_SECONDS = 1.0
# However long a soak is, its charts have about this many points.
SAMPLES = 600


class Watch:
    def __init__(
        self,
        target: Target,
        http: aiohttp.ClientSession,
        lookout: Lookout | None,
        network: LocalNetwork | None,
        journal: Journal,
    ) -> None:
        self.view: ReleaseView | None = None  # none while the gateway does not answer
        self._healthy = False
        self._target = target
        self._http = http
        self._lookout = lookout
        self._network = network
        self._journal = journal
        self._followed = 0 if network else None  # a running validator's past is not this soak's
        self._sampled_at = 0.0
        self._looked = asyncio.Condition()

    def serves(self, names: list[str]) -> bool:
        """Whether the gateway takes requests, and could give them to each of these miners."""
        miners: list[MinerView] = self.view.miners if self.view else []
        return self._healthy and {each.name for each in miners if each.serving} >= set(names)

    async def until(self, condition: Callable[[], bool], seconds: float) -> bool:
        """Whether a look that ends within `seconds` from now finds `condition` true."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds), self._looked:
                await self._looked.wait()
                return await self._looked.wait_for(condition)
        return False

    async def run(self) -> None:
        period = self._journal.tally.started.duration / SAMPLES
        while True:
            await self.look(sample=time.monotonic() - self._sampled_at >= period)
            async with self._looked:
                self._looked.notify_all()
            await asyncio.sleep(LOOK_SECONDS)

    async def look(self, *, sample: bool) -> None:
        await self._revive()
        memory = self._network.memory() if self._network else {}
        try:
            async with self._http.get(f"{self._target.api.url}/health") as response:
                self._healthy = response.status == 200
            if self._lookout:
                self.view = await self._lookout.view()
                miners = self.view.miners if self.view else []
                self._journal.names |= {each.address: each.name for each in miners}
                await self._follow(self._lookout)
                if sample and not self._network:
                    memory = await self._lookout.memory()
        except NETWORK_ERRORS:
            self.view, self._healthy = None, False
        if sample:
            self._sampled_at, view = time.monotonic(), self.view
            self._journal.add(
                Sample(
                    memory=memory,
                    backlog=view.backlog if view else None,
                    void_note=view.void_note if view else None,
                    standings={each.name: each.status.value for each in view.miners}
                    if view
                    else {},
                )
            )

    async def _follow(self, lookout: Lookout) -> None:
        while True:
            feed = await lookout.feed(self._followed)
            for entry in feed.entries:
                if entry.release == self._target.release.id:
                    self._journal.add_entry(entry)
            self._followed = feed.entries[-1].number if feed.entries else feed.latest
            if self._followed >= feed.latest:
                return

    async def _revive(self) -> None:
        for child, crash in self._network.crashes() if self._network else ():
            if not self._journal.tally.healthy_at:
                cause = crash.last_line.removeprefix("error: ")
                raise SetupError(f"{child.name} cannot start: {cause} (see {child.log_file})")
            self._journal.add(crash)
            await child.start()
