import asyncio
import dataclasses

from spellproof.protocol.release import Release
from spellproof.soak.scripted import ScriptedEngine
from spellproof.validator.gateway.offering import Offering
from spellproof.validator.worker import Worker
from tests.validator.rig import model, prove, rig, scripted, until


class SlowReader(ScriptedEngine):
    async def generate(self, job):
        await asyncio.sleep(2)
        async for token in super().generate(job):
            yield token


async def test_a_32000_token_prompt_gets_time_that_a_short_one_does_not(tmp_path):
    release = Release(**model().release.model_dump() | {"context_length": 32768})
    limits = {"stall_seconds": 1, "failover_seconds": 0}
    async with rig(tmp_path, start=False, **limits) as net:
        net.offerings = [Offering(net.settings, dataclasses.replace(model(), release=release))]
        net.worker = Worker(net.database, release, net.auditor)
        engine = SlowReader(release, model().vocabulary)
        miner = await net.add_miner(engine, release=release, proven=False)
        prove(net.database, miner.identity.address, release=release.id)
        await net.start()
        await net.text(prompt=[100] * 32000)
        assert net.misses() == []
        await net.ask(prompt=[100])
        assert (await until(net.misses))[0] == "timeout"


async def test_a_long_job_among_short_ones_is_audited_and_probes_take_its_length(tmp_path):
    async with rig(tmp_path, start=False) as net:
        miner = await net.add_miner(scripted(), proven=False)
        prove(net.database, miner.identity.address, passes=190)  # a rate of 5%
        await net.start()
        for _ in range(30):
            await net.text(max_tokens=1)
        await net.text(prompt=[100] * 6000, max_tokens=1)
        assert [row.sampled for row in net.rows("work") if row.prompt_tokens == 6000] == [True]

        def probes():
            return [row.prompt_tokens for row in net.rows("work") if row.reply is None]

        net.offerings[0].settings = net.settings.model_copy(update={"probe_seconds": 1e-3})
        await net.audit_until(lambda: max(probes(), default=0) > 4500)
