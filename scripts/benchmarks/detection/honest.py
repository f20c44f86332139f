"""The honest runs: which engines serve what, and how much of it."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch

from scripts.benchmarks.detection.hostile import HOSTILE, unluckiest
from scripts.benchmarks.detection.pools import Lab, Response, Scored
from scripts.benchmarks.detection.traffic import Kind, Traffic
from spellproof.audit.decode import decode
from spellproof.protocol.job import Job

Server = Callable[[Lab, list[Job]], list[Response]]


def built_in(batch: int = 32, dtype: torch.dtype | None = None) -> Server:
    return lambda lab, jobs: lab.serve(lambda rig: rig.engine(lab.load(dtype)), jobs, batch)


def stock(lab: Lab, jobs: list[Job]) -> list[Response]:
    jobs = sorted(jobs, key=lambda job: job.sampling.max_tokens)
    batches = (jobs[start : start + 24] for start in range(0, len(jobs), 24))
    return [Response(each) for batch in batches for each in decode(lab.auditor.reference, batch)]


class Run(NamedTuple):
    name: str
    kind: Kind
    responses: int
    serve: Server = built_in()

    def pool(self, lab: Lab) -> list[Scored]:
        traffic = lab.traffic(self.name)
        jobs = (self.kind(traffic) for _ in range(self.responses))
        return lab.pool(self.name, lambda: self.serve(lab, list(jobs)))


_brief = partial(Traffic.ordinary, most=128)

# These three also stand for the honest part of a selective cheat's work.
CHATS = Run("chats", _brief, 400)
PROBES = Run("short-probes", Traffic.probe, 400)
EXACT_CHATS = Run("float32", _brief, 100, built_in(dtype=torch.float32))
EXACT_PROBES = Run("float32-probes", Traffic.probe, 40, built_in(dtype=torch.float32))

HONEST = (
    CHATS,
    PROBES,
    EXACT_CHATS,
    EXACT_PROBES,
    Run("float16", _brief, 16, built_in(dtype=torch.float16)),
    Run("batch-of-1", _brief, 12, built_in(batch=1)),
    Run("batch-of-4", _brief, 24, built_in(batch=4)),
    Run("stock-transformers", _brief, 24, stock),
    Run("any-temperature", Traffic.any_temperature, 160),
    Run("one-token", Traffic.one_token, 100),
    Run("loops", Traffic.loop, 96),
    Run("other-scripts", Traffic.other_script, 100),
    Run("long-prompts", Traffic.long_prompt, 3, built_in(batch=2)),
    *(Run(f"long-replies-{part}", Traffic.long_reply, 128) for part in (1, 2, 3, 4)),
)

# The honest tokens of a brief run, on another model than the default.
BRIEF_TOKENS = 10_000


def brief_pools(lab: Lab) -> dict[str, list[Scored]]:
    pools = {"some-chats": Run("some-chats", _brief, 24).pool(lab)}
    while sum(each.as_probe.tokens for pool in pools.values() for each in pool) < BRIEF_TOKENS:
        name = f"some-long-replies-{len(pools)}"
        pools[name] = Run(name, Traffic.long_reply, 32 if len(pools) == 1 else 12).pool(lab)
    return pools


def hostile_pools(lab: Lab, honest: list[Scored]) -> Iterator[tuple[str, list[Scored]]]:
    for name, kind in HOSTILE.items():
        yield name, Run(name, kind, 24).pool(lab)
    picked = map(Response, unluckiest(honest, each=10))
    yield "unluckiest", lab.pool(f"unluckiest-of-{len(honest)}", lambda: list(picked))
