import itertools
from functools import reduce

import msgspec

from spellproof.audit.verdict import Outcome, Verdict
from spellproof.protocol.faults import MissReason
from spellproof.validator.policy import scrutiny
from spellproof.validator.policy.standing import (
    FIRST_QUARANTINE_SECONDS,
    PROBATION_TOKENS,
    WATCH_JOBS,
    Judged,
    Lifted,
    Missed,
    Standing,
)

KEYS = map(str, itertools.count())


def judged(outcome, at=0.0, probe=True, **fields):
    verdict = Verdict(outcome=outcome, tokens=64, prompt_key=next(KEYS))
    return Judged(**{"at": at, "started_at": at, "verdict": verdict, "probe": probe} | fields)


def passes(count, **fields):
    return [judged(Outcome.PASS, **fields) for _ in range(count)]


def flags(count, **fields):
    return [judged(Outcome.SUSPECT, **fields) for _ in range(count)]


def misses(count, every=10):
    return [Missed(at=every * n, reason=MissReason.TIMEOUT) for n in range(count)]


def fold(*events, start=None):
    return reduce(Standing.after, itertools.chain(*events), start or Standing())


def rate(standing, backlog=0):
    return scrutiny.audit_rate(standing, proven_rate=0.05, backlog=backlog)


READY = fold(passes(4))
PROVEN = fold(passes(300))


def test_only_clean_passed_probes_end_probation():
    assert (fold(passes(3)).status(0), READY.status(0)) == ("probation", "ready")
    assert fold(passes(9, probe=False), passes(9, clean=False)).owed_tokens == PROBATION_TOKENS


def test_flag_or_miss_on_probation_starts_it_again():
    assert fold(passes(3), flags(1)).owed_tokens == PROBATION_TOKENS
    assert fold(passes(3), misses(1)).owed_tokens == PROBATION_TOKENS


def test_void_changes_nothing():
    assert fold([judged(Outcome.VOID)] * 50, start=READY) == READY


def test_one_flag_leaves_a_miner_serving_and_paid_but_fully_audited_and_probed():
    flagged = fold(flags(1), start=PROVEN)
    assert (flagged.status(0), flagged.withholds, rate(flagged)) == ("ready", False, 1)
    assert scrutiny.probes_wanted(flagged, 0) == 4
    assert rate(fold(passes(WATCH_JOBS - 1), start=flagged)) == 1
    assert rate(fold(passes(WATCH_JOBS), start=flagged)) == 0.05


def test_flags_too_rare_to_convict_still_go_unpaid():
    steady = fold(*[flags(1) + passes(99) for _ in range(5)], flags(1), start=PROVEN)
    assert (steady.status(0), steady.withholds) == ("ready", True)


def test_honest_past_earns_no_credit():
    def flags_to_strike(start):
        return next(n for n in range(99) if fold(flags(n), start=start).strikes)

    assert flags_to_strike(PROVEN) == flags_to_strike(Standing()) > 1


def test_one_incident_is_one_strike_even_after_a_lift():
    struck = fold(flags(50), start=READY)
    assert (struck.strikes, struck.status(1)) == (1, "quarantined")
    lifted = fold([Lifted(at=5)], flags(50, at=6, started_at=0), start=struck)
    assert (lifted.strikes, lifted.status(6), lifted.forfeits_until) == (1, "probation", 5)


def test_each_quarantine_is_longer_and_ends_in_probation():
    first = fold(flags(9), start=READY)
    back = first.quarantined_until
    assert (back, first.status(back)) == (FIRST_QUARANTINE_SECONDS, "probation")
    assert fold(flags(9, at=back), start=first).quarantined_until - back == 4 * back


def test_pardon_takes_back_the_strike_and_the_forfeit():
    pardoned = fold(flags(9), [Lifted(at=5, pardon=True)], start=READY)
    assert (pardoned.strikes, pardoned.forfeits_until) == (0, 0)


def test_soft_misses_lower_traffic_then_bring_probation_and_never_strike():
    assert fold(misses(1), start=READY).reliability == 0.5
    assert fold(misses(4), start=READY).status(0) == "ready"
    worst = fold(misses(1000), start=READY)
    assert (worst.status(0), worst.strikes) == ("probation", 0)
    assert fold(passes(50), start=worst).reliability > 0.9


def test_streams_lost_with_one_link_are_one_incident():
    assert fold(misses(64, every=0.01), start=READY).miss_score == 1


def test_audit_rate_falls_with_a_record_and_thins_only_routine_work_when_behind():
    assert rate(Standing()) == 1 > rate(READY) > rate(PROVEN) == 0.05
    assert rate(PROVEN, backlog=400) == 0.025
    assert rate(PROVEN, backlog=10**9) == 0.05 * scrutiny.THINNEST_SAMPLE
    assert rate(fold(flags(1), start=PROVEN), backlog=10**9) == 1


def test_standing_survives_the_store():
    standing = fold(flags(2), misses(2), passes(1, probe=False), start=READY)
    assert msgspec.json.decode(msgspec.json.encode(standing), type=Standing) == standing


def test_a_doubt_brings_a_short_probe_then_a_full_one_and_suspends_the_screen():
    doubt = judged(Outcome.PASS, probe=False, verdict=Verdict(outcome=Outcome.PASS, doubtful=True))
    steps = [fold(passes(4), *events) for events in ([], [[doubt]], [[doubt], passes(1)])]
    steps += [fold(passes(count), start=steps[-1]) for count in (1, 8)]
    assert [scrutiny.probes_wanted(each, 100.0) for each in steps] == [0, 1, 1, 0, 0]
    assert [each.suspicion.subtle for each in steps] == [False, False, True, True, False]
    assert [scrutiny.is_screened(each) for each in steps] == [True, False, False, True, True]
