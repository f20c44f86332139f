"""The operator's commands, on the store that a gateway has just used."""

import csv
import io
import random
import subprocess
import sys

import pytest
from msgspec import json, structs
from typer.testing import CliRunner

from spellproof.host.files import load_identity
from spellproof.protocol.faults import SetupError
from spellproof.validator import bundle
from spellproof.validator.cli import app
from spellproof.validator.settings import ValidatorSettings
from tests.validator.rig import rig, scripted, until


@pytest.fixture
def run(tmp_path):
    def invoke(*arguments):
        result = CliRunner().invoke(
            app, [*arguments, f"--state={tmp_path}"], catch_exceptions=False
        )
        assert result.exit_code == 0, result.output
        return result.stdout

    return invoke


def table(text):
    return list(csv.DictReader(io.StringIO(text)))


async def test_key_is_created_used_listed_billed_and_revoked(tmp_path, run):
    secret = run(
        "keys", "create", '=HYPERLINK("x"), 清', "--budget=0.5", "--expires=2999-01-01"
    ).strip()
    async with rig(tmp_path, scripted()) as net:
        reply = await net.ask(key=secret)
        await net.text()
    (row,) = table(run("usage", "--key=1"))
    assert (row["reply"], row["completion_tokens"], row["cost"]) == (reply["id"], "16", "0.006500")
    assert row["name"] == '\'=HYPERLINK("x"), 清'
    assert table(run("usage", "--since=2999-01-01")) == []
    run("keys", "revoke", "1")
    listed = run("keys", "list")
    assert all(fact in listed for fact in ("revoked", "0.006500", "0.500000", "2999-01-01"))
    assert secret not in listed


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["keys", "list"], "holds no database"),
        (["keys", "create", "a", "--budget=1,5"], "a budget is a number"),
        (["keys", "create", "a", "--budget=nan"], "a budget is a number"),
        (["keys", "create", "a", "--expires=01/02/2030"], "cannot read 01/02/2030"),
        (["keys", "create", "a", "--expires=2001-01-01"], "already passed"),
        (["keys", "create", "a\x1b[2J"], "printable"),
        (["keys", "list", "--database=mysql://x"], "postgresql://"),
        (["run", "--port=70000"], "port: Input should be less"),
        (["run", "--miner-percent=100"], "miner_percent"),
    ],
)
def test_bad_input_names_its_cause(run, arguments, cause):
    with pytest.raises(SetupError, match=cause):
        run(*arguments)


@pytest.fixture
async def struck(tmp_path):
    async with rig(tmp_path, scripted(), audit_rate=1, epoch_seconds=0.1) as net:
        await net.text()
        await net.audit_until(lambda: net.rows("ledger"))
        net.auditor.cheats.add(net.miners[0].identity.address)
        await net.text()
        await net.audit_until(lambda: net.status(net.miners[0]) == "quarantined")
        await until(lambda: net.rows("miners")[0].release)


async def test_operator_sees_why_a_miner_is_quarantined_and_can_lift_it(struck, run):
    assert "quarantined" in run("miners", "list")
    explained = run("miners", "explain", "miner-0")
    assert "Strike 1" in explained
    assert "far from the reference" in explained
    first = table(run("ledger"))[0]
    assert (first["name"], first["paid"], float(first["weight"])) == ("miner-0", "0.005200", 1)
    run("miners", "lift", "miner-0")
    assert "probation" in run("miners", "list")
    with pytest.raises(SetupError, match="not quarantined"):
        run("miners", "lift", "miner-0")
    with pytest.raises(SetupError, match="no miner is called nobody"):
        run("miners", "explain", "nobody")


async def test_bundle_with_any_byte_changed_is_a_forgery(struck, run, tmp_path):
    run("strikes", "export", "miner-0", f"--out={tmp_path / 'strike.json'}")
    content, pick = (tmp_path / "strike.json").read_bytes().strip(), random.Random(0)
    assert len(bundle.authenticate(content).exhibits) >= 4
    edges = [*range(300), *range(len(content) - 200, len(content))]
    for at in [*edges, *pick.sample(range(len(content)), 300)]:
        changed = bytearray(content)
        changed[at] ^= pick.choice([1, 2, 32])
        with pytest.raises(bundle.Forgery):
            bundle.authenticate(bytes(changed))


async def test_validator_cannot_frame_a_miner_by_signing_a_changed_transcript(
    struck, run, tmp_path
):
    run("strikes", "export", "miner-0", f"--out={tmp_path / 'strike.json'}")
    framed = bundle.authenticate((tmp_path / "strike.json").read_bytes())
    framed.exhibits[1].transcript.prompt_ids[0] += 1
    signature = load_identity(tmp_path).sign(framed.signed_part()).hex()
    with pytest.raises(bundle.Forgery, match="did not sign transcript 2"):
        bundle.authenticate(json.encode(structs.replace(framed, signature=signature)))


def test_each_release_takes_its_own_settings_and_shares_the_rest(tmp_path):
    (file := tmp_path / "v.toml").write_text(
        'output_price = 5\n[[releases]]\nmodel = "a"\n[[releases]]\nmodel = "b"\noutput_price = 9'
    )
    each = ValidatorSettings.load(file, port=81).for_each_release()
    assert [(own.model, own.output_price, own.port) for own in each] == [("a", 5, 81), ("b", 9, 81)]
    with pytest.raises(SetupError, match="model belongs in one of them"):
        ValidatorSettings.load(file, model="c")


@pytest.mark.parametrize(
    ("module", "unwanted"),
    [("local", {"torch", "transformers"}), ("cli", {"torch", "sqlalchemy", "aiohttp"})],
)
def test_gateway_loads_no_torch_and_help_loads_nothing_slow(module, unwanted):
    code = f"import sys, spellproof.validator.{module}; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert not unwanted & set(loaded.stdout.split())
