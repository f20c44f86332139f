"""Faults to inject, and the soft misses and failed requests that each may fairly cause."""

import asyncio
import math
import random
import signal
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple

from spellproof.protocol.faults import MissReason, SetupError
from spellproof.soak.network import LocalMiner, LocalNetwork, frozen
from spellproof.soak.settings import listed


class Scene(NamedTuple):
    network: LocalNetwork
    miner: LocalMiner  # an honest one
    seconds: float  # around the time for which a miner may be silent, so on either side of it


class Fault(NamedTuple):
    strikes: Literal["miner", "validator", "audit"]
    inject: Callable[[Scene], Awaitable[None]]  # returns once it has been undone
    ends_process: bool
    misses: frozenset[MissReason] = frozenset()  # of that miner, and of no other


async def _end_miner(ending: signal.Signals, scene: Scene) -> None:
    async with scene.network.without(scene.miner.child, ending):
        pass


async def _end_gateway(ending: signal.Signals, scene: Scene) -> None:
    async with scene.network.without(scene.network.gateway, ending):
        pass


async def _freeze_miner(scene: Scene) -> None:
    async with frozen(scene.miner.child):
        await asyncio.sleep(scene.seconds)


async def _cut_link(scene: Scene) -> None:
    scene.miner.cable.cut()
    await asyncio.sleep(scene.seconds / 10)
    scene.miner.cable.mend()


async def _stop_audit(scene: Scene) -> None:
    async with scene.network.without(scene.network.worker, signal.SIGKILL):
        await asyncio.sleep(scene.seconds / 2)


_LOST = frozenset({MissReason.LINK_LOST})
_LATE = _LOST | {MissReason.TIMEOUT, MissReason.TOO_SLOW, MissReason.UNSIGNED}

# A miner that drains misses nothing, and the validator's own faults never count against a miner.
FAULTS = {
    "kill-miner": Fault("miner", partial(_end_miner, signal.SIGKILL), True, _LOST),
    "restart-miner": Fault("miner", partial(_end_miner, signal.SIGTERM), True),
    "freeze-miner": Fault("miner", _freeze_miner, False, _LATE),
    "cut-link": Fault("miner", _cut_link, False, _LOST),
    "restart-validator": Fault("validator", partial(_end_gateway, signal.SIGTERM), True),
    "kill-validator": Fault("validator", partial(_end_gateway, signal.SIGKILL), True),
    "stop-audit": Fault("audit", _stop_audit, True),
}


def chosen_faults(names: str) -> list[str]:
    wanted = list(FAULTS) if names == "all" else listed(names)
    if unknown := [name for name in wanted if name not in FAULTS]:
        raise SetupError(f"there is no fault named {unknown[0]}; choose from {', '.join(FAULTS)}")
    return wanted


def in_rounds(names: Sequence[str], rng: random.Random) -> Iterator[str]:
    """Each comes once before any comes twice."""
    while names:
        yield from rng.sample(names, len(names))


@dataclass
class Outage:
    """From a fault's injection until the network is whole again."""

    fault: str
    target: str
    began: float
    ended: float = math.inf

    def explains_miss(self, miner: str, reason: str, at: float) -> bool:
        during = self.began <= at <= self.ended
        return during and miner == self.target and reason in FAULTS[self.fault].misses

    def explains_error(self, code: str, began: float, ended: float) -> bool:
        """Losing a miner fails a request only if no other can take it."""
        if ended < self.began or began > self.ended:
            return False
        if FAULTS[self.fault].strikes == "validator":
            gone = ("connection_failed", "stream_cut_short", "shutting_down", "miners_unavailable")
            return code in gone
        return FAULTS[self.fault].strikes == "miner" and code == "miners_unavailable"
