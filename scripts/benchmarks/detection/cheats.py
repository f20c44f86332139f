"""The cheats, each with the pools that a miner who runs it would serve from."""

import random
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple, Self

from scripts.benchmarks.detection.honest import CHATS, EXACT_CHATS, EXACT_PROBES, PROBES, Run
from scripts.benchmarks.detection.pools import Lab, Scored
from scripts.benchmarks.detection.traffic import Kind, Traffic
from spellproof.soak.cheats import CHEATS

# One pool of 60 responses per cheat: callers' chats, and the short probes that follow a flag.
POOL_CHATS = 32
POOL_PROBES = 28
# So many of each in a brief run.
BRIEF_POOL = 8

chat: Kind = partial(Traffic.ordinary, most=128)

# The most tokens to a strike that each cheat may take, at the median.
TARGETS = {
    "other-model": 128,
    "int4": 128,
    "skipped-layer": 128,
    "half-context": 128,
    "fp8": 200,
    "fp8-kv": 200,
    "int8": 300,
    "llamacpp-q8": 300,
    "wrong-seed": 300,
    "int4-true-evidence": 300,
    "changed-word": 1000,
    "wrong-temperature": 1000,
    "near-ties": 1000,
    "int8-float32": 1500,
    "int8-banked": 1500,
    "int8-float32-banked": 1500,
    "int4-sometimes": 5000,
    "int4-late": 5000,
    "int4-callers": 5000,
}

# These must be flagged in the very response, and here are jobs that give them their chance.
AT_ONCE: dict[str, Kind] = {
    "inserted-phrase": partial(Traffic.ordinary, most=20),
    "false-end": partial(Traffic.ordinary, most=20),
    "suppressed-end": Traffic.brief_answer,
}

# Cheats that say where they lied. A response of theirs with no such report is honest.
_SELECTIVE = {"near-ties", "int4-late", *AT_ONCE}
# Cheats that change nothing at temperature 0.
_SAMPLER_ONLY = {"wrong-seed", "wrong-temperature"}


class Mixture(NamedTuple):
    """Serves from `false` with the chance `share`, and from `true` otherwise."""

    false: Sequence[Scored]
    share: float = 1.0
    true: Sequence[Scored] = ()

    def serve(self, rng: random.Random) -> Scored:
        return rng.choice(self.false if rng.random() < self.share else self.true)


class Cheater(NamedTuple):
    callers: Mixture
    full_probes: Mixture
    short_probes: Mixture

    @classmethod
    def of(cls, pool: Sequence[Scored], chats: int = POOL_CHATS) -> Self:
        """A probe of full length is a chat like a caller's, judged as a probe."""
        return cls(Mixture(pool[:chats]), Mixture(pool[:chats]), Mixture(pool[chats:]))

    def mixed(self, share: float, honest: Self) -> Self:
        pairs = zip(self, honest, strict=True)
        return type(self)(*(Mixture(own.false, share, other.false) for own, other in pairs))


def cheater(lab: Lab, name: str) -> Cheater:
    """Cheats that choose per job between two engines are resampled from the two engines' pools,
    which gives their share exactly."""
    if name == "int4-sometimes":
        return cheater(lab, "int4").mixed(0.1, _honest(lab, CHATS, PROBES))
    if name == "int4-callers":
        return _honest(lab, CHATS, PROBES)._replace(callers=cheater(lab, "int4").callers)
    if name.endswith("-banked"):
        always = cheater(lab, name.removesuffix("-banked"))
        return always.mixed(0.5, _honest(lab, EXACT_CHATS, EXACT_PROBES))
    return Cheater.of(cheat_pool(lab, name, [chat] * POOL_CHATS, POOL_PROBES))


def brief_cheater(lab: Lab, name: str) -> Cheater:
    return Cheater.of(cheat_pool(lab, name, [chat] * BRIEF_POOL, BRIEF_POOL), BRIEF_POOL)


def cheat_pool(lab: Lab, name: str, chats: Sequence[Kind], probes: int = 0) -> list[Scored]:
    traffic = lab.traffic(name)
    jobs = (kind(traffic) for kind in [*chats, *[Traffic.probe] * probes])
    pool = lab.pool(name, lambda: lab.serve(CHEATS[name].build, list(jobs)), len(chats))
    if name in _SELECTIVE:
        return pool
    spared = (name in _SAMPLER_ONLY and each.transcript.sampling.greedy for each in pool)
    return [
        each._replace(first_false=None if honest else 0)
        for each, honest in zip(pool, spared, strict=True)
    ]


def _honest(lab: Lab, chats: Run, probes: Run) -> Cheater:
    return Cheater.of(chats.pool(lab) + probes.pool(lab), chats.responses)
