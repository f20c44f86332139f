import asyncio

import pytest
from typer.testing import CliRunner

from spellproof.protocol.faults import SetupError
from spellproof.validator.cli import app
from spellproof.validator.store import keys, schema
from spellproof.validator.store.database import FILE_NAME, Database
from tests.validator.rig import rig, scripted


def run(command, folder, state, url=None):
    flags = [f"--state={state}", *([f"--database={url}"] if url else [])]
    result = CliRunner().invoke(app, [command, str(folder), *flags], catch_exceptions=False)
    assert result.exit_code == 0, result.output


def contents(net):
    """But for sightings, which a gateway rewrites every round."""
    return {name: set(net.rows(name)) for name in schema.metadata.tables if name != "miners"}


@pytest.mark.parametrize("target", ["sqlite", "postgresql"])
async def test_backup_of_a_running_validator_serves_again_on_either_database(
    tmp_path, database_url, target, request
):
    old, new, folder = tmp_path / "old", tmp_path / "new", tmp_path / "backups" / "first"
    async with rig(old, scripted(), database=database_url, audit_rate=1) as net:
        (old / "releases").mkdir()
        (old / "releases" / "pinned.json").write_text("{}")
        reply = await net.ask(prompt="清\0")
        net.audit_all()
        await net.text()  # its audit is still queued
        before, miner = contents(net), net.miners[0].identity
        await asyncio.to_thread(run, "backup", folder, old, database_url)
    assert not any(path.stat().st_mode & 0o077 for path in (folder, *folder.rglob("*")))

    url = request.getfixturevalue("postgres").new_database() if target == "postgresql" else None
    run("restore", folder, new, url)
    assert (new / "releases" / "pinned.json").read_text() == "{}"
    async with rig(new, start=False, database=url) as restored:
        assert contents(restored) == before
        assert restored.identity.address == net.identity.address
        assert restored.audit_all() == 1
        await restored.add_miner(scripted(), identity=miner, proven=False)
        await restored.start()
        assert await restored.text()  # new rows take numbers after the old ones
        assert restored.add_key("second") == 2
        assert (await restored.client.get(f"/v1/receipts/{reply['id']}")).status == 200


@pytest.fixture
def state(tmp_path):
    database = Database.open(tmp_path / "state")
    database.write(keys.add_key, "name", "secret", keys.Limits(), 0)
    database.close()
    (tmp_path / "state" / "identity.pem").write_text("key")
    run("backup", tmp_path / "backup", tmp_path / "state")
    return tmp_path / "state"


def test_nothing_is_overwritten(tmp_path, state):
    with pytest.raises(SetupError, match="exists already"):
        run("backup", tmp_path / "backup", state)
    with pytest.raises(SetupError, match="is not empty"):
        run("restore", tmp_path / "backup", state)
    (state / "identity.pem").write_text("another key")
    with pytest.raises(SetupError, match=r"identity\.pem differs"):
        run("restore", tmp_path / "backup", state)
    assert (state / "identity.pem").read_text() == "another key"


@pytest.mark.parametrize(("kept", "cause"), [(0, "not a backup"), (9000, "malformed")])
def test_backup_that_was_cut_short_restores_nothing(tmp_path, state, kept, cause):
    store = tmp_path / "backup" / FILE_NAME
    store.write_bytes(store.read_bytes()[:kept])
    with pytest.raises(SetupError, match=cause):
        run("restore", tmp_path / "backup", tmp_path / "new")
    assert list((tmp_path / "new").iterdir()) == []
