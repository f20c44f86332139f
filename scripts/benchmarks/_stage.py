"""A validator and miners as real processes on loopback, for tests and benchmarks."""

import asyncio
import contextlib
import json
import signal
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from pathlib import Path

import aiohttp
from prometheus_client.parser import text_string_to_metric_families
from sqlalchemy import Table, select

from spellproof.audit.verdict import Outcome, Verdict
from spellproof.host.checkpoint import Checkpoint
from spellproof.host.children import Child
from spellproof.host.files import load_identity, private_folder
from spellproof.host.listener import LOOPBACK, free_port
from spellproof.host.registry import FileRegistry, Member, Members, MinerEntry
from spellproof.host.settings import DEFAULT_MODEL
from spellproof.validator.policy.standing import Judged, Standing
from spellproof.validator.store import keys, log
from spellproof.validator.store.database import Database

KEY = "stage-key"
ROOT = Path(__file__).parents[2]
# Every process shares a few cores, so miners get the time that `local` gives them.
PATIENT = {"stall_seconds": 60, "slowest_output": 0.1, "slowest_prefill": 10, "queue_seconds": 30}


@dataclass
class Answer:
    id: str = ""
    text: str = ""
    tokens: int = 0
    error: str | None = "the reply was cut off"


@dataclass
class Gateway:
    child: Child
    port: int
    operator_port: int

    @property
    def url(self) -> str:
        return f"http://{LOOPBACK}:{self.port}"


class Stage:
    def __init__(self, state: Path, database: str | None = None, **settings: object) -> None:
        self.state = private_folder(state)
        checkpoint = Checkpoint.fetch(DEFAULT_MODEL, weights=False)
        self.release = checkpoint.release()
        self.vocabulary = checkpoint.vocabulary(self.release)
        self.release_file = state / "release.json"
        self.release_file.write_text(self.release.model_dump_json())
        self.member = Member(name=state.name, address=load_identity(state).address)
        self.registry = FileRegistry(state / "registry.toml")
        self.registry.write(Members(validators=(self.member,)))
        self.database = Database.open(state, database)
        self.database.write(keys.add_key, "stage", KEY, keys.Limits(), time.time())
        self.children: list[Child] = []
        self.addresses: dict[str, str] = {}
        own = {"state": state, "release": self.release_file, "database": database or ""}
        values = PATIENT | own | {"audit_workers": 0, "audit_threads": 1} | settings
        self._variables = {f"SPELLPROOF_{name.upper()}": str(v) for name, v in values.items()}

    async def __aenter__(self) -> "Stage":
        self.client = aiohttp.ClientSession(
            headers={"Authorization": f"Bearer {KEY}"},
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.client.close()
        await asyncio.gather(*map(kill, self.children))
        self.database.close()

    async def gateway(self) -> Gateway:
        ports = free_port(), free_port()
        flags = ["run", f"--port={ports[0]}", f"--operator-port={ports[1]}"]
        return Gateway(await self._start("gateway", "validator", flags, self._variables), *ports)

    async def worker(self, *, scripted: bool) -> Child:
        if not scripted:
            return await self._start("audit", "validator", ["worker"], self._variables)
        variables = self._variables | {"PYTHONPATH": str(ROOT)}
        return await self._start("audit", "_scripted_worker", [], variables, "scripts.benchmarks")

    async def miner(self, *how: str, proven: bool = False) -> Child:
        """`how` is `--scripted` or `--cheat=NAME` with further flags, or nothing if honest."""
        name, port = f"miner-{len(self.addresses)}", free_port()
        address = self.addresses[name] = load_identity(self.state / name).address
        self.enlist(MinerEntry(name=name, address=address, url=f"wss://{LOOPBACK}:{port}"))
        if proven:
            self.prove(address)
        flags = [f"--state={self.state / name}", f"--port={port}", "--threads=1"]
        flags += [f"--registry={self.registry.path}", f"--release={self.release_file}"]
        program, command = ("soak", "miner") if how else ("miner", "run")
        child = await self._start("miner", program, [command, *flags, *how], {})
        child.name = name
        return child

    def enlist(self, *members: Member) -> None:
        now = self.registry.read()
        miners = [each for each in members if isinstance(each, MinerEntry)]
        validators = [each for each in members if each not in miners]
        self.registry.write(
            Members(validators=(*now.validators, *validators), miners=(*now.miners, *miners))
        )

    def prove(self, address: str, passes: int = 4) -> None:
        """Give a miner the record of one that has been honest so far."""
        verdict, now = Verdict(outcome=Outcome.PASS, tokens=64), time.time()
        event = Judged(at=now, started_at=now, verdict=verdict, probe=True)
        release = self.release.id
        self.database.write(
            lambda db: [log.append(db, address, release, event) for _ in range(passes)]
        )

    def standing(self, miner: Child) -> Standing:
        seat = log.Seat(self.addresses[miner.name], self.release.id)
        return self.database.read(log.read_standings).get(seat, Standing())

    def rows(self, table: Table) -> list:
        return self.database.read(lambda db: db.execute(select(table)).all())

    def spell(self, ids: list[int]) -> str:
        spoken = (i for i in ids if i not in self.vocabulary.control_ids)
        return b"".join(self.vocabulary.spellings[i] for i in spoken).decode(errors="replace")

    async def ready_miners(self, gateway: Gateway) -> int:
        with contextlib.suppress(aiohttp.ClientError):
            async with self.client.get(f"{gateway.url}/health") as response:
                return (await response.json())["ready_miners"]
        return 0

    async def await_ready(self, gateway: Gateway, miners: int, seconds: float = 240) -> None:
        async with asyncio.timeout(seconds):
            while await self.ready_miners(gateway) < miners:  # noqa: ASYNC110
                await asyncio.sleep(0.1)

    async def streams(self, gateway: Gateway) -> dict[str, int]:
        """How many each linked miner has open."""
        key = (self.state / "operator.key").read_text().strip()
        url = f"http://{LOOPBACK}:{gateway.operator_port}/metrics"
        async with self.client.get(url, headers={"Authorization": f"Bearer {key}"}) as response:
            families = text_string_to_metric_families(await response.text())
        samples = next(f for f in families if f.name == "spellproof_miner_streams").samples
        return {sample.labels["miner"]: int(sample.value) for sample in samples}

    async def ask(self, gateway: Gateway, **fields: object) -> Answer:
        """A completion. It counts as finished only once its last event has come."""
        answer, body = Answer(), {"model": DEFAULT_MODEL, **fields}
        if fields.get("stream"):
            body["stream_options"] = {"include_usage": True}
        with contextlib.suppress(aiohttp.ClientError):
            async with self.client.post(f"{gateway.url}/v1/completions", json=body) as response:
                async for event in _events(response):
                    if event is None or "error" in event:
                        answer.error = event and event["error"]["message"]
                        break
                    answer.id = event["id"]
                    answer.text += "".join(choice["text"] for choice in event["choices"])
                    answer.tokens += (event.get("usage") or {}).get("completion_tokens", 0)
        return answer

    async def _start(
        self, role: str, program: str, arguments: list[str], variables: dict, package="spellproof"
    ) -> Child:
        name = f"{role}-{sum(child.name.startswith(role) for child in self.children)}"
        child = Child(name, program, arguments, variables, self.state / f"{name}.log", package)
        self.children.append(child)
        await child.start()
        return child


async def _events(response: aiohttp.ClientResponse) -> AsyncIterator[dict | None]:
    """Each object of a reply, streamed or plain, and then `None` if it is complete."""
    if response.content_type != "text/event-stream":
        yield await response.json()
        yield None
        return
    async for line in response.content:
        if line.startswith(b"data: "):
            yield None if line.startswith(b"data: [DONE]") else json.loads(line[6:])


async def kill(child: Child) -> None:
    child.send(signal.SIGKILL)
    await child.process.wait()


async def until(condition: Callable[[], object], seconds: float = 240):
    async with asyncio.timeout(seconds):
        while not (result := condition()):  # noqa: ASYNC110
            await asyncio.sleep(0.1)
    return result
