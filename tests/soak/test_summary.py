import pytest

from spellproof.protocol.faults import SetupError
from spellproof.soak.compare import compare
from spellproof.soak.records import (
    MISSES,
    RECORDS,
    Asked,
    Became,
    Crashed,
    Ended,
    Injected,
    Recovered,
    Sample,
    Turned,
    read,
)
from spellproof.soak.summary import Spread, summarise
from spellproof.soak.tally import Tally
from tests.soak.story import begin, miss


def concluded(journal, *records, how="completed"):
    for record in (*records, Ended(at=700, how=how)):
        journal.add(record)
    return summarise(journal.tally)


@pytest.mark.parametrize(
    ("fault", "at", "miner", "reason", "cause"),
    [
        ("kill-miner", 205, "honest-1", "link_lost", "fault"),
        ("freeze-miner", 205, "honest-1", "timeout", "fault"),
        ("kill-miner", 199, "honest-1", "link_lost", "unexplained"),
        ("kill-miner", 211, "honest-1", "link_lost", "unexplained"),
        ("kill-miner", 205, "honest-2", "link_lost", "unexplained"),
        ("freeze-miner", 205, "honest-1", "misspelled", "unexplained"),
        ("restart-miner", 205, "honest-1", "link_lost", "unexplained"),
        ("kill-validator", 205, "honest-1", "link_lost", "unexplained"),
        ("kill-miner", 205, "cheat-1", "misspelled", "unexplained"),
        ("kill-miner", 305, "cheat-1", "misspelled", "cheat"),
    ],
)
def test_a_fault_explains_only_its_own_miners_misses_of_its_own_kind_while_it_lasts(
    tmp_path, fault, at, miner, reason, cause
):
    journal = begin(tmp_path)
    journal.add(Injected(at=200, fault=fault, target="honest-1"))
    journal.add(Recovered(at=210))
    journal.add(Turned(at=300, miner="cheat-1"))
    miss(journal, at, miner, reason)
    [written] = read(tmp_path, MISSES)
    assert (written.cause, written.fault) == (cause, fault if cause == "fault" else None)


@pytest.mark.parametrize(
    ("fault", "code", "began", "explained"),
    [
        ("kill-validator", "connection_failed", 195, True),
        ("kill-validator", "connection_failed", 211, False),
        ("kill-validator", "server_error", 195, False),
        ("kill-miner", "miners_unavailable", 195, True),
        ("kill-miner", "stream_cut_short", 195, False),
        ("stop-audit", "miners_unavailable", 195, False),
    ],
)
def test_a_fault_explains_only_the_errors_that_it_can_cause(
    tmp_path, fault, code, began, explained
):
    journal = begin(tmp_path)
    journal.add(Injected(at=200, fault=fault, target="any"))
    journal.add(Recovered(at=210))
    assert journal.fault_behind(code, began, began + 10) == (fault if explained else None)


@pytest.mark.parametrize(("misses", "status"), [(0, 0), (2, 0), (3, 1)])
def test_unexplained_misses_fail_a_soak_only_above_the_limit(tmp_path, misses, status):
    journal = begin(tmp_path, requests=10, miss_limit=0.2)
    for _ in range(misses):
        miss(journal, 150, "honest-1", "timeout")
    assert concluded(journal).status == status


TURNED = Turned(at=200, miner="cheat-1")


@pytest.mark.parametrize(
    ("records", "failure"),
    [
        ([Became(at=150, miner="honest-1", status="quarantined")], "honest-1 was struck"),
        ([Became(at=150, miner="cheat-1", status="quarantined"), TURNED], "cheat-1 was struck"),
        ([TURNED], "cheat-1 cheats (int4) and was not convicted"),
        ([TURNED, Became(at=250, miner="cheat-1", status="probation")], "was not convicted"),
        ([Crashed(at=150, process="audit", status=-9, last_line="")], "audit ended by itself"),
        (
            [Injected(at=150, fault="cut-link", target="a"), Recovered(at=600, fully=False)],
            "did not recover from cut-link",
        ),
        (
            [Asked(at=150, visit=0, kind="chat", reply=None, ending="failed", error="x: y")],
            "unexplained failed requests: 1",
        ),
        ([Sample(at=150, memory={}, backlog=9, void_note="broken", standings={})], "void: broken"),
    ],
)
def test_each_kind_of_finding_fails_the_soak_and_is_named(tmp_path, records, failure):
    summary = concluded(begin(tmp_path), *records)
    assert summary.status == 1
    assert failure in summary.failures[0]


def test_a_soak_that_checked_nothing_does_not_pass(tmp_path):
    assert concluded(begin(tmp_path, requests=0)).failures == ["no reply was answered and checked"]


def test_a_convicted_cheat_passes_and_its_time_is_counted_from_its_turn(tmp_path):
    struck = Became(at=230, miner="cheat-1", status="quarantined")
    summary = concluded(begin(tmp_path), TURNED, struck)
    assert summary.passed
    assert summary.miners["cheat-1"].seconds_to_catch == 30
    assert summary.reply_seconds == Spread(5.5, 9.1, 9.91, 10)
    assert summary.tokens_per_second == 20


def test_false_bytes_are_caught_once_the_miner_has_lost_its_callers(tmp_path):
    journal = begin(tmp_path)
    journal.add(TURNED)
    miss(journal, 210, "cheat-1", "misspelled")
    assert summarise(journal.tally).cheats_not_convicted == 1
    summary = concluded(journal, Became(at=220, miner="cheat-1", status="probation"))
    assert (summary.passed, summary.miners["cheat-1"].caught) == (True, "shut_out")


def test_memory_growth_ignores_warming_up_and_shows_a_leak(tmp_path):
    samples = []
    for n in range(30):
        memory = {"warm": (1, min(n, 9) * 2**20), "leaky": (2 if n < 3 else 3, n * 2**20)}
        samples.append(Sample(at=100 + n, memory=memory, backlog=0, void_note=None, standings={}))
    memory = concluded(begin(tmp_path), *samples).memory
    assert (memory["warm"].growth_mib, memory["leaky"].growth_mib) == (0, 9)


def test_a_killed_soak_is_reported_from_its_records_less_the_torn_last_line(tmp_path):
    journal = begin(tmp_path)
    journal.add(TURNED)
    miss(journal, 210, "cheat-1", "timeout")
    with (tmp_path / RECORDS).open("ab") as file:
        file.write(b'{"record":"asked","kind":"\xe6\xb8')
    summary = summarise(Tally.of(tmp_path))
    assert summary == summarise(journal.tally)
    assert (summary.ending, summary.requests, summary.status) == ("killed", 10, 3)
    with (tmp_path / RECORDS).open("ab") as file:
        file.write(b"\n")
    with pytest.raises(SetupError, match="line 14 of"):
        Tally.of(tmp_path)


def test_a_comparison_shows_what_differs(tmp_path):
    worse = begin(tmp_path / "b", requests=20)
    miss(worse, 150, "honest-1", "timeout")
    rows = compare(concluded(begin(tmp_path / "a")), concluded(worse))
    assert rows[0] == ["result", "Passed", "Failed", ""]
    assert ["requests", "10", "20", "+100%"] in rows
    assert ["soft misses timeout", "–", "1", ""] in rows
    assert ["reply seconds p50", "5.5", "10.5", "+91%"] in rows
    assert "release" not in [row[0] for row in rows]
