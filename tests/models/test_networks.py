"""Each architecture from its files to a strike: a gateway, two miners and an audit worker."""

import random

import pytest

from scripts.benchmarks.models.checkpoints import save_quantised
from spellproof.audit.auditor import Auditor
from spellproof.soak.cheats import CHEATS, Rig
from spellproof.validator.commands.release import make_calibration
from spellproof.validator.gateway.offering import Offering
from spellproof.validator.probes import ProbeMaker
from spellproof.validator.worker import Worker
from tests.models.built import ARCHITECTURES, save
from tests.validator.rig import rig, until


@pytest.mark.parametrize("architecture", ARCHITECTURES)
async def test_an_honest_miner_serves_and_a_four_bit_one_is_struck(architecture, tmp_path):
    checkpoint = save(ARCHITECTURES[architecture](), tmp_path / "saved" / "m")
    if architecture == "dense":
        checkpoint = save_quantised(checkpoint, tmp_path / "m", "FP8_DYNAMIC", weights_only=True)
    release = checkpoint.release(context_length=256)
    auditor = Auditor.load(checkpoint.folder, release, make_calibration(checkpoint, release, 8))
    engines = Rig.of(checkpoint, release)
    async with rig(tmp_path / "state", start=False, audit_rate=1, stall_seconds=120) as net:
        net.offerings = [offering := Offering.load(net.settings, checkpoint, release)]
        offering.probes = ProbeMaker(offering.model.prompter, release, random.Random(0))
        net.worker = Worker(net.database, release, auditor)
        honest = await net.add_miner(engines.engine(), release=release, proven=False)
        cheat = await net.add_miner(CHEATS["int4"].build(engines), release=release, proven=False)
        await net.start(ready=0)

        def is_decided():
            net.audit_all()
            return net.standing(cheat).strikes and net.desk.ready_miners

        await until(is_decided, seconds=200)
        for seed in range(3):
            await net.text(prompt="The window is sixteen bytes long, and this is more.", seed=seed)
        net.audit_all()
        theirs = [row for row in net.rows("events") if row.miner == honest.identity.address]
        assert {row.kind for row in theirs} == {"pass"}
        assert (net.status(honest), net.status(cheat)) == ("ready", "quarantined")
