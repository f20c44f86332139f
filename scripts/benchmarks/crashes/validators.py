"""Gateways, audit workers and the database die under load, and the books must still balance."""

import asyncio
import contextlib
import itertools
import random
import time
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import reduce
from pathlib import Path

from scripts.benchmarks._postgres import Postgres
from scripts.benchmarks._stage import Answer, Gateway, Stage, kill, until
from spellproof.host.listener import LOOPBACK
from spellproof.validator.policy.standing import Standing
from spellproof.validator.store import log, schema

SERVED_WITHIN_SECONDS = 5


@dataclass
class ValidatorKills:
    kills: int = 0
    database_restarts: int = 0
    finished: int = 0
    lost: int = 0  # finished replies with no record, or with another count
    mispaid: int = 0  # replies whose paid tokens are not the billed ones
    misjudged: int = 0  # sampled jobs without exactly one verdict in the log
    unbalanced: int = 0  # totals that are not the sums of their rows
    changed_standings: int = 0
    soft_misses: int = 0
    slowest_return: float = 0  # seconds from a restarted gateway's port opening to a whole reply

    @property
    def sound(self) -> bool:
        faults = self.lost, self.mispaid, self.misjudged, self.unbalanced, self.changed_standings
        return self.finished > 0 and not any(faults) and not self.soft_misses


async def kill_validators(state: Path, kills: int, postgres: Postgres | None) -> ValidatorKills:
    """With PostgreSQL there are two of each, and the database restarts too."""
    result, rng, finished = ValidatorKills(), random.Random(0), list[Answer]()
    url, copies = (postgres.new_database(), 2) if postgres else (None, 1)
    async with Stage(state, url, audit_rate=0.5, epoch_seconds=2) as stage:
        for _ in range(2):
            await stage.miner("--scripted", "--pace=100", "--slots=32", proven=True)
        gateways = [await stage.gateway() for _ in range(copies)]
        workers = [await stage.worker(scripted=True) for _ in range(copies)]

        async def ask(gateway: Gateway) -> bool:
            tokens, stream = rng.randint(1, 40), rng.random() < 0.5
            answer = await stage.ask(gateway, prompt="Hello", max_tokens=tokens, stream=stream)
            if not answer.error:
                finished.append(answer)
            return not answer.error

        async def call() -> None:
            while True:
                if not await ask(rng.choice(gateways)):
                    await asyncio.sleep(0.2)

        for gateway in gateways:
            await stage.await_ready(gateway, 2)
        load = [asyncio.create_task(call()) for _ in range(8)]
        for victim in itertools.islice(itertools.cycle([*gateways, *workers]), kills):
            await asyncio.sleep(rng.uniform(0.5, 2))
            await kill(child := victim.child if isinstance(victim, Gateway) else victim)
            await child.start()
            result.kills += 1
            if isinstance(victim, Gateway):
                opened = await _port_opens(victim.port)
                while not await ask(victim):
                    pass
                result.slowest_return = max(result.slowest_return, time.monotonic() - opened)
            if postgres and result.kills % 4 == 0:
                await asyncio.to_thread(postgres.stop, "immediate")
                await asyncio.to_thread(postgres.start)
                result.database_restarts += 1
        served = len(finished)
        await until(lambda: len(finished) > served + 20)
        for task in load:
            task.cancel()
        await asyncio.sleep(1)
        await until(lambda: all(epoch.settled_at for epoch in stage.rows(schema.epochs)))
        _balance(stage, finished, result)
    return result


async def _port_opens(port: int) -> float:
    async with asyncio.timeout(120):
        while True:
            with contextlib.suppress(ConnectionRefusedError):
                (await asyncio.open_connection(LOOPBACK, port))[1].close()
                return time.monotonic()
            await asyncio.sleep(0.02)


def _balance(stage: Stage, finished: list[Answer], result: ValidatorKills) -> None:
    usage, work = {row.reply: row for row in stage.rows(schema.usage)}, stage.rows(schema.work)
    result.finished = len(finished)
    for answer in finished:
        row = usage.get(answer.id)
        result.lost += not row or (row.ending, row.completion_tokens) != ("finished", answer.tokens)
    paid: Counter[str] = Counter()
    for row in work:
        paid[row.reply] += row.output_tokens
    result.mispaid = sum(paid[reply] != row.completion_tokens for reply, row in usage.items())
    result.mispaid += sum(bool(paid[reply]) for reply in paid.keys() - usage.keys() - {None})
    result.soft_misses = sum(bool(row.miss) for row in work)

    entries = stage.database.read(log.entries_after, 0, 10**9)
    verdicts = Counter(entry.work for entry in entries if entry.work)
    result.misjudged = sum(verdicts[row.number] != row.sampled for row in work)
    events = defaultdict(list)
    for entry in entries:
        events[entry.miner, entry.release].append(entry.event)
    for seat, standing in stage.database.read(log.read_standings).items():
        folded = reduce(Standing.after, events[seat], Standing())
        result.changed_standings += standing != folded or standing.status(time.time()) != "ready"

    settled = sum(line.paid for line in stage.rows(schema.ledger))
    spent = sum(key.spent for key in stage.rows(schema.keys))
    result.unbalanced = settled != sum(row.earned for row in work)
    result.unbalanced += spent != sum(row.cost for row in usage.values())
