"""Keeps a link open to every miner in the registry, and each link's standing up to date."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Mapping

from spellproof.host.registry import MinerEntry, Registry, changes
from spellproof.protocol.faults import ProtocolError
from spellproof.protocol.identity import Identity
from spellproof.validator.gateway.dial import dial
from spellproof.validator.gateway.link import History, Link
from spellproof.validator.gateway.stream import Terms
from spellproof.validator.policy.standing import Standing, Status
from spellproof.validator.store.log import Seat
from spellproof.validator.store.members import Sighting

log = logging.getLogger(__name__)

# The pause before dialling again is this share of the time that a miner has been down, within these
# bounds. So one that restarts is soon back, and an address that is no miner is left in peace.
PAUSE_SHARE = 0.1
SHORTEST_PAUSE_SECONDS = 0.2
LONGEST_PAUSE_SECONDS = 60.0
# A link that ends sooner does not count as having been up.
STEADY_SECONDS = 2.0


class Fleet:
    def __init__(
        self,
        identity: Identity,
        terms: Mapping[str, Terms],  # by release
        registry: Registry,
        on_room: Callable[[Link], None],
    ) -> None:
        self.links: list[Link] = []
        self._identity = identity
        self._terms = terms
        self._registry = registry
        self._members = registry.read()
        self._on_room = on_room
        self._standings: Mapping[Seat, Standing] = {}
        self._histories: defaultdict[Seat, History] = defaultdict(History)
        self._diallers: dict[MinerEntry, asyncio.Task[None]] = {}
        self._notes: dict[str, str] = {}

    def standing(self, miner: str, release: str) -> Standing:
        return self._standings.get(Seat(miner, release)) or Standing()

    def ready(self, release: str | None = None) -> list[Link]:
        """The links that callers' jobs can go to, when they have room."""
        links = [link for link in self.links if link.ready and link.open and link.grant.slots]
        return [link for link in links if release in (None, link.release)]

    def update(self, standings: Mapping[Seat, Standing]) -> None:
        self._standings = standings
        for link in self.links:
            self._apply_standing(link)

    def sightings(self, now: float) -> list[Sighting]:
        links, seen = {link.entry: link for link in self.links}, []
        for entry in self._members.miners:
            if link := links.get(entry):
                state = _describe(link), link.speed.value, now, link.release
                seen.append(Sighting(entry.address, entry.name, *state))
            else:
                note = self._notes.get(entry.address, "down")
                seen.append(Sighting(entry.address, entry.name, note, None, now, None))
        return seen

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            self._follow(tasks)
            async for members in changes(self._registry, self._members):
                self._members = members
                log.info("the registry now lists %d miners", len(members.miners))
                self._follow(tasks)

    def _follow(self, tasks: asyncio.TaskGroup) -> None:
        listed = set(self._members.miners)
        for entry in self._diallers.keys() - listed:
            tasks.create_task(self._retire(entry, self._diallers.pop(entry)))
        for entry in listed - self._diallers.keys():
            self._diallers[entry] = tasks.create_task(self._keep_linked(entry))

    async def _retire(self, entry: MinerEntry, dialler: asyncio.Task[None]) -> None:
        """A miner that has left the registry finishes what it has begun."""
        if link := next((link for link in self.links if link.entry == entry and link.open), None):
            link.open = False
            while link.streams:  # noqa: ASYNC110
                await asyncio.sleep(SHORTEST_PAUSE_SECONDS)
        dialler.cancel()

    async def _keep_linked(self, entry: MinerEntry) -> None:
        down_since = time.monotonic()
        while True:
            try:
                if await self._serve(entry) > STEADY_SECONDS:
                    down_since = time.monotonic()
            except (OSError, ProtocolError) as error:
                self._note(entry, f"down: {error}")
            pause = PAUSE_SHARE * (time.monotonic() - down_since)
            await asyncio.sleep(min(max(pause, SHORTEST_PAUSE_SECONDS), LONGEST_PAUSE_SECONDS))

    async def _serve(self, entry: MinerEntry) -> float:
        """Returns how long the link lasted."""
        async with dial(entry, self._identity, list(self._terms)) as (socket, release, grant):
            history = self._histories[Seat(entry.address, release)]
            link = Link(socket, entry, grant, self._terms[release], history, self._on_room)
            self._notes.pop(entry.address, None)
            log.info("link open", extra={"miner": entry.name, "slots": grant.slots})
            self.links.append(link)
            opened = time.monotonic()
            try:
                self._apply_standing(link)
                self._note(entry, f"down: {await link.serve()}")
                return time.monotonic() - opened
            finally:
                self.links.remove(link)

    def _apply_standing(self, link: Link) -> None:
        link.standing = self.standing(link.entry.address, link.release)
        status, was_ready = link.standing.status(time.time()), link.ready
        link.ready = status is Status.READY
        if status is Status.QUARANTINED:
            link.recall()
        elif link.ready and not was_ready:
            self._on_room(link)

    def _note(self, entry: MinerEntry, note: str) -> None:
        if self._notes.get(entry.address) != note:
            self._notes[entry.address] = note
            log.warning("link %s", note, extra={"miner": entry.name})


def _describe(link: Link) -> str:
    slots = link.grant.slots
    return f"up, {len(link.streams)} of {slots} slots in use" if slots else "draining"
