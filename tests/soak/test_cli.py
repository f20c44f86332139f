import json
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from typer.testing import CliRunner

from spellproof.protocol.faults import SetupError
from spellproof.soak.cli import app
from spellproof.soak.records import Ended
from tests.soak.story import begin, miss


def invoke(*arguments):
    return CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False)


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--duration 0", "duration: Input should be greater than 0"),
        ("--cheats int3", "no cheat named int3"),
        ("--cheats int4@soon", "NAME or NAME@SECONDS"),
        ("--cheats int4@90", "after the soak's end"),
        ("--faults flood", "no fault named flood"),
        ("--traffic poems", "no traffic named poems"),
        ("--traffic own", "--prompts FILE"),
        ("--prompts missing.txt", "cannot read missing.txt"),
        ("--honest 0", "no honest miner"),
        ("--miner-flags '", "No closing quotation"),
        ("--url localhost", "starts with http"),
        ("--url http://validator.invalid", "needs its key"),
        ("--url http://validator.invalid --api-key k --faults all", "setting: faults: only for"),
    ],
)
def test_bad_input_is_refused_before_anything_starts(tmp_path, flags, complaint):
    with pytest.raises(SetupError, match=complaint):
        invoke("run", "--out", tmp_path / "out", *flags.split())
    assert not (tmp_path / "out").exists()


def test_an_earlier_soak_is_never_overwritten(tmp_path):
    begin(tmp_path)
    with pytest.raises(SetupError, match="already holds a soak"):
        invoke("run", "--out", tmp_path, "--cheats", "none")


def test_report_and_compare_work_from_the_records_alone(tmp_path):
    begin(tmp_path / "a").add(Ended(at=700, how="completed"))
    miss(begin(tmp_path / "b"), 150, "honest-1", "timeout")
    assert [invoke("report", tmp_path / name).exit_code for name in "ab"] == [0, 1]
    assert json.loads((tmp_path / "b/summary.json").read_text())["soft_misses"] == {"timeout": 1}
    assert "soft misses timeout" in invoke("compare", tmp_path / "a", tmp_path / "b").output
    with pytest.raises(SetupError, match="holds no soak"):
        invoke("report", tmp_path)


@pytest.mark.model
@pytest.mark.network
@pytest.mark.timeout(600)
def test_a_minute_of_real_miners_faults_and_a_late_cheat_passes(tmp_path):
    flags = "--duration 60 --cheats int4@5 --faults cut-link,kill-miner,restart-validator "
    flags += "--fault-seconds 2 --longest-prompt 400 --longest-reply 32 --backlog-limit 8"
    command = [sys.executable, "-m", "spellproof.soak", "run", "--out", tmp_path, *flags.split()]
    command += ["--chat-template", Path(__file__).parents[2] / "docs/examples/hermes.jinja"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr

    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["miners"]["cheat-1"]["caught"] == "convicted"
    assert summary["faults"]
    assert summary["soft_misses"].keys() <= {"link_lost"}
    assert summary["checked"] >= summary["endings"]["answered"] >= 5
    commands = (" ".join(each.info["cmdline"] or ()) for each in psutil.process_iter(["cmdline"]))
    assert [each for each in commands if str(tmp_path) in each] == []
