import asyncio
import contextlib
import math
import threading
import time

import psutil
import pytest
import torch
from tokenizers import Tokenizer

from spellproof.host.weights import load_model
from spellproof.miner import torch_engine
from spellproof.miner.engine import EngineError
from spellproof.miner.runtime import projection
from spellproof.miner.runtime.stock import StockRunner
from spellproof.miner.settings import MinerSettings
from spellproof.miner.torch_engine import TorchEngine, load_for_serving
from spellproof.protocol import evidence
from spellproof.protocol.faults import SetupError
from tests.miner.tiny import (
    HONEST_RATIO,
    assert_honest,
    collect,
    collect_all,
    engine_for,
    noise_ratio,
    prompt,
    tiny_model,
)
from tests.miner.validator import job

# Two layers of keys and values, each two heads of eight float32 numbers.
TOKEN_BYTES = 2 * 2 * 2 * 8 * 4


@pytest.fixture(scope="module")
def model():
    return tiny_model()


def watch(engine) -> list[list]:
    """The chunks of each step from now on."""
    steps, forward = [], engine.runner.forward

    def watched(chunks):
        assert threading.current_thread() is not threading.main_thread()
        steps.append(chunks)
        return forward(chunks)

    engine.runner.forward = watched
    return steps


async def test_every_sampling_setting_draws_as_the_shared_rule_does(model):
    settings = [
        {"temperature": 0},
        {"temperature": 2.0, "top_k": 5},
        {"min_p": 0.2, "seed": -(2**63)},
        {"top_p": 0.5, "logit_bias": {7: 3.0}},
        {"repetition_penalty": 1.5, "presence_penalty": 1.0, "frequency_penalty": -0.5},
    ]
    jobs = [job(prompt(9, i), max_tokens=20, **each) for i, each in enumerate(settings)]
    for asked, tokens in zip(jobs, await collect_all(engine_for(model), jobs), strict=True):
        assert_honest(model, asked, tokens)


async def test_a_resumed_job_continues_as_the_first_would_have(model):
    whole = job(prompt(9), max_tokens=20, frequency_penalty=1.0)
    ids = [token.id for token in await collect(engine_for(model), whole)]
    rest = job(prompt(9), ids[:7], max_tokens=20, frequency_penalty=1.0)
    assert [token.id for token in await collect(engine_for(model), rest)] == ids[7:]


async def test_a_stop_id_is_the_last_token_sent(model):
    asked = job(logit_bias={9: 100.0}, stop_token_ids=(9,))
    assert [token.id for token in await collect(engine_for(model), asked)] == [9]


async def test_streams_share_steps_and_those_past_the_slots_wait(model):
    engine = engine_for(model, slots=3)
    steps = watch(engine)
    replies = await collect_all(engine, [job(prompt(4, seed)) for seed in range(6)])
    assert [len(reply) for reply in replies] == [8] * 6
    assert [len(step) for step in steps] == [3] * 16


async def test_a_cancel_takes_effect_within_one_step_and_frees_the_cache(model):
    engine = engine_for(model)
    room, steps = engine.runner.room, watch(engine)
    async with contextlib.aclosing(engine.generate(job(max_tokens=1000))) as tokens:
        await anext(tokens)
    await collect(engine, job(prompt(5)))
    assert sum(step[0].sequence.job.room == 1000 for step in steps) <= 2
    assert engine.runner.room == room


async def test_a_long_prompt_stalls_neither_decoding_nor_a_short_prompt(model, monkeypatch):
    monkeypatch.setitem(torch_engine.PREFILL_TOKENS, "cpu", 32)
    engine = engine_for(model)
    steps = watch(engine)
    jobs = [job(prompt(600), max_tokens=1), job(prompt(10, 1), max_tokens=10)]
    long, short = await collect_all(engine, jobs)
    assert all(len(step) == 2 for step in steps[:10])
    assert max(sum(chunk.size for chunk in step) for step in steps) <= 33
    assert_honest(model, jobs[0], long)
    assert_honest(model, jobs[1], short)


async def test_the_next_turn_of_a_conversation_runs_only_its_new_tokens(model):
    engine, first = engine_for(model), job(prompt(50))
    reply = [token.id for token in await collect(engine, first)]
    steps, second = watch(engine), job([*first.prompt_ids, *reply, 1, 2, 3])
    assert_honest(model, second, await collect(engine, second))
    assert steps[0][0].size == 4  # the reply's last token had been drawn but not run


async def test_a_cache_too_small_for_all_preempts_and_changes_no_token(model):
    engine = engine_for(model, cache_bytes=60 * TOKEN_BYTES)
    assert engine.capacity.context_length == 60
    steps = watch(engine)
    jobs = [job(prompt(10, seed % 4), max_tokens=50, seed=seed) for seed in range(6)]
    for asked, tokens in zip(jobs, await collect_all(engine, jobs), strict=True):
        assert_honest(model, asked, tokens)
    assert any(chunk.size > 1 and chunk.end > 10 for step in steps for chunk in step)
    assert engine.runner.room == 60
    with pytest.raises(EngineError, match="more than 60"):
        await collect(engine, job(max_tokens=60))


def test_a_cache_with_no_room_is_reported_at_start_up(model):
    with pytest.raises(SetupError, match=f"one token takes {TOKEN_BYTES} bytes"):
        engine_for(model, cache_bytes=1)


async def test_one_streams_nan_reaches_no_other_now_or_later():
    model = tiny_model()
    model.model.embed_tokens.weight[0] = math.nan
    engine = engine_for(model, cache_bytes=40 * TOKEN_BYTES)
    healthy = [job(prompt(3, seed), logit_bias={0: -100.0}) for seed in range(7)]
    poisoned, *replies = await collect_all(engine, [job([0] * 12, top_p=0.5), *healthy])
    assert not evidence.is_well_formed(poisoned[0].evidence, 256)
    for asked, tokens in zip(healthy, replies, strict=True):
        assert_honest(model, asked, tokens)


async def test_a_failed_step_fails_its_jobs_and_the_engine_goes_on(model):
    engine = engine_for(model)
    room, decoder = engine.runner.room, engine.runner._decoder

    def out_of_memory(batch):
        raise torch.OutOfMemoryError

    engine.runner._decoder = out_of_memory
    watching = asyncio.create_task(engine.watch(print))
    with pytest.raises(EngineError, match="OutOfMemoryError"):
        await collect(engine, job())
    engine.runner._decoder = decoder
    assert_honest(model, job(), await collect(engine, job()))
    assert engine.runner.room == room
    assert not watching.done()
    watching.cancel()


async def test_closing_the_engine_ends_its_open_jobs(model):
    engine = engine_for(model)
    reply = asyncio.create_task(collect(engine, job(max_tokens=1000)))
    await asyncio.sleep(0)
    await engine.close()
    with pytest.raises(EngineError, match="closed"):
        await reply


@pytest.mark.parametrize(("longest", "remembers"), [(1, True), (0, False)])
def test_a_model_that_misreads_its_cache_is_found_out_at_start_up(longest, remembers):
    model = tiny_model()

    def forget(_, arguments, options):
        if options["input_ids"].shape[1] > longest:
            return arguments, {"input_ids": options["input_ids"], "use_cache": True}
        return None

    model.register_forward_pre_hook(forget, with_kwargs=True)
    runner = StockRunner(model, 100)
    assert (runner.takes_chunks, runner.remembers) == (False, remembers)


@pytest.mark.timeout(20)
@pytest.mark.skipif(not torch.backends.openmp.is_available(), reason="needs OpenMP")
def test_loading_leaves_no_helper_threads_to_crowd_the_engines(model):
    threads, process = torch.get_num_threads(), psutil.Process()
    torch.set_num_threads(2)
    torch.ones(2**20).sum()
    with_helpers = {thread.id for thread in process.threads()}
    engine_for(model)
    torch.set_num_threads(threads)
    while with_helpers <= {thread.id for thread in process.threads()}:  # or the test times out
        time.sleep(0.01)


@pytest.mark.model
def test_a_cpu_without_bfloat16_computes_in_float32(checkpoint, release, monkeypatch):
    monkeypatch.setattr(torch_engine, "best_device", lambda: torch.device("cpu"))
    monkeypatch.setattr(projection, "has_fast_bfloat16", lambda: False)
    assert load_for_serving(checkpoint, release).dtype == torch.float32


@pytest.mark.model
async def test_the_real_model_stays_within_its_own_rounding(checkpoint, release, vocabulary):
    text = "<|im_start|>user\nDescribe the capital of France.<|im_end|>\n<|im_start|>assistant\n"
    ids = Tokenizer.from_file(str(checkpoint.folder / "tokenizer.json")).encode(text).ids
    asked = job(ids, max_tokens=48, temperature=0)
    tokens = await collect(TorchEngine.load(checkpoint, release, MinerSettings()), asked)
    assert b"Paris" in b"".join(token.spelling for token in tokens)
    stock = load_model(checkpoint.folder, torch.bfloat16, torch.device("cpu"))
    assert noise_ratio(stock, asked, tokens) < HONEST_RATIO
