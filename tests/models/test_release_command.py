import typer
from typer.testing import CliRunner

from spellproof.audit.calibration import read_calibration
from spellproof.host.checkpoint import read_release
from spellproof.validator.commands.release import release
from tests.models.built import save, wrapper


def test_release_pins_what_is_declared_and_prints_what_an_audit_needs(tmp_path):
    save(wrapper(), tmp_path / "model")
    app = typer.Typer()
    app.command()(release)
    declared = ["--kv-cache=fp8", "--context-length=128", "--responses=8"]
    result = CliRunner().invoke(app, [str(tmp_path / "model"), f"--out={tmp_path}", *declared])
    assert result.exit_code == 0, result.exception
    pinned = read_release(tmp_path / "release.json")
    assert (pinned.quantisation.kv_cache, pinned.context_length) == ("fp8", 128)
    assert read_calibration(tmp_path / "calibration.json").release == pinned.id
    assert "in bfloat16 with fp8 KV cache." in result.stdout
    assert result.stdout.splitlines()[-1].split()[:2] == ["128", "tokens:"]
