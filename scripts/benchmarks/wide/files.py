"""The commands that read a file: the offline audit, and a soak's report."""

import random
from collections.abc import Iterator
from pathlib import Path

import msgspec
import uvloop

from scripts.benchmarks._workload import NEW_TOKENS, STREAMS, Workload
from scripts.benchmarks.wide.clock import time_command
from spellproof.audit.verdict import Outcome, Verdict
from spellproof.host.settings import DEFAULT_MODEL
from spellproof.protocol.transcript import Transcript
from spellproof.soak import records

MINERS = [f"honest-{number}" for number in range(8)]
REQUESTS_A_SECOND = 10


def time_audits(folder: Path) -> None:
    async def serve() -> list[Transcript]:
        workload = Workload(DEFAULT_MODEL)
        engine, ends = workload.engine(STREAMS), set(workload.release.end_of_turn_ids)
        made, _ = await workload.run(engine, workload.jobs(400))
        await engine.close()
        return [each for each in made if ends.isdisjoint(each.token_ids)]

    transcripts = uvloop.run(serve())
    for count in (1, 100):
        (path := folder / f"{count}.jsonl").write_bytes(_lines(transcripts[:count]))
        name = f"audit, {len(transcripts[:count])} × {NEW_TOKENS} tokens"
        time_command(name, "validator", "audit", path, f"--state={folder}")


def time_reports(folder: Path) -> None:
    for name, seconds in (("1 minute", 60), ("12 hours", 12 * 3600)):
        (soak := folder / name).mkdir()
        (soak / records.RECORDS).write_bytes(_lines(list(_soak(seconds))))
        label = f"soak report, {name}, {seconds * REQUESTS_A_SECOND:,} requests"
        time_command(label, "soak", "report", soak)


def _soak(seconds: int) -> Iterator[records.Record]:
    """Made-up records of a soak in which nothing went wrong."""
    rng, start = random.Random(0), 1.8e9
    about = dict.fromkeys(("model", "release", "version", "machine"), "made up")
    settings = {"settings": {}, "duration": seconds, "miss_limit": 0, "sees_verdicts": True}
    yield records.Started(at=start, miners=dict.fromkeys(MINERS), **about, **settings)
    yield records.Healthy(at=start)
    for number in range(seconds * REQUESTS_A_SECOND):
        at, reply, tokens = start + number / REQUESTS_A_SECOND, f"r{number}", rng.randint(1, 200)
        times = {"first_token": rng.expovariate(5), "seconds": tokens / 30, "tokens": tokens}
        yield records.Asked(
            at=at, visit=number, kind="chat", reply=reply, ending="answered", checked=True, **times
        )
        verdict = Verdict(outcome=Outcome.PASS, tokens=tokens, ratio=rng.gauss(1.05, 0.03))
        miner = rng.choice(MINERS)
        yield records.Audited(at=at, miner=miner, reply=reply, started_at=at, verdict=verdict)
        if number % (3 * REQUESTS_A_SECOND) == 0:
            memory = {name: (1, 2**30 + rng.getrandbits(24)) for name in MINERS}
            ready = dict.fromkeys(MINERS, "ready")
            yield records.Sample(at=at, memory=memory, backlog=0, void_note=None, standings=ready)
    yield records.Ended(at=start + seconds, how="completed")


def _lines(items: list) -> bytes:
    return msgspec.json.Encoder().encode_lines(items)
