"""Miners that break the protocol. They speak it by hand here, as the daemon never would."""

import asyncio
import random
import secrets

import msgspec
import pytest
from aiohttp import WSMsgType, web

from spellproof.host.listener import LOOPBACK, bind, serve
from spellproof.miner.certificate import fresh_certificate
from spellproof.protocol import evidence
from spellproof.protocol.handshake import MinerHandshake
from spellproof.protocol.identity import Identity
from spellproof.protocol.messages import (
    LINK_PATH,
    MAX_FRAME_BYTES,
    Cause,
    End,
    Generate,
    Grant,
    Step,
    decode_from_validator,
    encode,
)
from spellproof.protocol.receipt import work_statement
from spellproof.validator.store import epochs
from spellproof.validator.store.members import read_sightings
from tests.validator.rig import Listed, Members, model, rig, scripted, spell, until

ROW = evidence.pack([-1.0], [range(20)], [[-1.0] * 20])
WORD = 1000


class Turn:
    """One job, as a hand-made miner sees it."""

    def __init__(self, socket, identity, validator, message: Generate):
        self.socket, self.identity, self.validator = socket, identity, validator
        self.stream, self.job = message.stream, message.job

    def step(self, count=1, **changes) -> Step:
        spellings = [model().vocabulary.spellings[WORD]] * count
        step = Step([self.stream] * count, [WORD] * count, spellings, ROW * count)
        return msgspec.structs.replace(step, **changes)

    def end(self, count, cause=Cause.DONE) -> End:
        work = work_statement(
            self.validator, model().release.id, self.job, [WORD] * count, ROW * count
        )
        return End(self.stream, cause, self.identity.sign(work))

    async def send(self, *frames):
        for frame in frames:
            if isinstance(frame, str):
                await self.socket.send_str(frame)
            else:
                await self.socket.send_bytes(frame if isinstance(frame, bytes) else encode(frame))


async def add_by_hand(net, behave, *, handler=None):
    identity, certificate = Identity.generate(), fresh_certificate()

    async def accept(request):
        socket = web.WebSocketResponse()
        await socket.prepare(request)
        handshake = MinerHandshake(
            identity,
            validators=[net.identity.address],
            release=model().release.id,
            certificate=certificate.der,
            nonce=secrets.token_bytes(32),
        )
        welcome = handshake.welcome(decode_from_validator(await socket.receive_bytes()))
        await socket.send_bytes(encode(welcome))
        validator = handshake.accept(decode_from_validator(await socket.receive_bytes()))
        await socket.send_bytes(encode(Grant(4096, 8192)))
        async for frame in socket:
            if frame.type is WSMsgType.BINARY:
                message = decode_from_validator(frame.data)
                if isinstance(message, Generate):
                    await behave(Turn(socket, identity, validator, message))
        return socket

    app, listener = web.Application(), bind(LOOPBACK, 0)
    app.router.add_get(LINK_PATH, handler or accept)
    await net.exits.enter_async_context(serve(app, listener, certificate.tls))
    net.enlist(identity.address, f"wss://{LOOPBACK}:{listener.getsockname()[1]}", proven=True)
    return identity.address


NOT_FINITE = evidence.pack([float("nan")], [range(20)], [[-1.0] * 20])
BREACHES = {
    "garbled frame": ("malformed_frame", lambda t: [b"\xc1\x00junk"]),
    "text frame": ("malformed_frame", lambda t: ["hello"]),
    "oversized frame": ("malformed_frame", lambda t: [bytes(MAX_FRAME_BYTES + 1)]),
    "no evidence": ("malformed_frame", lambda t: [t.step(evidence=b"")]),
    "no ids": ("malformed_frame", lambda t: [t.step(ids=[])]),
    "not finite": ("malformed_frame", lambda t: [t.step(evidence=NOT_FINITE)]),
    "another stream": ("malformed_frame", lambda t: [t.step(streams=[10**6])]),
    "empty steps": ("overrun", lambda t: [t.step(0)] * 3000),
    "grants without end": ("overrun", lambda t: [Grant(5, 8192)] * 3000),
    "more than was asked": ("overrun", lambda t: [t.step(17), t.end(17)]),
    "flood of tokens": ("overrun", lambda t: [t.step(5000)]),
    "refused slot": ("refused_slot", lambda t: [t.end(0, Cause.REFUSED)]),
    "signs other tokens": ("unsigned", lambda t: [t.step(16), t.end(15)]),
    "never signs": ("unsigned", lambda t: [t.step(16)]),
    "empty first chunk": ("timeout", lambda t: [t.step(0)]),
}


@pytest.mark.parametrize("breach", BREACHES)
async def test_breach_is_a_named_soft_miss_that_earns_nothing_and_no_caller_sees(tmp_path, breach):
    reason, frames = BREACHES[breach]
    async with rig(tmp_path, start=False, stall_seconds=1) as net:
        await net.add_miner(scripted([WORD] * 16, slots=1))
        hostile = await add_by_hand(net, lambda turn: turn.send(*frames(turn)))
        await net.start()
        while not net.misses():
            assert await net.text() == spell([WORD] * 16)
        theirs = [row for row in net.rows("work") if row.miner == hostile]
        assert (theirs[0].miss, theirs[0].earned) == (reason, 0)
        assert {row.miner for row in net.rows("work") if row.miss} == {hostile}
        paid = {line.miner: line.paid for line in net.database.read(epochs.unsettled_lines)}
        assert paid[hostile] == 0


async def test_drain_is_no_free_way_to_refuse_jobs(tmp_path):
    offered = []

    async def refuse(turn):
        offered.append(turn.job)
        await turn.send(Grant(0, 8192), turn.end(0, Cause.REFUSED), Grant(4096, 8192))

    async with rig(tmp_path, scripted(slots=1), start=False) as net:
        await add_by_hand(net, refuse)
        await net.start()
        for _ in range(10):
            await net.text()
    assert len(offered) == 1


async def test_unsigned_work_is_still_audited(tmp_path):
    async with rig(tmp_path, start=False) as net:
        await add_by_hand(net, lambda turn: turn.send(turn.step(16), turn.end(3)))
        await net.start()
        await net.text()
        assert net.audit_all() >= 1
        assert (net.rows("work")[0].receipt, net.rows("work")[0].verdict is None) == (None, False)


async def test_mutated_frames_never_bring_the_gateway_down_or_reach_a_caller(tmp_path):
    pick = random.Random(5)

    async def mutate(turn):
        frames = [bytearray(encode(frame)) for frame in (turn.step(2), turn.end(2))]
        frame = pick.choice(frames)
        for _ in range(pick.randint(1, 3)):
            frame[pick.randrange(min(len(frame), 70))] = pick.randrange(256)
        await turn.send(*map(bytes, frames))

    async with rig(tmp_path, start=False, stall_seconds=0.5) as net:
        await net.add_miner(scripted([WORD] * 2))
        for _ in range(24):
            await add_by_hand(net, mutate)
        await net.start()
        replies = await asyncio.gather(*(net.ask(max_tokens=2) for _ in range(40)))
        assert {r["choices"][0]["text"] for r in replies if r["status"] == 200} == {
            spell([WORD] * 2)
        }
        assert {r["status"] for r in replies} <= {200, 503}
        assert net.misses()
        assert (await net.client.get("/health")).status == 200


async def link_note(net) -> str:
    def note():
        return next((s.link for s in net.database.read(read_sightings) if ":" in s.link), None)

    return await until(note)


async def test_miner_on_another_release_is_named(tmp_path):
    async with rig(tmp_path, start=False, epoch_seconds=0.1) as net:
        other = model().release.model_validate(model().release.model_dump() | {"dtype": "float16"})
        await net.add_miner(scripted(), release=other)
        await net.start(ready=0)
        assert f"the miner runs release {other.id}" in await link_note(net)


async def test_validator_that_a_miner_does_not_know_is_told_so(tmp_path):
    async with rig(tmp_path, start=False, epoch_seconds=0.1) as net:
        await net.add_miner(scripted(), registry=Listed(Members()))
        await net.start(ready=0)
        assert "is not in the miner's registry" in await link_note(net)


async def test_miner_cannot_redirect_the_validator(tmp_path):
    paths = []

    async def redirect(request):
        paths.append(request.path_qs)
        raise web.HTTPFound(f"{LINK_PATH}?elsewhere")

    async with rig(tmp_path, start=False, epoch_seconds=0.1) as net:
        await add_by_hand(net, None, handler=redirect)
        await net.start(ready=0)
        assert "HTTP 302" in await link_note(net)
    assert set(paths) == {LINK_PATH}
