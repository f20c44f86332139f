import asyncio
import json
import logging
import shutil

import pytest
from aiohttp import web

from spellproof.host import registry
from spellproof.host.checkpoint import Checkpoint
from spellproof.host.files import load_identity
from spellproof.host.listener import LOOPBACK, bind, serve
from spellproof.host.logs import _Formatter
from spellproof.host.registry import FileRegistry, Members, MinerEntry
from spellproof.host.settings import DEFAULT_MODEL, Settings
from spellproof.protocol.faults import SetupError

MINER = MinerEntry(name="één", address="ab" * 32, url="wss://127.0.0.1:9")


class Three(Settings):
    a: int = 0
    b: int = 0
    c: int = 0


def test_flags_beat_variables_which_beat_the_file(tmp_path, monkeypatch):
    (file := tmp_path / "s.toml").write_text("a = 1\nb = 1\nc = 1")
    monkeypatch.setenv("SPELLPROOF_B", "2")
    monkeypatch.setenv("SPELLPROOF_C", "2")
    assert Three.load(file, a=None, c="3") == Three(a=1, b=2, c=3)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"d = 1", "d: Extra inputs"),
        (b"a = 'x'", "a: Input should be a valid integer"),
        (b"a = ", "not valid TOML"),
        ("a = 1".encode("utf-16"), "save it as UTF-8"),
    ],
)
def test_bad_settings_name_the_cause(tmp_path, content, cause):
    (file := tmp_path / "s.toml").write_bytes(content)
    with pytest.raises(SetupError, match=cause):
        Three.load(file)


def test_registry_saved_on_windows_reads_the_same(tmp_path):
    file = FileRegistry(tmp_path / "r.toml")
    file.write(Members(miners=(MINER,)))
    text = file.path.read_text().replace("\n", "\r\n").replace("ab" * 32, "AB" * 32)
    file.path.write_bytes(text.encode("utf-8-sig"))
    assert file.read() == Members(miners=(MINER,))


def test_miner_listed_twice_is_refused(tmp_path):
    (path := tmp_path / "r.toml").write_text(registry.entry("miners", MINER) * 2)
    with pytest.raises(SetupError, match="listed twice"):
        FileRegistry(path).read()


async def test_registry_reloads_and_a_broken_file_drops_nobody(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(registry, "POLL_SECONDS", 0.01)
    file = FileRegistry(tmp_path / "r.toml")
    file.path.write_text("[[miners]")
    change = asyncio.ensure_future(anext(registry.changes(file, Members())))
    while "keeping the last good registry" not in caplog.text:  # noqa: ASYNC110
        await asyncio.sleep(0.01)
    assert not change.done()
    file.write(Members(miners=(MINER,)))
    assert (await change).miners == (MINER,)


def test_identity_is_private_and_lasts(tmp_path):
    state = tmp_path / "state"
    assert load_identity(state).address == load_identity(state).address
    assert [path.stat().st_mode & 0o077 for path in (state, *state.iterdir())] == [0, 0]
    (state / "identity.pem").write_text("junk")
    with pytest.raises(SetupError, match="not an unencrypted Ed25519 key"):
        load_identity(state)


async def test_taken_port_is_named():
    first = bind(LOOPBACK, 0)
    port = first.getsockname()[1]
    racing = bind(LOOPBACK, port)
    async with serve(web.Application(), first):
        with pytest.raises(SetupError, match=f"port {port} on {LOOPBACK} is taken"):
            bind(LOOPBACK, port)
        with racing, pytest.raises(SetupError, match="is taken"):
            await serve(web.Application(), racing).__aenter__()


@pytest.mark.parametrize("form", ["text", "json"])
def test_peer_s_text_stays_on_one_line_with_no_terminal_escapes(form):
    hostile = "x\n2030 info forged\x1b[2J\u202e"
    record = logging.makeLogRecord({"msg": "%s", "args": (hostile,), "peer": hostile})
    line = _Formatter("test", form).format(record)
    assert line.isprintable()
    assert "forged" in line


def test_gateway_makes_the_same_release_without_the_weights(release, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    assert Checkpoint.fetch(DEFAULT_MODEL, weights=False).release() == release
    assert list(tmp_path.rglob("tokenizer.json"))
    assert not list(tmp_path.rglob("*.safetensors"))


@pytest.fixture
def folder(checkpoint, tmp_path):
    for file in checkpoint.folder.iterdir():
        if file.suffix == ".json":
            shutil.copyfile(file, tmp_path / file.name)
        else:
            (tmp_path / file.name).symlink_to(file)
    return tmp_path


def test_copy_in_a_folder_is_the_same_release_until_a_file_changes(folder, release):
    assert Checkpoint.fetch(str(folder), weights=True).release().id == release.id
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"rope_theta": 1}))
    with pytest.raises(SetupError, match=r"config\.json of .* is not the one in release"):
        Checkpoint.of(release, str(folder), weights=True)


def test_folder_without_safetensors_is_refused(folder):
    (folder / "model.safetensors").unlink()
    with pytest.raises(SetupError, match="only safetensors"):
        Checkpoint.fetch(str(folder), weights=True).release()


def test_missing_model_is_named(tmp_path):
    with pytest.raises(SetupError, match="is not a folder, and the hub did not serve it"):
        Checkpoint.fetch(str(tmp_path / "no" / "such"), weights=False)
