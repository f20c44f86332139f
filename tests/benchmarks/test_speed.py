"""The engine's and the audit's benchmarks do the work that they name. Nothing is timed."""

from unittest.mock import Mock

import pytest
import typer
from msgspec.structs import replace

from scripts.benchmarks import _vllm, _workload
from scripts.benchmarks._transformers import batching
from scripts.benchmarks._workload import PROMPT_TOKENS, Workload
from scripts.benchmarks.audit import scorers
from scripts.benchmarks.audit.__main__ import serve
from scripts.benchmarks.engine import __main__ as engine
from spellproof.host.settings import DEFAULT_MODEL
from spellproof.miner.torch_engine import load_for_serving


@pytest.fixture(scope="module")
def workload():
    return Workload(DEFAULT_MODEL)


@pytest.fixture
def short_replies(monkeypatch):
    for module in (_workload, engine):
        monkeypatch.setattr(module, "NEW_TOKENS", 4)


def test_prompts_have_the_stated_length_and_share_no_prefix(workload):
    prompts = [job.prompt_ids for job in workload.jobs(32)]
    assert {len(ids) for ids in prompts} == {PROMPT_TOKENS}
    assert len({ids[0] for ids in prompts}) == 32


def test_vllm_may_be_left_out_or_named_and_a_wrong_name_is_refused(workload, tmp_path):
    for choice, url in [("none", None), ("http://127.0.0.1:1/v1/", "http://127.0.0.1:1")]:
        with _vllm.serving(choice, workload) as found:
            assert found == url
    with (
        pytest.raises(typer.BadParameter, match="bin/vllm"),
        _vllm.serving(str(tmp_path), workload),
    ):
        pass


@pytest.mark.model
def test_the_engine_benchmark_prints_a_row_for_each_engine(workload, short_replies, capsys):
    engine.compare(workload, None, generate=True, streams=[2], rounds=1)
    _, ours, stock, continuous = (line.split() for line in capsys.readouterr().out.splitlines())
    assert (ours[:2], ours[-1], stock[:2]) == (["spellproof", "2"], "1.00", ["generate", "2"])
    assert continuous[:2] == ["continuous", "2"]


@pytest.mark.model
def test_a_peer_that_fails_is_not_timed(workload):
    model = load_for_serving(workload.checkpoint, workload.release)
    with batching(model, slots=2) as run:
        assert run([[1, 2, 3], [4, 5]], 1) == 2
        model.forward = Mock(side_effect=RuntimeError("out of memory"))
        with pytest.raises(RuntimeError, match="continuous batching failed"):
            run([[6, 7]], 1)


@pytest.mark.model
async def test_the_audit_benchmark_times_only_transcripts_that_pass(workload, short_replies):
    (honest,), _ = await serve(workload, workload.engine(1), streams=1, wanted=1)
    with scorers.auditing(workload, workers=1, threads=1, screening=False) as score:
        assert score([honest]) == 1
        with pytest.raises(RuntimeError, match="did not pass"):
            score([replace(honest, top_ids=[])])
