"""Both daemons, set up from their settings as on a subnet."""

import asyncio
import contextlib
import sys

import aiohttp
import pytest
from typer.testing import CliRunner

from spellproof.chain.registry import SubnetRegistry
from spellproof.host.listener import free_port
from spellproof.miner import cli as miner_cli
from spellproof.miner import process
from spellproof.miner.daemon import Miner
from spellproof.miner.settings import MinerSettings
from spellproof.protocol import identity
from spellproof.protocol.faults import SetupError
from spellproof.validator import bundle, cli, weights
from spellproof.validator.daemon import Validator
from spellproof.validator.store import postings
from tests.chain.fake import axon, hotkey_file
from tests.validator.rig import KEY, Rig, model, prove, scripted, until


def invoke(app, *arguments, **flags) -> str:
    given = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
    result = CliRunner().invoke(app, [*arguments, *given], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.fixture
def network(chain, switchboard, tmp_path, monkeypatch):
    monkeypatch.setattr(weights, "ROUND_SECONDS", 0.05)

    @contextlib.asynccontextmanager
    async def start(validator_scheme, miner_scheme, **settings):
        chain.register("validator", validator_scheme, permit=True)
        key = chain.register("miner", miner_scheme, axon=axon("11.0.0.1"))
        chain.register("inside", axon=axon("10.0.0.1"))
        settings |= chain.flags("validator")
        settings |= {"port": free_port(), "audit_workers": 0, "served_name": "m"}
        async with contextlib.AsyncExitStack() as exits:
            net = Rig(tmp_path / "validator", exits, settings)
            prove(net.database, key.address)
            registry = SubnetRegistry(chain.subnet("miner"), tmp_path / "miner")
            miner = Miner(scripted(), identity=key, release=model().release, registry=registry)
            switchboard.miners.append(await exits.enter_async_context(miner))
            monkeypatch.setattr(
                "spellproof.validator.daemon.Offering.load", lambda *_: net.offerings[0]
            )
            validator = Validator.prepare(net.settings)
            exits.callback(validator.database.close)
            desk = await exits.enter_async_context(validator.gateway())
            client = aiohttp.ClientSession(validator.url, headers={"Authorization": KEY})
            net.client, net.url = await exits.enter_async_context(client), validator.url
            await until(lambda: desk.ready_miners)
            yield net, miner

    return start


async def test_work_for_a_caller_becomes_weight_on_the_chain(network, chain, switchboard):
    chain.storage["WeightsSetRateLimit"] = 0
    async with network("sr25519", "ed25519", epoch_seconds=0.1) as (net, _):
        assert await net.text()
        await net.audit_until(lambda: {1: 65535} in chain.weights[:-1])
        await until(lambda: len(net.database.read(postings.read_postings)) > 1)
    assert chain.weights.count({1: 65535}) == 1
    assert chain.weights[-1] == {0: 65535}  # epochs go on turning with no work
    assert switchboard.asked == {"wss://11.0.0.1:8091/"}
    assert invoke(cli.app, "weights", state=net.settings.state).splitlines()[1].startswith("1 ")


async def test_bundle_of_sr25519_hotkeys_is_checked_or_asks_for_the_extra(
    network, chain, tmp_path, monkeypatch
):
    async with network("sr25519", "sr25519", audit_rate=1) as (net, miner):
        net.auditor.cheats.add(miner.identity.address)
        for _ in range(4):
            await net.text()
        await net.audit_until(lambda: net.status(miner) == "quarantined")
        await until(lambda: any(row.release for row in net.rows("miners")))
    file, state = tmp_path / "bundle.json", net.settings.state
    key = hotkey_file(chain.folder, "validator")
    invoke(cli.app, "strikes", "export", miner.identity.ss58, out=file, state=state, hotkey=key)
    assert bundle.authenticate(file.read_bytes()).exhibits
    with pytest.raises(bundle.Forgery):
        bundle.authenticate(file.read_bytes().replace(b'"unsigned":0', b'"unsigned":1'))

    monkeypatch.setitem(sys.modules, "bittensor", None)
    monkeypatch.setattr(identity, "_hotkeys", identity._hotkeys.__wrapped__)
    with pytest.raises(SetupError, match=r"sr25519 hotkey signed.*pip install '\.\[bittensor\]'"):
        invoke(cli.app, "strikes", "check", str(file), state=state)
    assert not identity.verify(miner.identity.address, b"", miner.identity.sign(b""))


def test_miner_set_up_by_init_publishes_its_endpoint_when_it_runs(chain, tmp_path, monkeypatch):
    key, state = chain.register("miner"), tmp_path / "state"
    (tmp_path / "release.json").write_text(model().release.model_dump_json())
    flags = chain.flags("miner") | {"public_endpoint": "11.0.0.1:40123", "port": 0}
    assert key.address in invoke(miner_cli.app, "init", str(tmp_path), state=state, **flags)
    assert chain.connections == 0

    async def until_published(daemon):
        stopping = asyncio.Event()
        running = asyncio.create_task(daemon(stopping))
        await until(lambda: chain.included)
        stopping.set()
        await running

    monkeypatch.setattr(process, "run_daemon", lambda daemon: asyncio.run(until_published(daemon)))
    monkeypatch.setattr(process, "start_logging", lambda *_: None)
    process.run_miner(MinerSettings.load(state=state), lambda *_: scripted(), weights=False)
    assert chain.slots[0].axon.items() >= axon("11.0.0.1", 40123).items()
    assert not (state / "identity.pem").exists()
