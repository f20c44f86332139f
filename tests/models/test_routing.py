"""The heavy tail that a turned choice of expert gives honest noise, at its worst: one in eight."""

import copy

import pytest
import torch

from scripts.benchmarks.models.miners import Record, served
from spellproof.audit.auditor import Auditor, judge
from spellproof.audit.calibrate import calibrate
from spellproof.audit.examination import Examination
from spellproof.audit.reference import Reference
from spellproof.audit.vectors import RecordedReference, Trial
from spellproof.protocol.job import Job
from spellproof.protocol.sampling import Sampling
from spellproof.soak.cheats.weights import int4, quantised
from tests.miner.tiny import TINY_RELEASE, engine_for, prompt, tiny_model


def jobs(count, start=0):
    return [
        Job(id="", prompt_ids=prompt(8 + n % 5, n), sampling=Sampling(max_tokens=32, seed=n))
        for n in range(start, start + count)
    ]


@pytest.fixture(scope="module")
def auditor():
    model = tiny_model("mixtral", torch.bfloat16, num_local_experts=8, num_experts_per_tok=1)
    reference = Reference(model, TINY_RELEASE, "bfloat16")
    return Auditor(reference, calibrate(reference, jobs(12)))


def test_an_engine_that_turns_a_close_choice_where_the_floor_does_not_still_passes(auditor):
    reference, calibration = auditor.reference, auditor.calibration
    saved = 0
    for transcript in served(engine_for(reference.model, slots=32), jobs(100, 100), TINY_RELEASE):
        examination = Examination(reference, transcript)
        verdict = judge(transcript, examination, TINY_RELEASE, calibration, probe=True)
        assert not verdict.flagrant
        if examination.readings.rerouted:
            examination.readings.rerouted, examination.pool = None, lambda: None
            saved += judge(transcript, examination, TINY_RELEASE, calibration, probe=True).flagrant
    assert saved


def test_four_bit_weights_do_not_pass_for_turned_choices(auditor):
    engine = engine_for(quantised(copy.deepcopy(auditor.reference.model), int4))
    record = Record.of(auditor, served(engine, jobs(16, 100), TINY_RELEASE), to_strike=True)
    assert record.tokens_to_convict


def test_vectors_play_the_rerouted_pass_back(auditor):
    [job] = jobs(1, 200)
    trial = Trial.record(auditor.reference, job)
    ids, rows = [*job.prompt_ids, *trial.reply[:-1]], len(trial.reply) + 2
    played = RecordedReference(trial, TINY_RELEASE)
    real, recorded = (next(each.rerouted(ids, rows)) for each in (auditor.reference, played))
    assert played.has_experts
    kept = trial.tensors()[0]
    torch.testing.assert_close(recorded.gather(1, kept), real.gather(1, kept), atol=0.01, rtol=0)
