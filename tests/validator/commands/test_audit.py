import gzip
import json
import shutil
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from spellproof.audit.calibration import read_calibration
from spellproof.audit.reference import Reference
from spellproof.host.checkpoint import read_release
from spellproof.protocol.faults import SetupError
from spellproof.validator.cli import app
from tests.miner.tiny import tiny_model

pytestmark = pytest.mark.model

RECORDINGS = Path(__file__).parents[2] / "data" / "transcripts"


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def recording(name, tmp_path, *, lines, tokens, change=lambda transcript: None):
    with gzip.open(RECORDINGS / f"{name}.jsonl.gz") as file:
        transcripts = [json.loads(line) for line in file][:lines]
    for transcript in transcripts:
        for rows in ("token_ids", "top_ids", "top_logprobs"):
            transcript[rows] = transcript[rows][:tokens]
        del transcript["finish_reason"]
    change(transcripts[-1])
    (path := tmp_path / "work.jsonl").write_text("\n".join(map(json.dumps, transcripts)))
    return path


def test_a_cheat_is_convicted_with_one_json_line_for_each_transcript(tmp_path):
    result = run("audit", recording("cheat-llamacpp-q4", tmp_path, lines=4, tokens=12), "--json")
    *lines, last = map(json.loads, result.stdout.splitlines())
    assert [line["verdict"] for line in lines] == ["suspect"] * 4
    assert (result.exit_code, last["convicted"], last["tokens_to_convict"]) == (1, True, 36)


def test_a_person_is_told_the_check_the_position_and_what_was_expected(tmp_path):
    def end_early(transcript):
        transcript["token_ids"][-1] = 2

    path = recording("honest-vllm-bf16", tmp_path, lines=2, tokens=6, change=end_early)
    result = run("audit", path)
    assert result.exit_code == 0
    assert "line 1: pass" in result.stdout
    assert "stopping: at position 5, the miner ended its turn" in result.stdout
    assert "written '<|im_end|>', expected '" in result.stdout
    assert "Not convicted" in result.stdout
    assert "Auditing" in result.stderr


def test_a_bad_line_is_reported_before_the_model_loads(tmp_path, monkeypatch):
    monkeypatch.delattr(Reference, "load")
    path = recording("honest-vllm-bf16", tmp_path, lines=2, tokens=6, change=dict.clear)
    with pytest.raises(SetupError, match=r"line 2: .*prompt_ids"):
        run("audit", path)


def test_one_command_makes_a_release_and_its_calibration_from_a_folder(checkpoint, tmp_path):
    folder, out = tmp_path / "model", tmp_path / "out"
    tiny_model(dtype=torch.bfloat16, vocab_size=49152).save_pretrained(folder)
    shutil.copy(checkpoint.folder / "tokenizer.json", folder)
    result = run("release", folder, "--out", out, "--dtype", "float32", "--responses", 8)
    release = read_release(out / "release.json")
    calibration = read_calibration(out / "calibration.json")
    assert (release.dtype, calibration.floor_dtype) == ("float32", "float16")
    assert calibration.release == release.id
    assert "int8 weights: told apart" in result.stdout
    with pytest.raises(SetupError, match="HARDWARE=FILE"):
        run("calibrate", out / "release.json", "--recorded", "work.jsonl")
