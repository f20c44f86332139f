import asyncio
import signal
import sys

import psutil
import pytest

from spellproof.host.children import Child
from spellproof.soak.network import LocalNetwork, frozen
from spellproof.soak.settings import SoakSettings
from tests.validator.rig import until

FREEZE_AND_DIE = """
import asyncio, os, sys, types
from spellproof.host.children import Child
from spellproof.soak.network import frozen

async def main():
    child = Child("", "", [], process=types.SimpleNamespace(pid=int(sys.argv[1]), returncode=None))
    child.process.send_signal = lambda number: os.kill(child.process.pid, number)
    async with frozen(child):
        await asyncio.sleep(300)

asyncio.run(main())
"""


@pytest.fixture
async def idler():
    process = await asyncio.create_subprocess_exec("sleep", "300")
    yield process
    process.kill()
    await process.wait()


def is_stopped(process) -> bool:
    return psutil.Process(process.pid).status() == psutil.STATUS_STOPPED


@pytest.mark.network
async def test_a_frozen_process_is_thawed_after_the_block_and_after_a_soak_is_killed(idler):
    async with frozen(Child("idler", "", [], process=idler)):
        await until(lambda: is_stopped(idler))
    await until(lambda: not is_stopped(idler))

    soak = await asyncio.create_subprocess_exec(
        sys.executable, "-c", FREEZE_AND_DIE, f"{idler.pid}"
    )
    try:
        await until(lambda: is_stopped(idler), 120)
    finally:
        soak.send_signal(signal.SIGKILL)
        await soak.wait()
    await until(lambda: not is_stopped(idler))


def test_extra_flags_reach_only_their_own_processes_and_come_last(tmp_path):
    settings = SoakSettings(
        honest=1, cheats="int4,fp8@5", miner_flags="--slots 2", validator_flags="--queue-size=1"
    )
    network = LocalNetwork(settings, tmp_path)
    honest, early, late = (miner.child.arguments for miner in network.miners)
    assert honest[-2:] == ["--slots", "2"]
    assert network.gateway.arguments[-1] == "--queue-size=1"
    assert "--slots" not in [*early, *late]
    waits = [any(each.startswith("--honest-until") for each in flags) for flags in (early, late)]
    assert waits == [False, True]
