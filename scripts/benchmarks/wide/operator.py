"""The operator's pages and commands, over a store that holds many requests of one open epoch."""

import random
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from sqlalchemy import Connection, delete, insert

from scripts.benchmarks._stage import Stage, kill
from scripts.benchmarks.wide.clock import row, time_command, time_request
from spellproof.audit.verdict import Outcome, Verdict
from spellproof.host.listener import LOOPBACK
from spellproof.protocol.identity import Identity
from spellproof.validator.policy.scrutiny import DEFAULT_AUDIT_RATE
from spellproof.validator.policy.standing import Judged
from spellproof.validator.store import epochs, log, schema, settlement
from spellproof.validator.store.database import Database

MINERS = 64
_AT_ONCE = 10_000


async def time_operator(state: Path, requests: int) -> None:
    async with Stage(state, probe_seconds=1e9) as stage:
        miners, release = [Identity.generate().address for _ in range(MINERS)], stage.release.id
        for miner in miners:
            stage.prove(miner)
        for start in range(0, requests, _AT_ONCE):
            numbers = range(start, min(requests, start + _AT_ONCE))
            stage.database.write(_fill, numbers, miners, release)
        await stage.miner("--scripted", proven=True)
        gateway, size = await stage.gateway(), f"{requests:,} requests"
        await stage.await_ready(gateway, 1)
        headers = {"Authorization": f"Bearer {(state / 'operator.key').read_text().strip()}"}
        pages = {"network page": "", "miner page": f"miners/{release}/{miners[0]}"}
        for name, path in (pages | {"/status": "status", "/metrics": "metrics"}).items():
            url = f"http://{LOOPBACK}:{gateway.operator_port}/{path}"
            await time_request(f"{name}, {size}", partial(stage.client.get, url, headers=headers))
        for command in ("miners list", "usage"):
            time_command(f"{command}, {size}", "validator", *command.split(), f"--state={state}")
        await kill(gateway.child)
        _time_settling(stage.database, size)


def _time_settling(database: Database, size: str) -> None:
    began, now = time.perf_counter(), time.time()

    def in_turn(change: Callable, *arguments: object) -> float:
        start = time.perf_counter()
        database.write(change, *arguments)
        return time.perf_counter() - start

    census = database.read(settlement.take_census, now, older_than=0)
    closing = in_turn(settlement.close_epoch, census, now, random.Random(0))
    database.write(lambda db: db.execute(delete(schema.audits)))  # as if they had passed
    settling = in_turn(settlement.settle_epoch, database.read(settlement.draft_ledger), now)
    row(f"settling an epoch, {size}", time.perf_counter() - began)
    row(f"its longest hold on commits, {size}", max(closing, settling))


def _fill(db: Connection, numbers: range, miners: list[str], release: str) -> None:
    now, stride = time.time(), round(1 / DEFAULT_AUDIT_RATE)
    verdict = Verdict(outcome=Outcome.PASS, tokens=200, ratio=1.05)
    passed = log.as_json(Judged(at=now, started_at=now, verdict=verdict, probe=False))
    both = {"release": release, "prompt_tokens": 100}
    paid = both | {"choice": 0, "epoch": epochs.open_epoch(db, now), "started_at": now}
    paid |= {"output_tokens": 200, "earned": 90, "withheld": False, "receipt": "x" * 480}
    billed = both | {
        "key": 1,
        "at": now,
        "completion_tokens": 200,
        "cost": 100,
        "ending": "finished",
    }
    judged = {"release": release, "kind": Outcome.PASS, "event": passed}
    work, usage, events = [], [], []
    for number in numbers:
        name, miner = f"{number:032x}", {"miner": miners[number // stride % len(miners)]}
        work.append(paid | miner | {"job": name, "reply": name, "sampled": not number % stride})
        usage.append(billed | {"reply": name})
        events += [] if number % stride else [judged | miner | {"work": number + 1}]
    for table, rows in ((schema.work, work), (schema.usage, usage), (schema.events, events)):
        db.execute(insert(table), rows)
