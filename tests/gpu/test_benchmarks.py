"""The benchmarks that are meant for a GPU run on a model that needs no download."""

import pytest

from scripts.benchmarks import _random_model, _vllm, _workload, noise
from scripts.benchmarks._workload import PROMPT_TOKENS, Workload


@pytest.fixture
def workload(tmp_path, monkeypatch):
    monkeypatch.setitem(_random_model.SHAPES, "tiny", _random_model.Shape(64, 128, 2, 4, 2, 2000))
    monkeypatch.setattr(_workload, "CACHE", tmp_path)
    monkeypatch.setattr(_workload, "RESPONSES", 8)
    return Workload("tiny")


def test_a_random_model_is_named_as_one_and_takes_the_whole_workload(workload):
    assert workload.title.startswith("tiny (randomly initialised) in bfloat16")
    assert [len(job.prompt_ids) for job in workload.jobs(32)] == [PROMPT_TOKENS] * 32
    assert Workload("tiny").release.id == workload.release.id


def test_vllms_cpu_build_is_no_peer_of_a_gpu(workload):
    with _vllm.serving("", workload) as url:
        assert url is None


def test_noise_is_measured_for_each_place_of_miner_and_reference(workload, capsys, monkeypatch):
    monkeypatch.setattr(noise, "CHEATING_REPLIES", 1)
    assert noise.compare(workload, replies=2)
    lines = capsys.readouterr().out.splitlines()
    assert sum(line.endswith("self-test passed") for line in lines) == 2
    assert sum("honest, on" in line and "2 of 2 pass" in line for line in lines) == 4
