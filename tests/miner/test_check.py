"""`check`, on a real vLLM server's recorded answers and on engines that are known to differ."""

import asyncio
import copy
import json
import subprocess
import sys

import pytest
import torch
from msgspec.structs import replace

from spellproof.audit.calibrate import calibrate
from spellproof.audit.examination import Examination
from spellproof.audit.reference import Reference
from spellproof.audit.vectors import RecordedReference, Trial, read_vectors, shipped_vectors
from spellproof.host.listener import free_port
from spellproof.miner.check.command import check_server, render_fitness
from spellproof.miner.check.diagnosis import compare_tokens, diagnose
from spellproof.miner.check.masks import compare_masks
from spellproof.miner.check.rehearsal import LONG_PROMPT, rehearse
from spellproof.miner.check.standard import Standard
from spellproof.miner.fitness import Stage, quick_check
from spellproof.miner.settings import MinerSettings
from spellproof.miner.vllm.server import Server
from spellproof.protocol.faults import SetupError
from spellproof.protocol.transcript import Transcript
from spellproof.soak.cheats.weights import int4, quantised
from tests.miner.recorded import exchanges, playing
from tests.miner.tiny import TINY_RELEASE, collect, engine_for, prompt, tiny_model
from tests.miner.validator import job

SAME_TOKENS = Stage("tokens", True, "")


@pytest.fixture
def check(checkpoint, release, tmp_path):
    async def check(recording):
        async with playing(recording) as url:
            return await check_server(url, Standard(checkpoint, release, None, tmp_path), 4096)

    return check


async def test_a_real_server_with_its_own_sampler_passes_for_greedy_requests(check):
    fitness = await check(exchanges("honest"))
    _, logprobs, draws, _ = fitness.stages
    assert fitness.constrains
    assert (fitness.passes, fitness.seeded, fitness.warnings) == (True, False, ())
    assert "prompts of 15 to 2200 ids" in logprobs.detail
    assert draws.cause.startswith("another sampler")
    assert render_fitness(fitness).endswith("It would pass, on greedy requests only.")


@pytest.mark.parametrize(("which", "cause"), [(-2, "backend guidance"), (-1, "--reasoning-parser")])
async def test_a_server_that_leaves_a_reply_unmasked_is_offered_no_grammar(
    checkpoint, release, vocabulary, which, cause
):
    recording = exchanges("honest")
    free = next(each for each in recording if each["path"] == "/v1/completions")
    recording[which]["response"] = free["response"].replace('"prompt_token_ids"', '"other"')
    async with playing(recording) as url:
        server = Server(url, release, vocabulary)
        masks = await compare_masks(server.generate, checkpoint, release)
        await server.close()
    assert "where the grammar bars it" in masks.detail
    assert (masks.agrees, cause in masks.cause) == (False, True)


@pytest.mark.parametrize(
    ("name", "cause"), [("fp8-kv", "an FP8 KV cache"), ("processed", "processed logprobs")]
)
async def test_a_real_server_with_a_wrong_flag_fails_and_the_flag_is_named(check, name, cause):
    fitness = await check(exchanges(name))
    assert not fitness.passes
    assert fitness.stages[-1].cause.startswith(cause)


async def test_an_fp8_cache_fails_on_its_logprobs_alone(check):
    fitness = await check([each for each in exchanges("fp8-kv") if each["path"] != "/metrics"])
    assert not fitness.passes
    assert "an FP8 KV cache" in fitness.stages[-1].cause


async def test_a_server_that_is_not_there_fails(checkpoint, release, tmp_path):
    standard = Standard(checkpoint, release, None, tmp_path)
    fitness = await check_server(f"http://127.0.0.1:{free_port()}", standard, 4096)
    assert (fitness.passes, "cannot connect" in fitness.summary) == (False, True)


@pytest.mark.network
async def test_a_daemon_hears_the_quick_check_and_loads_no_torch(release, tmp_path):
    (pinned := tmp_path / "release.json").write_text(release.model_dump_json())
    async with playing(exchanges("honest")) as url:
        fitness = await quick_check(MinerSettings(state=tmp_path, release=pinned), url)
    assert fitness.summary == "would pass, on greedy requests only"
    assert "prompts of 15 to 700 ids" in fitness.stages[1].detail
    daemon = "import sys, spellproof.miner.process, spellproof.miner.vllm.engine"
    command = [sys.executable, "-c", f"{daemon}; sys.exit('torch' in sys.modules)"]
    assert await asyncio.to_thread(subprocess.call, command) == 0


def test_the_first_differing_token_is_named():
    stage = compare_tokens({"a": [1], "Hello": [7, 9707]}, {"a": [1], "Hello": [7, 32713, 654]})
    assert stage.detail == "token 1 of 'Hello' is 32713, and the release's is 9707"


def test_vectors_of_another_release_or_cut_short_are_refused(release, tmp_path):
    with pytest.raises(SetupError, match="is for release"):
        read_vectors(shipped_vectors(release), TINY_RELEASE)
    content = json.loads(shipped_vectors(release).read_text())
    content["trials"][0]["reply"].pop()
    (path := tmp_path / "vectors.json").write_text(json.dumps(content))
    with pytest.raises(SetupError, match="does not hold reference vectors"):
        read_vectors(path, release)


class Tiny:
    """A tiny release, with its calibration and its vectors."""

    def __init__(self) -> None:
        self.model = tiny_model(dtype=torch.bfloat16)
        self.reference = Reference(copy.deepcopy(self.model), TINY_RELEASE, "bfloat16")
        lengths = [12, 13, 14, 15, 16, LONG_PROMPT, LONG_PROMPT + 1]
        jobs = [job(prompt(n, n), max_tokens=16, temperature=0) for n in lengths]
        jobs += [job(prompt(20, n), max_tokens=16, top_k=40, seed=n) for n in range(3)]
        self.calibration = calibrate(self.reference, jobs)
        self.trials = [Trial.record(self.reference, each) for each in jobs]

    async def check(self, generate):
        results = await rehearse(generate, self.trials, TINY_RELEASE, self.calibration)
        return diagnose(SAME_TOKENS, results, "auto")


@pytest.fixture(scope="module")
def tiny():
    return Tiny()


async def test_vectors_give_the_readings_of_the_model_itself_through_the_first_difference(tiny):
    trial = tiny.trials[-1]
    tokens = await collect(engine_for(tiny.model), trial.job)
    ids = [*trial.reply[:5], tokens[5].id + 1, *trial.reply[6:]]
    assert ([token.id for token in tokens[:6]], trial.shared_with(ids)) == (trial.reply[:6], 6)
    packed = b"".join(token.evidence for token in tokens[:6])
    transcript = Transcript.of(trial.job, [*ids[:5], trial.reply[5]], packed, TINY_RELEASE)
    played = Examination(RecordedReference(trial, TINY_RELEASE), transcript).readings
    real = Examination(tiny.reference, transcript).readings
    assert played.claims.distance.level == pytest.approx(real.claims.distance.level, abs=1e-4)
    assert played.claims.lead == pytest.approx(real.claims.lead, abs=1e-4)
    assert played.floors[0].sway == pytest.approx(real.floors[0].sway, rel=0.5)


async def test_an_engine_that_draws_by_the_shared_rule_is_offered_every_request(tiny):
    fitness = await tiny.check(engine_for(tiny.model).generate)
    assert (fitness.passes, fitness.seeded, fitness.summary) == (True, True, "would pass")


async def test_an_engine_that_ignores_top_k_is_offered_greedy_requests_only(tiny):
    generate = engine_for(tiny.model).generate
    fitness = await tiny.check(
        lambda j: generate(replace(j, sampling=replace(j.sampling, top_k=0)))
    )
    assert (fitness.passes, fitness.seeded) == (True, False)


async def test_quantised_weights_fail(tiny):
    fitness = await tiny.check(engine_for(quantised(copy.deepcopy(tiny.model), int4)).generate)
    assert not fitness.passes
    assert fitness.stages[-1].cause.startswith("quantised weights")


async def test_an_engine_that_misreads_only_long_prompts_fails(tiny):
    generate = engine_for(tiny.model).generate
    fitness = await tiny.check(lambda j: generate(replace(j, prompt_ids=j.prompt_ids[-64:])))
    assert not fitness.passes
    assert "only long prompts differ" in fitness.stages[-1].cause
