import itertools
import random

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from spellproof.audit.sequential import (
    HONEST_FLAG_RATE,
    HONEST_FLAGRANT_RATE,
    HYPOTHESES,
    Evidence,
    Suspicion,
)
from spellproof.audit.verdict import Outcome, Verdict

PASS = Verdict(outcome=Outcome.PASS)
FLAG = Verdict(outcome=Outcome.SUSPECT)
FLAGRANT = Verdict(outcome=Outcome.SUSPECT, flagrant=True)


def fold(verdicts, start=None, *, probe=True):
    suspicion = start or Suspicion()
    for verdict in verdicts:
        suspicion = suspicion.after(verdict, probe=probe)
    return suspicion


def keyed(verdict, key):
    return msgspec.structs.replace(verdict, prompt_key=str(key))


@pytest.mark.parametrize(("flag", "needed"), [(FLAG, 4), (FLAGRANT, 3)])
@pytest.mark.parametrize("probe", [True, False])
def test_a_strike_takes_four_flags_or_three_flagrant_ones(flag, needed, probe):
    assert not fold([flag] * (needed - 1), probe=probe).convicted
    assert fold([flag] * needed, probe=probe).convicted


def test_an_honest_past_earns_no_credit():
    assert fold([PASS] * 10_000) == Suspicion()


def test_a_lone_flag_raises_the_audit_rate_and_then_fades():
    flagged = fold([FLAG])
    assert flagged.raised
    assert fold([PASS] * 30, flagged) == Suspicion()


def test_passing_probes_do_not_excuse_cheating_on_callers():
    suspicion = Suspicion()
    for _ in range(3):
        suspicion = fold([PASS] * 1000, suspicion.after(FLAGRANT, probe=False), probe=True)
    assert suspicion.convicted


def test_probes_lengthen_once_a_short_one_fails_to_confirm_a_doubt():
    doubted = fold([Verdict(outcome=Outcome.PASS, doubtful=True)], probe=False)
    assert not doubted.raised
    assert not fold([FLAG] * 3, doubted).subtle
    assert fold([PASS], doubted).subtle
    assert fold([PASS] * 9, doubted) == Suspicion()


def test_repeats_of_a_prompt_count_once_however_they_are_spaced():
    rounds = (
        [keyed(FLAGRANT, "trap"), *(keyed(PASS, (n, i)) for i in range(50))] for n in range(99)
    )
    suspicion, once = Suspicion(), fold([FLAGRANT]).progress
    for verdict in itertools.chain.from_iterable(rounds):
        suspicion = suspicion.after(verdict, probe=False)
        assert suspicion.progress <= once


def test_retrying_prompts_until_each_is_flagged_brings_no_strike():
    suspicion = Suspicion()
    for prompt in range(10):
        tries = [keyed(PASS, prompt)] * 999 + [keyed(FLAGRANT, prompt)]
        suspicion = fold(tries, suspicion, probe=False)
        assert not suspicion.convicted


@pytest.mark.parametrize("outcome", [Outcome.VOID, Outcome.SOFT_MISS])
def test_voids_and_soft_misses_count_neither_way(outcome):
    flagged = fold([FLAG])
    assert fold([Verdict(outcome=outcome)] * 100, flagged) == flagged


@given(
    odds=st.tuples(*[st.floats(1, 1e6)] * len(HYPOTHESES)),
    flagged=st.floats(0, HONEST_FLAG_RATE),
    flagrant=st.floats(0, HONEST_FLAGRANT_RATE),
)
def test_an_honest_response_adds_at_most_one_to_the_expected_evidence(odds, flagged, flagrant):
    """The step on which the bound of one false strike in a million rests."""
    before, flagrant = Evidence(odds), min(flagrant, flagged)
    chances = ((PASS, 1 - flagged), (FLAG, flagged - flagrant), (FLAGRANT, flagrant))
    expected = sum(chance * before.after(verdict).excess for verdict, chance in chances)
    assert expected <= before.excess + 1


def test_a_miner_flagged_as_often_as_is_assumed_goes_unstruck():
    weights = [1 - HONEST_FLAG_RATE, HONEST_FLAG_RATE - HONEST_FLAGRANT_RATE, HONEST_FLAGRANT_RATE]
    suspicion = Suspicion()
    for verdict in random.Random(0).choices([PASS, FLAG, FLAGRANT], weights, k=50_000):
        suspicion = suspicion.after(verdict, probe=True)
        assert not suspicion.convicted


def test_the_state_stays_small_and_survives_json():
    verdicts = (keyed(FLAGRANT if n % 2 else PASS, f"{n:016}") for n in range(5000))
    suspicion = fold(verdicts)
    stored = msgspec.json.encode(suspicion)
    assert len(stored) < 2000
    assert msgspec.json.decode(stored, type=Suspicion) == suspicion
