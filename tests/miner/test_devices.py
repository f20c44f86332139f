"""What keeps the engine fast on a GPU, and going when its graphs fail."""

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from spellproof.miner.runtime import compiled, graphs
from spellproof.miner.runtime.attention import Batch, KVCache, Span
from spellproof.miner.runtime.fused import FusedDecoder
from spellproof.miner.runtime.runner import Chunk, Sequence
from tests.miner.tiny import assert_honest, collect_all, engine_for, prompt, tiny_model
from tests.miner.validator import job

JOBS = [job(prompt(9 * seed, seed), max_tokens=12, top_p=0.3 * seed) for seed in (1, 2, 3)]


def test_a_pass_reads_nothing_back_from_the_device():
    device = torch.device("meta")  # it has no values that could be read
    sequence = Sequence(job(prompt(30)), frozenset())
    spans = [Span(Chunk(sequence, start, 30), np.arange(30)) for start in (0, 29, 29)]
    logits = FusedDecoder(tiny_model().to(device))(Batch.of(spans, KVCache(30), device))
    assert logits.shape == (3, 256)


async def test_a_step_of_many_streams_makes_one_transfer_to_the_host(monkeypatch):
    engine, transfers = engine_for(tiny_model()), []
    monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: transfers.append(tensor) or tensor)
    await collect_all(engine, JOBS)
    assert len(transfers) == 12


@pytest.fixture
def recording_with(monkeypatch):
    monkeypatch.setattr(compiled, "takes", lambda tensor: False)
    monkeypatch.setattr(graphs, "_SHORTEST", 1)
    return lambda record: monkeypatch.setattr(graphs, "recorder", lambda device: record)


async def test_steps_replayed_from_a_trace_give_the_stock_models_logprobs(recording_with, caplog):
    """Like a CUDA graph, a trace keeps each operation and what Python passed it, and no Python."""
    traces, replays = [], []

    def record(step):
        traces.append(trace := make_fx(step)())
        return lambda: replays.append(trace) or trace()

    recording_with(record)
    model = tiny_model("mistral", sliding_window=20)
    jobs = [job(prompt(5 + 2 * n, n), max_tokens=20 + n) for n in range(5)]
    for asked, tokens in zip(jobs, await collect_all(engine_for(model), jobs), strict=True):
        assert_honest(model, asked, tokens)
    assert len(replays) == 23 > 2 * len(traces)
    assert not caplog.records


@pytest.mark.parametrize(
    "record", [lambda step: lambda: step() + 1, lambda step: torch.ones(2).item()]
)
async def test_a_graph_that_is_wrong_or_cannot_be_recorded_is_not_used(
    record, recording_with, caplog
):
    recording_with(record)
    model = tiny_model()
    for asked, tokens in zip(JOBS, await collect_all(engine_for(model), JOBS), strict=True):
        assert_honest(model, asked, tokens)
    assert [each.message for each in caplog.records] == [
        "a CUDA graph failed, so decoding goes on without them"
    ]


async def test_a_step_that_runs_out_of_memory_beside_graphs_is_taken_again_without_them(
    recording_with, monkeypatch
):
    def run_out(*_):
        raise torch.OutOfMemoryError

    recording_with(lambda step: step)
    monkeypatch.setattr(graphs.Graphs, "_add", run_out)
    model = tiny_model()
    for asked, tokens in zip(JOBS, await collect_all(engine_for(model), JOBS), strict=True):
        assert_honest(model, asked, tokens)
