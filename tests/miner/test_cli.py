"""The miner as an operator runs it."""

import asyncio
import contextlib
import json
import math
import shlex
import signal
import subprocess
import sys
import tomllib

import aiohttp
import pytest
from aiohttp import web

from spellproof.host.files import load_identity
from spellproof.host.listener import LOOPBACK, bind, free_port
from spellproof.host.registry import FileRegistry, Member, Members
from spellproof.miner import cli
from spellproof.miner.process import run_miner
from spellproof.miner.settings import MinerSettings
from spellproof.miner.status import read_status
from spellproof.protocol.faults import MissReason, SetupError
from spellproof.protocol.identity import Identity
from spellproof.protocol.messages import Cause, Generate, Grant, Miss, Report, Step
from tests.miner.recorded import served
from tests.miner.tiny import engine_for, tiny_model
from tests.miner.validator import dial, job

VALIDATOR = Identity.generate()
REPORT = Report(
    "probation",
    "300 more tokens\x1b[2J\nState    owned",
    [Miss(0, MissReason.TIMEOUT, "no token for 30 s"), Miss(math.nan, MissReason.OVERRUN, "")],
    1_500_000,
    25,
)


@pytest.fixture
def state(tmp_path):
    members = Members(validators=(Member(name="north", address=VALIDATOR.address),))
    FileRegistry(tmp_path / "registry.toml").write(members)
    return tmp_path


@pytest.fixture
def command(state, monkeypatch, capsys):
    monkeypatch.setattr("spellproof.miner.process.start_logging", lambda *_: None)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["miner", *map(str, arguments), "--state", str(state)])
        with pytest.raises(SystemExit) as ending:
            cli.main()
        return ending.value.code, "".join(capsys.readouterr())

    return run


@contextlib.asynccontextmanager
async def running(state, *arguments):
    arguments = [*map(str, arguments), "--state", state, "--port", "0", "--threads", "1"]
    process = await asyncio.create_subprocess_exec(sys.executable, "-m", *arguments)
    try:
        while not (state / "status.json").exists():
            assert process.returncode is None
            await asyncio.sleep(0.05)
        yield process, read_status(state)
    finally:
        if process.returncode is None:
            process.kill()
        await process.wait()


def test_the_entry_is_one_that_a_registry_accepts(command, state):
    code, text = command("entry", "--name", "rack 4", "--host", "::1", "--port", 9000)
    (miner,) = Members.model_validate(tomllib.loads(text)).miners
    assert (code, miner.name, str(miner.url)) == (0, "rack 4", "wss://[::1]:9000/")
    assert miner.address == load_identity(state).address


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["entry", "--host", "0.0.0.0"], "--url"),
        (["entry", "--url", "http://127.0.0.1"], "wss"),
        (["init", "absent"], "cannot read absent"),
        (["check", "--engine-url", "localhost:8000"], "looks like http://"),
        (["run", "--engine-url", "http://me:secret@127.0.0.1"], "VLLM_API_KEY"),
        (["status"], "no miner has run"),
        (["run", "--slots", "0"], "slots"),
        (["run", "--port", "eighty"], "port"),
        (["run", "--registry", "absent.toml"], "no registry at absent.toml"),
        (["run", "--port", "0", "--release", "absent.json"], "cannot read absent.json"),
        (["run", "--port", "0", "--model", "./no/such/folder"], "is not a folder"),
    ],
)
def test_a_mistake_is_named(command, arguments, cause):
    code, text = command(*arguments)
    assert code == 2
    assert cause in text


def test_init_from_a_folder_leaves_a_miner_that_needs_no_more_flags(command, state, release):
    (folder := state / "published").mkdir()
    (folder / "release.json").write_text("\ufeff" + release.model_dump_json())
    (folder / "vectors.json").write_text("{}")
    registry = state / "registry.toml"
    registry.write_text(f"# kept\n{registry.read_text()}")
    assert "pass --validator" in command("init", folder)[1]
    other = Identity.generate().address
    flags = ["--host", "0.0.0.0", "--url", "wss://203.0.113.7:40123", "--slots", 64]
    for _ in range(2):
        code, text = command("init", folder, "--validator", other, *flags)
    entry, line = (next(p for p in text.split("\n\n") if p.startswith(s)) for s in ("[[", "vllm"))
    (miner,) = Members.model_validate(tomllib.loads(entry)).miners
    assert (code, miner.url.port, miner.address) == (0, 40123, load_identity(state).address)
    assert shlex.split(line)[:5] == [
        "vllm",
        "serve",
        release.repository,
        "--revision",
        release.revision,
    ]
    assert "--dtype bfloat16" in line
    assert "--max-num-seqs 64 --host 127.0.0.1 --port 8092" in line
    settings = MinerSettings.load(state=state)
    assert (settings.host, settings.port, settings.slots) == ("0.0.0.0", 8091, 64)
    assert settings.engine_urls == ["http://127.0.0.1:8092"]
    assert settings.release.with_name("vectors.json").read_text() == "{}"
    assert registry.read_text().startswith("# kept")
    assert [v.address for v in FileRegistry(registry).read().validators] == [
        VALIDATOR.address,
        other,
    ]


async def test_init_from_a_gateway_asks_which_release_and_holds_it_to_its_address(
    command, state, release
):
    releases = [release, release.model_validate(release.model_dump() | {"dtype": "float16"})]
    listed = {
        each.id: {"validator": VALIDATOR.address, "name": "m", "release": each.model_dump()}
        for each in releases
    }

    async def gateway(request):
        return web.json_response(listed.get(request.path[-64:], {"data": [*listed.values()]}))

    async with served(gateway) as url:
        one = f"{url}/v1/releases/{release.id}"
        code, text = await asyncio.to_thread(command, "init", f"{url}/v1")
        assert code == 2
        assert one in text
        code, text = await asyncio.to_thread(command, "init", one, "--validator", "0" * 64)
        assert (code, f"belongs to the validator {VALIDATOR.address}" in text) == (2, True)
        del listed[releases[1].id]
        code, text = await asyncio.to_thread(command, "init", url, "--built-in")
    assert (code, "vllm" in text) == (0, False)
    settings = MinerSettings.load(state=state)
    assert (settings.engine_url, settings.release.parent.name) == (None, release.id[:16])


def test_a_taken_port_is_reported_before_any_model_is_looked_for(command):
    with bind(LOOPBACK, 0) as owner:
        owner.listen()
        port = owner.getsockname()[1]
        code, text = command("run", "--port", port, "--model", "./no/such/folder")
    assert code == 2
    assert f"port {port} on {LOOPBACK} is taken" in text


def test_a_status_of_another_format_is_not_misread(state):
    (state / "status.json").write_text('{"format": 2}')
    with pytest.raises(SetupError, match="format"):
        read_status(state)


@pytest.mark.network
def test_help_loads_nothing_heavy():
    heavy = "{'torch', 'transformers', 'aiohttp', 'huggingface_hub'}"
    check = (
        f"import sys, spellproof.miner.cli, spellproof.soak.cli; print({heavy} & {{*sys.modules}})"
    )
    assert subprocess.check_output([sys.executable, "-c", check], text=True) == "set()\n"


@pytest.mark.network
async def test_an_operator_sees_standing_misses_and_pay_also_after_a_crash(state, release, command):
    port = free_port()
    arguments = ["spellproof.soak", "miner", "--scripted", "--metrics-port", port]
    async with running(state, *arguments) as (_, status), dial(status.url) as peer:
        await peer.shake_hands(VALIDATOR, status.address, release.id)
        await peer.send(REPORT, Generate(1, job()))
        await peer.ended(1)
        async with aiohttp.request("GET", f"http://{LOOPBACK}:{port}/metrics") as response:
            metrics = await response.text()
        while not read_status(state).validators[0].report:  # noqa: ASYNC110
            await asyncio.sleep(0.05)
        code, text = command("status")
    assert 'spellproof_miner_output_tokens_total{validator="north"} 8.0' in metrics
    assert 'spellproof_miner_standing{standing="probation",validator="north"} 1.0' in metrics
    assert code == 0
    assert "1, with 16 slots" in text
    assert "1.500000 credits settled, 0.000025 unsettled" in text
    assert "1970-01-01 00:00:00 UTC  timeout: no token for 30 s" in text
    assert "an unknown time  overrun" in text
    assert r"300 more tokens\x1b[2J\nState    owned" in text
    code, text = command("status", "--json")
    assert (code, json.loads(text)["state"]) == (1, "stopped")
    assert json.loads(text)["validators"][0]["report"]["standing"] == "probation"


@pytest.mark.network
@pytest.mark.model
async def test_sigterm_finishes_a_real_reply_and_exits_cleanly(state, release, vocabulary):
    (pinned := state / "release.json").write_text(release.model_dump_json())
    asked = job([504, 3575, 282], max_tokens=24, logit_bias={2: -100.0})
    arguments = ["spellproof.miner", "run", "--release", pinned, "--slots", 2]
    async with running(state, *arguments) as (process, status), dial(status.url) as peer:
        grant = await peer.shake_hands(VALIDATOR, status.address, release.id)
        assert grant == Grant(2, release.context_length)
        await peer.send(Generate(1, asked))
        step = await peer.next(Step)
        process.send_signal(signal.SIGTERM)
        assert (await peer.next(Grant)).slots == 0
        work = await peer.ended(1)
        await peer.socket.receive()
        assert await process.wait() == 0
    assert step.spellings[0] == vocabulary.spellings[step.ids[0]]
    assert (len(work.ids), work.end.cause) == (24, Cause.DONE)


def test_an_engine_that_is_broken_for_good_ends_the_daemon(state, release, monkeypatch, caplog):
    def lost_context(*_):
        raise RuntimeError("CUDA error: unspecified launch failure")

    def broken_engine(*_):
        engine = engine_for(tiny_model())
        engine.runner._decoder = lost_context
        engine._failed.set()  # as after a caller's job
        return engine

    monkeypatch.setattr("spellproof.miner.torch_engine.CANARY_PAUSE_SECONDS", 0)
    monkeypatch.setattr("spellproof.miner.process.start_logging", lambda *_: None)
    with pytest.raises(SystemExit, match="1"):
        run_miner(MinerSettings(state=state, port=0), broken_engine)
    assert "broken for good: the model can no longer make a token" in caplog.text
    assert read_status(state).state == "stopped"
