"""A soak from start to end: wait for health, send traffic among faults, let the audit finish."""

import asyncio
import contextlib
import importlib.metadata
import os
import platform
import random
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

from spellproof.host.program import in_background
from spellproof.soak import records, traffic
from spellproof.soak.client import session
from spellproof.soak.faults import FAULTS, Scene, chosen_faults, in_rounds
from spellproof.soak.journal import Journal
from spellproof.soak.live import LiveView
from spellproof.soak.load import Load
from spellproof.soak.network import LocalMiner, LocalNetwork
from spellproof.soak.prompts import read_prompts
from spellproof.soak.records import Ended, Healthy, Injected, Recovered, Started, Turned
from spellproof.soak.settings import SoakSettings
from spellproof.soak.tally import Tally
from spellproof.soak.target import Target, looking_at, running_validator
from spellproof.soak.watch import Watch

# Processes are ended only in this first share of a soak, so that the rest shows any leak.
RESTARTS_UNTIL = 0.5
# Unless it is set, the pause between faults is short enough for each kind to come in that share.
PAUSES_PER_SOAK = 30
LONGEST_PAUSE_SECONDS = 60.0
# A fault should meet an open stream, and waits this long for its miner to have one.
AIM_SECONDS = 10.0
# What the operator's side says of a link can be this old.
SIGHTING_SECONDS = 3.0


@dataclass
class Soak:
    settings: SoakSettings
    network: LocalNetwork | None
    journal: Journal
    watch: Watch
    load: Load
    _in_fault: bool = False

    @property
    def miners(self) -> list[LocalMiner]:
        return self.network.miners if self.network else []

    async def become_healthy(self) -> bool:
        """Every miner that is honest so far must pass probation."""
        honest = [m.name for m in self.miners if m.plot is None or m.plot.after is not None]
        if healthy := await self._come_to_serve(honest):
            self.journal.add(Healthy())
        return healthy

    async def run(self) -> None:
        if not await self.become_healthy():
            return self.journal.add(Ended(how="never_healthy"))
        settings, end = self.settings, time.monotonic() + self.settings.duration
        async with in_background(*map(self.turn, self.miners)):
            await asyncio.gather(self.load.run(end, self._audit_is_behind), self._inject(end))
        await self.watch.until(self._settled, settings.settle_seconds)
        return self.journal.add(Ended(how="completed"))

    async def turn(self, miner: LocalMiner) -> None:
        if miner.plot and miner.plot.after is not None:
            await asyncio.sleep(miner.plot.after)
            self.journal.add(Turned(miner=miner.name))
            miner.cue.touch()

    async def _come_to_serve(self, names: list[str]) -> bool:
        def decided() -> bool:
            struck = any(self.journal.tally.miners[name].strikes for name in names)
            return struck or self.watch.serves(names)

        await self.watch.until(decided, self.settings.start_seconds)
        return self.watch.serves(names)

    def _audit_is_behind(self) -> bool:
        """On a few cores callers outrun a full audit, and a cheat would never be reached. There is
        room to spare for a fault, which should meet traffic."""
        view = self.watch.view if self.network else None
        limit = self.settings.backlog_limit * (2 if self._in_fault else 1)
        return view is not None and view.backlog > limit

    def _settled(self) -> bool:
        view, tally = self.watch.view, self.journal.tally
        if any(miner.at_large for miner in tally.miners.values()):
            return False
        return not tally.started.sees_verdicts or bool(view and not view.backlog)

    async def _inject(self, end: float) -> None:
        """One at a time, each once the network is whole again, so that a miss has one cause."""
        honest = [miner for miner in self.miners if miner.plot is None]
        if not ((network := self.network) and honest):
            return
        settings, names = self.settings, chosen_faults(self.settings.faults)
        rng = random.Random(f"faults {settings.seed}")
        usual = min(settings.duration / PAUSES_PER_SOAK, LONGEST_PAUSE_SECONDS)
        for name in in_rounds(names, rng):
            fault, miner = FAULTS[name], rng.choice(honest)
            pause = (settings.fault_seconds or usual) * rng.uniform(0.5, 1.5)
            scene = Scene(network, miner, settings.stall_seconds * rng.uniform(0.5, 1.5))
            left = end - time.monotonic() - pause
            late = left < settings.duration * (1 - RESTARTS_UNTIL)
            if left <= 0 or (late and all(FAULTS[each].ends_process for each in names)):
                return
            if late and fault.ends_process:
                continue
            await asyncio.sleep(pause)
            await self._suffer(name, scene)
            whole = await self._come_to_serve([each.name for each in honest])
            self.journal.add(Recovered(fully=whole))
            if not whole:
                return

    async def _suffer(self, name: str, scene: Scene) -> None:
        fault, self._in_fault = FAULTS[name], True
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(scene.miner.cable.carrying_tokens(), AIM_SECONDS)
        target = scene.miner.name if fault.strikes == "miner" else fault.strikes
        self.journal.add(Injected(fault=name, target=target))
        await fault.inject(scene)
        self._in_fault = False
        await asyncio.sleep(SIGHTING_SECONDS)


@contextlib.asynccontextmanager
async def staged(settings: SoakSettings, folder: Path, view: LiveView) -> AsyncIterator[Soak]:
    """The target, running and watched. What can fail quickly is tried first."""
    own_prompts = read_prompts(settings.prompts) if settings.prompts else []
    traffic.chosen_kinds(settings.traffic, own_prompts=bool(own_prompts))
    chosen_faults(settings.faults)
    if settings.plots and not settings.url:
        from spellproof.soak.cheats import find  # which takes seconds, as it loads torch

        for each in settings.plots:
            find(each.cheat)
    records.claim_folder(folder)
    network = None
    if not settings.url:  # in a thread, so that signals are heard while a model downloads
        network = await asyncio.to_thread(LocalNetwork, settings, folder / "network")
    target = network.target if network else await running_validator(settings)
    if network:
        plots = {miner.name: miner.plot for miner in network.miners}
    else:
        plots = {plot.cheat: plot._replace(cheat="named", after=None) for plot in settings.plots}
    cheats = {name: plot.cheat if plot else None for name, plot in plots.items()}
    journal = Journal(folder, _started(settings, target, cheats), view.tell)
    for name, plot in plots.items():
        if plot and plot.after is None:
            journal.add(Turned(miner=name))
    async with (
        network.running() if network else contextlib.nullcontext(),
        session(target.api.key) as http,
        looking_at(target) as lookout,
    ):
        watch = Watch(target, http, lookout, network, journal)
        load = Load(settings, target, own_prompts, http, journal)
        async with in_background(watch.run(), view.run(journal.tally, target)):
            yield Soak(settings, network, journal, watch, load)
        await watch.look(sample=True)


async def unless_stopped(work: Callable[[], Awaitable[None]], stopping: asyncio.Event) -> bool:
    """Whether `work` ran to its end."""
    working, stopped = asyncio.ensure_future(work()), asyncio.create_task(stopping.wait())
    try:
        await asyncio.wait([working, stopped], return_when=asyncio.FIRST_COMPLETED)
        finished = working.done()
    finally:
        working.cancel()
        stopped.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await working
    return finished


async def run_soak(
    settings: SoakSettings, folder: Path, view: LiveView, stopping: asyncio.Event
) -> Tally:
    async with staged(settings, folder, view) as soak:
        if not await unless_stopped(soak.run, stopping):
            soak.journal.add(Ended(how="interrupted"))
    return soak.journal.tally


def _started(settings: SoakSettings, target: Target, cheats: dict[str, str | None]) -> Started:
    return Started(
        settings=settings.for_record(),
        duration=settings.duration,
        miss_limit=settings.miss_limit,
        model=target.name,
        release=target.release.id,
        version=importlib.metadata.version("spellproof"),
        machine=f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores",
        miners=cheats,
        sees_verdicts=target.operator is not None,
    )
