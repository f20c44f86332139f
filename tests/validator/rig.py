"""A real gateway and real miner daemons in one event loop, with scripted engines and audits."""

import asyncio
import contextlib
import json
import time
from collections.abc import AsyncIterator, Callable
from functools import cache

import aiohttp
from msgspec.structs import replace
from sqlalchemy import select

from spellproof.audit.verdict import Check, Finding, Outcome, Verdict
from spellproof.host.checkpoint import Checkpoint
from spellproof.host.files import load_identity
from spellproof.host.listener import LOOPBACK, bind
from spellproof.host.registry import Member, Members, MinerEntry
from spellproof.host.settings import DEFAULT_MODEL
from spellproof.miner.daemon import Miner
from spellproof.protocol.identity import Identity
from spellproof.soak.scripted import ScriptedEngine
from spellproof.validator.daemon import Validator
from spellproof.validator.gateway.offering import Offering
from spellproof.validator.policy.standing import Judged, Standing
from spellproof.validator.settings import ValidatorSettings
from spellproof.validator.store import keys, log, schema
from spellproof.validator.store.database import Database
from spellproof.validator.worker import Worker

KEY = "test-key"
PASS = Verdict(outcome=Outcome.PASS, tokens=64, ratio=1.0)


def suspect(prompt_key: str) -> Verdict:
    finding = Finding(check=Check.FINGERPRINT, message="far from the reference")
    return Verdict(
        outcome=Outcome.SUSPECT, tokens=64, ratio=8.0, findings=(finding,), prompt_key=prompt_key
    )


@cache
def model():
    checkpoint = Checkpoint.fetch(DEFAULT_MODEL, weights=False)
    return Offering.load(ValidatorSettings(served_name="m"), checkpoint, checkpoint.release()).model


def scripted(script=None, kind=ScriptedEngine, **options):
    if isinstance(script, str):
        script = model().prompter.text(script)
    return kind(model().release, model().vocabulary, script=script, **options)


def spell(ids) -> str:
    spellings, silent = model().vocabulary.spellings, model().silent_ids
    return b"".join(spellings[i] for i in ids if i not in silent).decode(errors="replace")


def prove(database: Database, address: str, passes: int = 4, release: str | None = None) -> None:
    """Log enough passed probes to end probation."""
    event = Judged(at=time.time(), started_at=time.time(), verdict=PASS, probe=True)
    release = release or model().release.id
    database.write(lambda db: [log.append(db, address, release, event) for _ in range(passes)])


async def until(condition: Callable[[], object], seconds: float = 30):
    async with asyncio.timeout(seconds):
        while not (result := condition()):  # noqa: ASYNC110
            await asyncio.sleep(0.01)
    return result


class Listed:
    def __init__(self, members: Members) -> None:
        self.members = members

    def read(self) -> Members:
        return self.members


class ScriptedAuditor:
    """Passes everything, except the work of miners that it is told to flag."""

    def __init__(self) -> None:
        self.cheats: set[str] = set()
        self.broken = False

    def audit(self, transcript, *, probe):
        if self.broken:
            return Verdict(outcome=Outcome.VOID, note="the reference failed its self-test")
        if transcript.receipt and transcript.receipt.miner in self.cheats:
            return suspect(transcript.receipt.job)
        return PASS

    def screen(self, transcripts):
        verdicts = (self.audit(each, probe=False) for each in transcripts)
        return [replace(PASS, screened=True) if each is PASS else None for each in verdicts]


class Rig:
    def __init__(self, state, exits: contextlib.AsyncExitStack, settings: dict) -> None:
        self.settings = ValidatorSettings(state=state, **{"probe_seconds": 1e9} | settings)
        self.identity = load_identity(state)
        self.database = Database.open(state, self.settings.database)
        self.registry = Listed(Members())
        self.auditor = ScriptedAuditor()
        self.worker = Worker(self.database, model().release, self.auditor)
        self.offerings = [Offering(self.settings, model())]
        self.miners: list[Miner] = []
        self.exits = exits
        exits.callback(self.database.close)
        if not self.database.read(keys.find_key, KEY):
            self.add_key(KEY)

    def add_key(self, secret: str, **limits) -> int:
        return self.database.write(keys.add_key, secret, secret, keys.Limits(**limits), time.time())

    async def add_miner(self, engine, *, proven=True, identity=None, **options) -> Miner:
        ours = Listed(Members(validators=(Member(name="v", address=self.identity.address),)))
        options = {"release": model().release, "registry": ours} | options
        miner = Miner(engine, identity=identity or Identity.generate(), **options)
        self.miners.append(await self.exits.enter_async_context(miner))
        self.enlist(miner.identity.address, miner.url, proven=proven)
        return miner

    def enlist(self, address: str, url: str, *, proven: bool) -> None:
        listed = self.registry.members.miners
        entry = MinerEntry(name=f"miner-{len(listed)}", address=address, url=url)
        self.registry.members = Members(miners=(*listed, entry))
        if proven:
            prove(self.database, address)

    async def start(self, ready: int | None = None) -> None:
        listener = bind(LOOPBACK, 0)
        validator = Validator(
            self.settings, self.identity, self.offerings, self.registry, self.database, listener
        )
        self.url = validator.url
        self.desk = await self.exits.enter_async_context(validator.gateway())
        headers = {"Authorization": f"Bearer {KEY}"}
        connector = aiohttp.TCPConnector(limit=0)
        client = aiohttp.ClientSession(self.url, headers=headers, connector=connector)
        self.client = await self.exits.enter_async_context(client)
        wanted = len(self.registry.members.miners) if ready is None else ready
        await until(lambda: self.desk.ready_miners >= wanted)

    def audit_all(self) -> int:
        return sum(iter(self.worker.audit_next, 0))

    async def audit_until(self, condition: Callable[[], object]) -> None:
        await until(lambda: (self.audit_all(), condition())[1])

    def post(self, key: str = KEY, **fields):
        body = {"model": "m", "prompt": "Hello", "max_tokens": 16, "seed": 7} | fields
        headers = {"Authorization": f"Bearer {key}"}
        return self.client.post("/v1/completions", json=body, headers=headers)

    async def ask(self, **fields) -> dict:
        """The reply, or the error object, with its `status`. A stream is joined into one reply."""
        async with self.post(**fields) as response:
            if response.content_type != "text/event-stream":
                return await response.json() | {"status": response.status}
            chunks = [chunk async for chunk in events(response)]
        choices = [choice for chunk in chunks for choice in chunk.get("choices", [])]
        finish = next((c["finish_reason"] for c in choices if c["finish_reason"]), None)
        joined = {"text": "".join(choice["text"] for choice in choices), "finish_reason": finish}
        return chunks[-1] | {"choices": [joined], "status": response.status}

    async def text(self, **fields) -> str:
        reply = await self.ask(**fields)
        assert "error" not in reply, reply
        return reply["choices"][0]["text"]

    def rows(self, table: str) -> list:
        return self.database.read(lambda db: db.execute(select(getattr(schema, table))).all())

    def served(self) -> list:
        """The work for callers, without probes."""
        return [row for row in self.rows("work") if row.reply]

    def misses(self) -> list[str]:
        return [row.miss for row in self.served() if row.miss]

    def standing(self, miner) -> Standing:
        standings = self.database.read(log.read_standings)
        return standings.get((miner.identity.address, miner.release.id), Standing())

    def status(self, miner) -> str:
        return self.standing(miner).status(time.time())


async def events(response: aiohttp.ClientResponse) -> AsyncIterator[dict]:
    async for line in response.content:
        if line.startswith(b"data: {"):
            yield json.loads(line[6:])


@contextlib.asynccontextmanager
async def rig(state, *engines, start=True, **settings) -> AsyncIterator[Rig]:
    """A gateway with one proven miner for each engine."""
    async with contextlib.AsyncExitStack() as exits:
        built = Rig(state, exits, settings)
        for engine in engines:
            await built.add_miner(engine)
        if start:
            await built.start()
        yield built
