"""The one-pass screen clears honest work, and nothing that the audit would flag."""

import dataclasses
import math

import pytest
from msgspec.structs import replace

from spellproof.audit import screen
from spellproof.audit.auditor import Auditor
from spellproof.audit.calibrate import calibrate
from spellproof.audit.decode import decode
from spellproof.audit.limits import SCREEN
from spellproof.audit.quantise import QUANTISERS
from spellproof.audit.reference import Passage, Reference
from spellproof.audit.screen_fit import LEAST_RESPONSES
from spellproof.audit.verdict import Outcome
from tests.audit.forge import first, logits_of, reporting
from tests.audit.test_calibration import jobs, tiny_reference


@pytest.fixture(scope="module")
def tiny():
    reference = tiny_reference()
    return Auditor(reference, calibrate(reference, jobs(LEAST_RESPONSES)))


@pytest.fixture(scope="module")
def honest(tiny):
    return decode(tiny.reference, jobs(20, start=100))


def test_most_honest_work_is_cleared_in_one_pass(tiny, honest, monkeypatch):
    passes, fine = [], Reference.fine
    monkeypatch.setattr(Reference, "fine", lambda *call: passes.append(call) or fine(*call))
    monkeypatch.setattr(Reference, "_prefill", None)
    cleared = [verdict for verdict in tiny.screen(honest) if verdict]
    assert len(cleared) >= 14
    assert {(each.outcome, each.screened, each.tokens) for each in cleared} == {
        (Outcome.PASS, True, 32)
    }
    assert len(passes) == 1


def test_each_verdict_is_its_own_transcript_s_whatever_shares_its_batch(tiny, honest):
    mixed = [first(each, 4 + 7 * (n % 5)) for n, each in enumerate(honest[:10])]
    for together, transcript in zip(tiny.screen(mixed), mixed, strict=True):
        (alone,) = tiny.screen([transcript])
        assert bool(together) == bool(alone)
        assert not alone or (together.tokens, together.prompt_key) == (
            alone.tokens,
            alone.prompt_key,
        )


def test_a_batch_is_bounded_and_mostly_no_padding():
    lengths = [100, 10, 3000, 95, 60, 100, 90]
    batches = screen._batches([Passage([0] * each, 1) for each in lengths], 300)
    assert [[lengths[at] for at in batch] for batch in batches] == [
        *([3000], [100, 100, 95], [90], [60], [10])
    ]


def test_a_transcript_longer_than_any_in_the_calibration_costs_no_pass(tiny, honest, monkeypatch):
    monkeypatch.setattr(Reference, "fine", None)
    assert tiny.screen([replace(honest[0], prompt_ids=[1] * 13)]) == [None]


def forged(name, transcript, reference):
    if name == "wrong seed":
        return replace(transcript, sampling=replace(transcript.sampling, seed=10**6))
    if name == "false ending":
        return replace(transcript, finish_reason="stop")
    if name == "malformed":
        return replace(transcript, top_ids=[])
    if name == "one logprob":
        rows = [
            [*row[:-1], row[-1] - 2 * (at == 9)] for at, row in enumerate(transcript.top_logprobs)
        ]
        return replace(transcript, top_logprobs=rows)
    return reporting(transcript, logits_of(reference.rounded, transcript, alter=QUANTISERS[name]))


@pytest.mark.parametrize(
    "name", [*QUANTISERS, "wrong seed", "false ending", "malformed", "one logprob"]
)
def test_false_work_is_left_to_the_audit(tiny, honest, name):
    false = [forged(name, each, tiny.reference) for each in honest[:8]]
    assert tiny.screen(false) == [None] * 8


def test_a_forecast_that_is_far_too_high_excuses_no_false_logprob(tiny, honest):
    fitted = tiny.calibration.screen
    wild = replace(fitted, shape=replace(fitted.shape, least=0.0, most=0.0))
    auditor = Auditor(tiny.reference, replace(tiny.calibration, screen=wild))
    assert auditor.screen([forged("one logprob", honest[0], tiny.reference)]) == [None]


def test_a_reference_that_overflows_or_fails_clears_nothing(tiny, honest):
    def fail(*_):
        raise RuntimeError("out of memory")

    norm = tiny.reference.model.model.norm
    for hook in (lambda *call: call[-1] * math.nan, fail):
        with norm.register_forward_hook(hook):
            assert tiny.screen(honest) == [None] * len(honest)


@pytest.mark.parametrize(
    ("responses", "limits"),
    [(12, SCREEN), (LEAST_RESPONSES, dataclasses.replace(SCREEN, deviations=100))],
)
def test_a_calibration_has_no_screen_if_it_is_small_or_its_screen_misses_cheats(
    responses, limits, honest, monkeypatch
):
    monkeypatch.setattr("spellproof.audit.screen_fit.SCREEN", limits)
    reference = tiny_reference()
    calibration = calibrate(reference, jobs(responses))
    assert calibration.screen is None
    assert Auditor(reference, calibration).screen(honest[:2]) == [None, None]


@pytest.mark.model
def test_the_default_model_s_screen_clears_honest_replies_and_not_int8(lab, auditor):
    traffic = lab.traffic("screen")
    honest = decode(auditor.reference, [traffic.ordinary(most=32) for _ in range(6)])
    assert sum(map(bool, auditor.screen(honest))) >= 4
    longest = max(honest, key=lambda each: len(each.token_ids))
    assert auditor.screen([forged("int8 weights", longest, auditor.reference)]) == [None]
