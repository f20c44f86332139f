import asyncio
import contextlib
import math
import ssl

import aiohttp
import pytest
from msgspec.structs import replace

from spellproof.host import registry as registries
from spellproof.host.registry import FileRegistry, Member, Members
from spellproof.miner import daemon, grants, wire
from spellproof.miner.daemon import Miner
from spellproof.miner.engine import EngineError
from spellproof.protocol import evidence
from spellproof.protocol.identity import Identity, verify
from spellproof.protocol.messages import (
    MAX_FRAME_BYTES,
    Cancel,
    Cause,
    End,
    Generate,
    Grant,
    Proof,
    Refusal,
    Step,
    encode,
)
from spellproof.protocol.receipt import work_statement
from spellproof.soak.scripted import ScriptedEngine
from tests.miner.validator import RELEASE, VOCABULARY, dial, job

MINER, FIRST, SECOND = (Identity.generate() for _ in range(3))
LONG = job(max_tokens=90_000)


def listing(*validators) -> Members:
    members = [Member(name=f"v{i}", address=v.address) for i, v in enumerate(validators)]
    return Members(validators=tuple(members))


def is_signed(asked, work) -> bool:
    statement = work_statement(FIRST.address, RELEASE.id, asked, work.ids, work.evidence)
    return verify(MINER.address, statement, work.end.signature)


async def until(condition) -> None:
    async with asyncio.timeout(20):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.01)


class Bench:
    def __init__(self, exits, registry) -> None:
        self.exits = exits
        self.registry = registry

    async def start(self, kind=ScriptedEngine, **options) -> Miner:
        engine = kind(RELEASE, VOCABULARY, **{"slots": 4} | options)
        self.miner = Miner(engine, identity=MINER, release=RELEASE, registry=self.registry)
        return await self.exits.enter_async_context(self.miner)

    async def dial(self):
        return await self.exits.enter_async_context(dial(self.miner.url))

    async def link(self, identity=FIRST):
        peer = await self.dial()
        peer.grant = await peer.shake_hands(identity, MINER.address)
        assert isinstance(peer.grant, Grant)
        return peer


@pytest.fixture
async def bench(tmp_path):
    registry = FileRegistry(tmp_path / "registry.toml")
    registry.write(listing(FIRST, SECOND))
    async with contextlib.AsyncExitStack() as exits:
        yield Bench(exits, registry)


async def test_a_job_gets_its_tokens_and_a_signed_end(bench):
    miner = await bench.start()
    peer = await bench.link()
    assert peer.grant == Grant(4, RELEASE.context_length)
    await peer.send(Generate(7, job()))
    work = await peer.ended(7)
    assert work.ids == list(miner.engine.token_ids(job()))
    assert work.end.cause is Cause.DONE
    assert is_signed(job(), work)


async def test_one_engine_step_is_one_frame(bench):
    await bench.start(pace=20)
    peer = await bench.link()
    await peer.send(*(Generate(stream, LONG) for stream in range(4)))
    steps = [await peer.next(Step) for _ in range(5)]
    assert all(set(step.streams) == {0, 1, 2, 3} for step in steps[2:])


@pytest.mark.parametrize("started", [False, True])
async def test_a_cancelled_job_ends_once_and_signs_what_was_sent(bench, started):
    miner = await bench.start(pace=200)
    peer = await bench.link()
    await peer.send(Generate(1, LONG))
    if started:
        await peer.next(Step)
    await peer.send(Cancel(1), Cancel(1), Cancel(99))
    work = await peer.ended(1)
    assert work.end.cause is Cause.DONE
    assert is_signed(LONG, work)
    assert miner.engine.running == 0
    await peer.send(Cancel(1), Generate(2, job()))
    assert (await peer.ended(2)).end.cause is Cause.DONE


async def test_a_slot_is_free_by_the_time_its_end_arrives(bench):
    await bench.start(slots=1)
    peer = await bench.link()
    for stream in range(50):
        await peer.send(Generate(stream, job(max_tokens=1)))
        assert (await peer.ended(stream)).end.cause is Cause.DONE


@pytest.mark.parametrize(
    ("asked", "cause"),
    [
        (job(max_tokens=98), "context of 101"),
        (job(prompt=[1, 256]), "id 256"),
        (job(resumed=[300]), "id 300"),
        (job(logit_bias={999: 1.0}), "id 999"),
        (job(stop_token_ids=(2**32 - 1,)), "outside the vocabulary"),
        (job(resumed=[1, 2], max_tokens=2), "no room"),
    ],
)
async def test_a_job_the_engine_cannot_take_is_refused_with_its_cause(bench, asked, cause):
    await bench.start(context_length=100)
    peer = await bench.link()
    await peer.send(Generate(1, asked))
    work = await peer.ended(1)
    assert (work.end.cause, work.ids) == (Cause.REFUSED, [])
    assert cause in work.end.detail
    assert is_signed(asked, work)


async def test_a_job_past_the_grant_is_refused(bench):
    await bench.start(pace=10)
    peer = await bench.link()
    await peer.send(*(Generate(stream, LONG) for stream in range(5)))
    end = await peer.next(End)
    assert (end.stream, end.cause) == (4, Cause.REFUSED)


async def test_links_share_the_slots_and_a_job_that_raced_the_change_is_served(bench):
    await bench.start(pace=100)
    first = await bench.link()
    second = await bench.link(SECOND)
    assert second.grant.slots == 2
    await first.send(*(Generate(stream, job()) for stream in range(4)))
    assert (await first.next(Grant)).slots == 2
    assert {(await first.ended(stream)).end.cause for stream in range(4)} == {Cause.DONE}
    await second.socket.close()
    assert (await first.next(Grant)).slots == 4


async def test_a_lowered_grant_binds_once_its_grace_is_over(bench, monkeypatch):
    monkeypatch.setattr(grants, "GRACE_SECONDS", 0)
    await bench.start(pace=10)
    first = await bench.link()
    await bench.link(SECOND)
    await first.send(*(Generate(stream, LONG) for stream in range(3)))
    assert (await first.ended(2)).end.cause is Cause.REFUSED


class Faulty(ScriptedEngine):
    """After two tokens, it fails in the way that the first id of the prompt names."""

    async def generate(self, job):
        async with contextlib.aclosing(super().generate(job)) as tokens:
            yield await anext(tokens)
            yield (token := await anext(tokens))
            match job.prompt_ids[0]:
                case 1:
                    raise EngineError("out of memory " * 100)
                case 2:
                    raise KeyError("a secret")
                case 3:
                    row = evidence.pack([math.nan], [range(20)], [[0.0] * 20])
                    yield replace(token, evidence=row)
                case 4:
                    yield replace(token, evidence=b"")
            async for token in tokens:
                yield token


@pytest.mark.parametrize(
    ("fault", "detail"), [(1, "out of memory"), (2, "KeyError"), (3, "finite"), (4, "malformed")]
)
async def test_an_engine_failure_ends_that_stream_alone(bench, fault, detail):
    await bench.start(Faulty)
    peer = await bench.link()
    await peer.send(Generate(1, job([fault])), Generate(2, job()))
    failed, healthy = await peer.ended(1), await peer.ended(2)
    assert (failed.end.cause, len(failed.ids)) == (Cause.FAILED, 2)
    assert detail in failed.end.detail
    assert is_signed(job([fault]), failed)
    assert (healthy.end.cause, len(healthy.ids)) == (Cause.DONE, 8)


async def test_an_unknown_validator_and_another_release_are_told_so(bench):
    await bench.start()
    stranger = await (await bench.dial()).shake_hands(Identity.generate(), MINER.address)
    assert "not in the miner's registry" in stranger.reason
    other = await (await bench.dial()).shake_hands(FIRST, MINER.address, "0" * 64)
    assert RELEASE.id in other.reason


async def test_a_validator_that_cannot_prove_its_key_gets_no_grant(bench):
    await bench.start()
    impostor = Identity.generate()
    impostor.address = FIRST.address
    refusal = await (await bench.dial()).shake_hands(impostor, MINER.address)
    assert "signature" in refusal.reason


async def test_a_silent_peer_is_turned_away(bench, monkeypatch):
    monkeypatch.setattr(daemon, "HANDSHAKE_SECONDS", 0.05)
    await bench.start()
    assert "too long" in (await (await bench.dial()).read()).reason


async def test_idle_connections_cannot_lock_a_validator_out(bench, monkeypatch):
    monkeypatch.setattr(daemon, "MAX_HANDSHAKES", 2)
    monkeypatch.setattr(daemon, "HANDSHAKE_SECONDS", 300)
    await bench.start()
    oldest, _ = await bench.dial(), await bench.dial()
    await bench.link()
    assert isinstance(await oldest.read(), Refusal)


@pytest.mark.parametrize(
    ("frames", "cause"),
    [
        ([b"\xc1junk"], "garbled"),
        ([b""], "garbled"),
        (["text"], "binary"),
        ([encode(Proof(b""))], "after the handshake"),
        ([encode(Generate(1, LONG))] * 2, "already open"),
        ([bytes(MAX_FRAME_BYTES + 1)], "oversized"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_bad_frame_costs_its_link_and_nothing_else(bench, frames, cause):
    miner = await bench.start(pace=100)
    bystander, peer = await bench.link(SECOND), await bench.link()
    refusal = asyncio.create_task(peer.next(Refusal))
    for frame in frames:
        with contextlib.suppress(ConnectionError):
            await (peer.socket.send_str if isinstance(frame, str) else peer.socket.send_bytes)(
                frame
            )
    assert cause in (await refusal).reason
    await peer.socket.receive()
    assert peer.socket.closed
    await bystander.send(Generate(1, job()))
    assert (await bystander.ended(1)).end.cause is Cause.DONE
    assert miner.engine.running == 0


async def test_a_lost_link_cancels_its_jobs(bench):
    miner = await bench.start(pace=100)
    peer = await bench.link()
    await peer.send(Generate(1, LONG))
    await peer.next(Step)
    peer.socket._conn.transport.abort()
    await until(lambda: not miner.links)
    assert miner.engine.running == 0


async def test_a_validator_that_stops_reading_pauses_its_streams_and_loses_nothing(bench):
    miner = await bench.start(slots=64)
    peer = await bench.link()
    peer.socket._conn.transport.pause_reading()
    await peer.send(*(Generate(stream, LONG) for stream in range(64)))
    (link,) = miner.links
    await until(lambda: not link._wire.has_room.is_set())
    await asyncio.sleep(0.1)
    assert link._wire._backlog <= wire.BACKLOG
    await peer.send(*map(Cancel, range(64)))
    peer.socket._conn.transport.resume_reading()
    assert all([is_signed(LONG, await peer.ended(stream)) for stream in range(64)])


async def test_a_validator_that_goes_silent_loses_its_share(bench, monkeypatch):
    monkeypatch.setattr(wire, "HEARTBEAT_SECONDS", 0.1)
    miner = await bench.start()
    await bench.link()
    await until(lambda: not miner.links)


async def test_a_drain_finishes_open_streams_and_those_that_raced_it(bench):
    miner = await bench.start(pace=100)
    peer = await bench.link()
    await peer.send(Generate(1, job(max_tokens=40)))
    drain = asyncio.create_task(miner.drain())
    assert (await peer.next(Grant)).slots == 0
    await peer.send(Generate(2, job(max_tokens=40)))
    late = await (await bench.dial()).shake_hands(SECOND, MINER.address)
    assert "draining" in late.reason
    assert [len((await peer.ended(stream)).ids) for stream in (1, 2)] == [40, 40]
    await peer.socket.close()
    await asyncio.wait_for(drain, 10)


async def test_a_drain_that_runs_out_of_time_still_signs(bench):
    miner = await bench.start(pace=100)
    peer = await bench.link()
    await peer.send(Generate(1, LONG))
    await peer.next(Step)
    drain = asyncio.create_task(miner.drain(0.05))
    work = await peer.ended(1)
    assert work.end.cause is Cause.FAILED
    assert is_signed(LONG, work)
    await peer.socket.close()
    await drain


async def test_the_registry_reloads_live(bench, monkeypatch):
    monkeypatch.setattr(registries, "POLL_SECONDS", 0.01)
    await bench.start()
    peer, newcomer = await bench.link(), Identity.generate()
    bench.registry.write(listing(newcomer))
    assert "left the miner's registry" in (await peer.next(Refusal)).reason
    assert (await bench.link(newcomer)).grant.slots == 4


async def test_the_public_port_speaks_only_tls_1_3_and_shows_nothing(bench):
    miner = await bench.start()
    url = miner.url.replace("wss", "https")
    old = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    old.check_hostname, old.verify_mode = False, ssl.CERT_NONE
    old.maximum_version = ssl.TLSVersion.TLSv1_2
    async with aiohttp.ClientSession() as session:
        with pytest.raises(aiohttp.ClientConnectionError):
            await session.get(url, ssl=old)
        for path, status in {"/metrics": 404, "/status": 404, "/link": 400}.items():
            async with session.get(url + path, ssl=False) as response:
                assert response.status == status
