"""The real model: honest work, each way to fool a plain ratio, and a broken reference."""

import math

import pytest
import torch
from msgspec.structs import replace

from scripts.benchmarks.detection import hostile
from spellproof.audit.auditor import judge
from spellproof.audit.decode import decode
from spellproof.audit.examination import Examination
from spellproof.audit.quantise import QUANTISERS
from spellproof.audit.verdict import Check, Outcome
from spellproof.protocol.job import Job
from spellproof.protocol.sampling import Sampling
from tests.audit.forge import first, logits_of, reporting

pytestmark = pytest.mark.model

END_OF_TURN = 2


@pytest.fixture(scope="module")
def served(lab):
    traffic = lab.traffic("tests")
    story = traffic.ask("Tell a long story about a lighthouse.")
    settings = {"top_p": 0.9, "top_k": 40, "repetition_penalty": 1.1, "frequency_penalty": 0.2}
    jobs = {
        "greedy": traffic.job(story, max_tokens=48, temperature=0),
        "sampled": traffic.job(story, max_tokens=24, temperature=0.8, **settings),
        "ended": traffic.job(
            traffic.ask("What is the capital of France?"), max_tokens=48, temperature=0
        ),
    }
    return dict(zip(jobs, decode(lab.auditor.reference, list(jobs.values())), strict=True))


@pytest.fixture(scope="module")
def honest(served):
    return served["greedy"]


@pytest.fixture(scope="module")
def exact(auditor, honest):
    return logits_of(auditor.reference.exact, honest)


@pytest.fixture(scope="module")
def int8(auditor, honest):
    return logits_of(auditor.reference.rounded, honest, alter=QUANTISERS["int8 weights"])


def checks(verdict):
    assert verdict.outcome is Outcome.SUSPECT
    return {finding.check for finding in verdict.findings}


def says(verdict, words):
    return any(words in finding.message for finding in verdict.findings)


def test_honest_work_passes_whole_cancelled_or_one_token_long(auditor, served):
    assert served["ended"].finish_reason == "stop"
    for transcript in (*served.values(), first(served["sampled"], 1), first(served["sampled"], 0)):
        verdict = auditor.audit(transcript, probe=True)
        assert (verdict.outcome, verdict.tokens) == (Outcome.PASS, len(transcript.token_ids))


def test_a_resumed_stream_is_replayed_with_its_positions_and_penalties(auditor, served):
    resumed = hostile.cut(served["sampled"], 10, 24)
    assert auditor.audit(resumed, probe=True).outcome is Outcome.PASS
    reseeded = replace(resumed, sampling=replace(resumed.sampling, seed=5))
    assert checks(auditor.audit(reseeded, probe=False)) == {Check.SAMPLER}


def test_a_recording_with_no_seed_is_held_to_all_but_the_draw(auditor, served):
    unseeded = replace(served["sampled"], token_logprobs=None)
    unseeded = replace(unseeded, sampling=replace(unseeded.sampling, seed=-1))
    assert auditor.audit(unseeded, probe=True).outcome is Outcome.PASS
    narrower = replace(unseeded, sampling=replace(unseeded.sampling, top_k=1))
    assert checks(auditor.audit(narrower, probe=True)) == {Check.SAMPLER}


def test_a_miner_more_precise_than_the_release_passes(auditor, honest, exact):
    flips = (exact.argmax(1) != torch.tensor(honest.token_ids)).nonzero()
    precise = first(reporting(honest, exact), int(flips[0]) if len(flips) else 48)
    verdict = auditor.audit(precise, probe=True)
    assert (verdict.outcome, verdict.ratio) == (Outcome.PASS, pytest.approx(0.9))


def test_exact_positions_do_not_hide_8_bit_weights(auditor, honest, exact, int8):
    mixed = int8.clone()
    mixed[::8] = exact[::8]
    assert says(auditor.audit(reporting(honest, mixed), probe=True), "times as far")


def test_a_false_stretch_is_not_averaged_away(auditor, honest, exact):
    noisy = exact.clone()
    noisy[-10:] += 0.25 * torch.randn(
        10, exact.shape[1], generator=torch.Generator().manual_seed(0)
    )
    assert says(auditor.audit(reporting(honest, noisy), probe=True), "times as far")


def test_one_id_listed_twenty_times_is_flagged(auditor, honest, int8):
    repeated = torch.tensor(honest.token_ids)[:, None].expand(-1, 20)
    assert says(auditor.audit(reporting(honest, int8, repeated), probe=False), "distinct")


def test_ids_with_near_identical_embeddings_are_flagged(auditor, honest, int8):
    embeddings = auditor.reference.model.get_input_embeddings().weight.float().cpu()
    twins = (embeddings - embeddings[16]).norm(dim=1).topk(19, largest=False).indices
    listed = torch.cat([torch.tensor(honest.token_ids)[:, None], twins.expand(48, -1)], dim=1)
    assert says(auditor.audit(reporting(honest, int8, listed), probe=False), "leave out")


def test_logprobs_that_are_all_shifted_alike_are_flagged(auditor, honest):
    shifted = replace(
        honest,
        token_logprobs=[each - 0.25 for each in honest.token_logprobs],
        top_logprobs=[[each - 0.25 for each in row] for row in honest.top_logprobs],
    )
    assert says(auditor.audit(shifted, probe=True), "uncentred")


def test_a_false_logprob_for_the_chosen_token_is_flagged(auditor, honest):
    flattered = replace(first(honest, 4), token_logprobs=[0.0] * 4)
    assert says(auditor.audit(flattered, probe=False), "chosen token's logprob")


@pytest.mark.parametrize("forged", [False, True])
@pytest.mark.parametrize("forced", ["word", "end", "no end"])
def test_one_forced_token_is_flagged_even_with_logprobs_to_match(auditor, served, forced, forged):
    true = served["ended"] if forced == "no end" else first(served["greedy"], 12)
    token = END_OF_TURN if forced == "end" else true.top_ids[-1][15]
    false = replace(true, token_ids=[*true.token_ids[:-1], token], finish_reason=None)
    logits = logits_of(auditor.reference.rounded, true)
    logits[range(len(logits)), true.token_ids] = logits.amax(1) + 0.01
    if forged:
        logits[-1, token] = logits[-1].max() + 0.01
    verdict = auditor.audit(reporting(false, logits), probe=False)
    [finding] = [each for each in verdict.findings if each.check is not Check.FINGERPRINT]
    assert finding.check is (Check.SAMPLER if forced == "word" else Check.STOPPING)
    assert (finding.positions, finding.expected) == ((len(logits) - 1,), true.token_ids[-1])


def test_a_forced_token_cannot_hide_behind_the_chaos_that_follows_it(lab, auditor, honest):
    short = first(honest, 8)
    tokens = [*short.token_ids[:4], 5000, *short.token_ids[5:]]
    false = replace(short, token_ids=tokens, token_logprobs=None)
    examination = Examination(auditor.reference, false)
    examination.pool()
    for floor in examination.readings.floors:
        floor.sway[-3:] = 5.0
    verdict = judge(false, examination, lab.release, lab.calibration, probe=True)
    assert verdict.tokens == 5
    assert any(f.check is Check.SAMPLER and 4 in f.positions for f in verdict.findings)


def test_false_endings_are_flagged(auditor, served):
    ended, cut = served["ended"], first(served["greedy"], 3)
    for false in (
        replace(cut, finish_reason="stop"),
        replace(cut, finish_reason="length"),
        replace(cut, sampling=replace(cut.sampling, max_tokens=2)),
        replace(ended, sampling=replace(ended.sampling, stop_token_ids=(ended.token_ids[0],))),
    ):
        assert checks(auditor.audit(false, probe=False)) == {Check.STOPPING}


def test_no_content_makes_a_verdict_void(auditor, honest):
    short = first(honest, 2)
    malformed = (
        replace(short, top_ids=short.top_ids[:1]),
        replace(short, top_logprobs=[[math.nan] * 20] * 2),
        replace(short, top_logprobs=[[-1.0] * 19] * 2),
        replace(short, token_ids=[0, 2**31]),
        replace(short, prompt_ids=[]),
        replace(short, prompt_ids=[5] * 9000),
        replace(short, sampling=replace(short.sampling, logit_bias={2**31: 1.0})),
    )
    assert {auditor.audit(each, probe=False).outcome for each in malformed} == {Outcome.SOFT_MISS}
    extreme = Sampling(max_tokens=2, temperature=1e-300, seed=1, top_p=0.5, repetition_penalty=100)
    for value in (1e300, -1e300):
        absurd = replace(
            short, sampling=extreme, token_logprobs=None, top_logprobs=[[value] * 20] * 2
        )
        assert Check.FINGERPRINT in checks(auditor.audit(absurd, probe=False))


def test_chaotic_positions_give_no_evidence(auditor, honest):
    sampling = Sampling(max_tokens=40, temperature=0, logit_bias={hostile.END_OF_TEXT: 100.0})
    job = Job(id="", prompt_ids=honest.prompt_ids, sampling=sampling)
    verdict = auditor.audit(decode(auditor.reference, [job])[0], probe=True)
    assert verdict.outcome is Outcome.PASS
    assert verdict.tokens < 40


def test_a_flag_that_a_chosen_prompt_could_explain_only_asks_for_probes(auditor, honest, int8):
    agreed = int8.clone()
    agreed[range(48), honest.token_ids] = int8.amax(1)
    subtle = reporting(honest, agreed)
    assert auditor.audit(subtle, probe=True).outcome is Outcome.SUSPECT
    verdict = auditor.audit(subtle, probe=False)
    assert (verdict.outcome, verdict.doubtful) == (Outcome.PASS, True)


@pytest.mark.parametrize("layer", ["control", "prompt"])
def test_a_callers_flag_must_stand_against_the_control_and_the_prompt(lab, honest, exact, layer):
    short, noise = first(honest, 24), torch.Generator().manual_seed(0)
    noisy = exact[:24] + 0.2 * torch.randn(24, exact.shape[1], generator=noise)
    noisy[range(24), short.token_ids] = noisy.amax(1)
    false = reporting(short, noisy)
    examination = Examination(lab.auditor.reference, false)

    def outcome():
        return judge(false, examination, lab.release, lab.calibration, probe=False).outcome

    assert outcome() is Outcome.SUSPECT
    readings = examination.readings
    if layer == "control":  # an honest decode is as far off as the miner
        readings.control.distance.shape[:] = readings.claims.distance.shape
        readings.control.distance.level[:] = readings.claims.distance.level
    else:
        readings.prompt_sway = 2.0
    assert outcome() is Outcome.PASS


def _fail(*_):
    raise RuntimeError("out of memory")


BREAKAGES = {
    "far off": lambda _module, _inputs, output: output.roll(1, -1),
    "slightly off": lambda _module, _inputs, output: output * 1.03,
    "off in float32 only": lambda _m, _i, out: out * (1.5 if out.dtype == torch.float32 else 1),
    "not a number": lambda _module, _inputs, output: output * math.nan,
    "raising": _fail,
}


@pytest.mark.parametrize("breakage", BREAKAGES)
def test_a_broken_reference_makes_verdicts_void(auditor, honest, breakage):
    with auditor.reference.model.model.norm.register_forward_hook(BREAKAGES[breakage]):
        verdict = auditor.audit(first(honest, 16), probe=True)
        assert (verdict.outcome, bool(verdict.note)) == (Outcome.VOID, True)
        assert not auditor.self_test()


def test_a_reference_that_is_wrong_only_on_long_prompts_fails_its_self_test(auditor):
    def wrong_at_length(_module, _inputs, output):
        return output * (1.1 if output.shape[1] > 512 else 1)

    with auditor.reference.model.model.norm.register_forward_hook(wrong_at_length):
        assert not auditor.self_test()
