import asyncio
import time

import msgspec
from msgspec.structs import replace

from spellproof.protocol.transcript import Transcript
from spellproof.soak.scripted import ScriptedEngine
from spellproof.validator.policy.standing import PROBATION_TOKENS
from spellproof.validator.store import epochs
from tests.validator.rig import PASS, model, prove, rig, scripted, until


class Noting(ScriptedEngine):
    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self.jobs = []

    def generate(self, job):
        self.jobs.append(job)
        return super().generate(job)


async def test_new_miner_serves_only_unpaid_probes_until_they_pass(tmp_path):
    async with rig(tmp_path, start=False, queue_seconds=0) as net:
        miner = await net.add_miner(scripted(), proven=False)
        await net.start(ready=0)
        await until(lambda: len(net.rows("audits")) == 4)
        assert (await net.client.get("/health")).status == 503
        assert (await net.ask())["error"]["code"] == "miners_unavailable"
        assert net.standing(miner).owed_tokens == PROBATION_TOKENS
        assert {(row.reply, row.earned) for row in net.rows("work")} == {(None, 0)}
        await net.audit_until(lambda: net.desk.ready_miners)
        assert (await net.client.get("/health")).status == 200
        assert await net.text()


async def test_routine_probes_are_paid_and_those_that_a_flag_brings_on_are_not(tmp_path):
    async with rig(tmp_path / "routine", scripted(), probe_seconds=0.2) as net:
        assert (await until(lambda: net.rows("work")))[0].earned > 0
    async with rig(tmp_path / "flagged", scripted(), audit_rate=1) as net:
        await net.text()
        net.auditor.cheats.add(net.miners[0].identity.address)
        net.audit_all()
        await until(lambda: len(net.rows("work")) == 5)
        assert [row.earned for row in net.rows("work") if row.reply is None] == [0] * 4


async def test_probes_are_never_repeated_across_miners(tmp_path):
    async with rig(tmp_path, start=False) as net:
        miners = [await net.add_miner(scripted(kind=Noting), proven=False) for _ in range(5)]
        await net.start(ready=0)
        await until(lambda: len(net.rows("audits")) == 20)
    assert len({tuple(job.prompt_ids) for m in miners for job in m.engine.jobs}) == 20


async def test_one_flag_brings_probes_then_a_strike_that_ends_traffic_and_forfeits_pay(tmp_path):
    async with rig(tmp_path, scripted(kind=Noting), audit_rate=1) as net:
        (cheat,) = net.miners
        await net.text()
        net.auditor.cheats.add(cheat.identity.address)
        await net.audit_until(lambda: net.status(cheat) == "quarantined")
        honest = await net.add_miner(scripted())
        await until(lambda: honest.links and net.desk.ready_miners == 1)
        served = len(cheat.engine.jobs)
        for _ in range(10):
            await net.text()
        net.audit_all()
        assert (len(cheat.engine.jobs), net.standing(cheat).strikes) == (served, 1)
        pay = {line.miner: line for line in net.database.read(epochs.unsettled_lines)}
        assert pay[cheat.identity.address].tally.forfeited > 0
        assert pay[cheat.identity.address].paid == 0
        assert pay[honest.identity.address].weight == 1
        await until(lambda: (r := cheat.views()[0].report) and r.standing == "quarantined")


async def test_strike_moves_open_streams_to_another_miner(tmp_path):
    async with rig(tmp_path, scripted(pace=500), audit_rate=1, failover_seconds=30) as net:
        (cheat,) = net.miners
        await net.text()
        asking = asyncio.create_task(net.ask(max_tokens=8000))
        await until(lambda: cheat.engine.running)
        net.auditor.cheats.add(cheat.identity.address)
        await net.audit_until(lambda: net.status(cheat) == "quarantined")
        await until(lambda: not cheat.engine.running)
        assert not asking.done()
        await net.add_miner(scripted())
        assert (await asking)["usage"]["completion_tokens"] == 8000
        assert net.misses() == []


async def test_void_audits_change_no_standing_hold_back_pay_and_are_retried(tmp_path, caplog):
    async with rig(tmp_path, scripted(), audit_rate=1, epoch_seconds=0.2) as net:
        (miner,), net.auditor.broken = net.miners, True
        await net.text()
        before = net.standing(miner)
        assert net.audit_all() == 1
        await until(lambda: net.rows("epochs")[0].closed_at)
        await asyncio.sleep(0.5)
        assert (net.standing(miner), net.rows("ledger")) == (before, [])
        assert any(r.levelname == "CRITICAL" and "void" in r.message for r in caplog.records)
        net.auditor.broken = False
        await net.audit_until(lambda: net.rows("ledger"))
        (line,), (work,) = net.rows("ledger"), net.rows("work")
        assert line.paid == work.earned > 0
        await until(lambda: (r := miner.views()[0].report) and r.settled_pay == line.paid)


async def test_reference_that_raises_is_void_and_not_the_miner_s_fault(tmp_path):
    async with rig(tmp_path, scripted(), audit_rate=1) as net:
        await net.text()
        net.auditor.audit = lambda *_, **__: 1 / 0
        before = net.standing(net.miners[0])
        net.audit_all()
        assert net.standing(net.miners[0]) == before
        assert "ZeroDivisionError" in net.rows("audits")[0].note


async def test_caller_can_fetch_and_verify_its_own_receipt_and_no_other(tmp_path):
    async with rig(tmp_path, scripted(), audit_rate=1) as net:
        net.add_key("other")
        path = f"/v1/receipts/{(await net.ask())['id']}"
        (waiting,) = (await (await net.client.get(path)).json())["parts"]
        net.audit_all()
        (part,) = (await (await net.client.get(path)).json())["parts"]
        foreign = await net.client.get(path, headers={"Authorization": "Bearer other"})
    assert (waiting["audit"], waiting["verdict"]) == ("queued", None)
    assert (part["audit"], part["verdict"]) == ("done", "pass")
    assert msgspec.convert(part["transcript"], Transcript).is_signed(model().release)
    assert foreign.status == 404


async def test_audit_first_reply_waits_for_its_pass(tmp_path):
    async with rig(tmp_path, scripted("sound")) as net:
        prove(net.database, net.miners[0].identity.address, passes=300)
        asking = asyncio.create_task(net.text(audit_first=True, stream=True))
        await until(lambda: net.rows("audits"))
        await asyncio.sleep(0.3)
        assert not asking.done()
        net.audit_all()
        assert await asking == "sound"


async def test_audit_first_reply_that_is_flagged_is_neither_delivered_nor_charged(tmp_path):
    async with rig(tmp_path, scripted("tainted")) as net:
        net.auditor.cheats.add(net.miners[0].identity.address)
        asking = asyncio.create_task(net.ask(audit_first=True, stream=True))
        await net.audit_until(asking.done)
        reply = await asking
        assert reply["error"]["code"] == "audit_failed"
        assert "tainted" not in str(reply)
        assert (net.rows("usage")[0].cost, net.rows("keys")[0].spent) == (0, 0)


async def test_restart_keeps_standing_and_serves_as_soon_as_the_link_is_up(tmp_path):
    async with rig(tmp_path, scripted()) as first:
        identity = first.miners[0].identity
    async with rig(tmp_path, start=False) as net:
        await net.add_miner(scripted(), identity=identity, proven=False)
        await net.start(ready=0)
        assert await net.text()
        assert net.standing(net.miners[0]).status(time.time()) == "ready"


async def test_content_is_deleted_after_its_time_unless_it_is_evidence(tmp_path):
    settings = {"audit_rate": 1, "epoch_seconds": 0.1, "retention_seconds": 0}
    async with rig(tmp_path, scripted(), **settings) as net:
        await net.text()
        await until(lambda: net.rows("epochs")[0].closed_at)
        await asyncio.sleep(0.3)
        assert len(net.rows("contents")) == 1  # its audit still waits
        await net.audit_until(lambda: not net.rows("contents"))
        net.auditor.cheats.add(net.miners[0].identity.address)
        await net.text()
        await net.audit_until(lambda: net.status(net.miners[0]) == "quarantined")
        await asyncio.sleep(0.3)
        assert sum(row.keep_until is None for row in net.rows("contents")) >= 4


def screened(net) -> list[bool]:
    """For each caller's job that has a verdict."""
    judged = (row for row in net.rows("work") if row.reply and row.verdict)
    return [msgspec.json.decode(row.verdict)["screened"] for row in judged]


async def test_only_routine_jobs_are_screened(tmp_path):
    async with rig(tmp_path, scripted(), audit_rate=1) as net:
        await net.text()
        waiting = asyncio.create_task(net.text(audit_first=True))
        await net.audit_until(waiting.done)
        assert screened(net) == [True, False]


async def test_jobs_that_the_screen_leaves_go_back_to_the_queue_and_a_doubt_ends_it(tmp_path):
    async with rig(tmp_path, scripted(), audit_rate=1) as net:
        for _ in range(4):
            await net.text()
        cleared = replace(PASS, screened=True)
        net.auditor.screen = lambda each: [None, cleared, None, None][: len(each)]
        net.auditor.audit = lambda _, probe: replace(PASS, doubtful=not probe)
        assert net.worker.audit_next() == 2
        assert [row.due_at for row in net.rows("audits")] == [0, 0]
        net.auditor.screen = lambda each: [cleared] * len(each)
        await net.text()
        net.audit_all()
        assert screened(net) == [False, True, False, False, False]


async def test_jobs_are_audited_in_full_if_the_screen_breaks(tmp_path):
    async with rig(tmp_path, scripted(), audit_rate=1) as net:
        await net.text()
        net.auditor.screen = lambda _: 1 / 0
        net.audit_all()
        assert screened(net) == [False]
