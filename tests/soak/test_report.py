import io

import pytest
from rich.console import Console

from spellproof.audit.verdict import Outcome, Verdict
from spellproof.protocol.job import Job
from spellproof.protocol.sampling import Sampling
from spellproof.soak import records
from spellproof.soak.charts import HEIGHT, MOST_DOTS, TimeAxis, chart
from spellproof.soak.live import LiveView, clock, dashboard
from spellproof.soak.report import write_report
from spellproof.soak.tally import Series
from spellproof.validator.operator.tokens import Around, Spelled
from tests.soak.story import begin, miss
from tests.validator.operator.browser import (
    HOSTILE,
    HOSTILE_SHOWN,
    fits_a_phone,
    is_inert,
    open_page,
)


def eventful(folder, show=None):
    """A soak in which every text that a caller or a miner can choose is hostile."""
    journal = begin(folder, requests=30, show=show)
    forged = Spelled(7, HOSTILE.encode().hex())
    where = Around(position=1, before=[Spelled(5, "e6b8")], sent=forged, true=Spelled(7, "85"))
    job = Job(id="j", prompt_ids=[1], sampling=Sampling(max_tokens=4))
    journal.add(records.Injected(at=110, fault="cut-link", target="honest-1"))
    miss(journal, 111, "honest-1", "link_lost")
    journal.add(records.Recovered(at=115))
    miss(journal, 120, "honest-2", "misspelled", detail=HOSTILE, around=where, job=job)
    verdict = Verdict(outcome=Outcome.SUSPECT, ratio=6.0)
    memory = {"validator": (1, 2**27)}
    texts = dict.fromkeys(("problem", "reply", "got", "expected"), HOSTILE)
    for record in (
        records.Turned(at=105, miner="cheat-1"),
        records.Audited(at=107, miner="cheat-1", reply="r", started_at=106, verdict=verdict),
        records.Became(at=125, miner="cheat-1", status="quarantined"),
        records.Sample(at=126, memory=memory, backlog=1, void_note=None, standings={}),
        records.Mismatch(at=127, check="text", request={"prompt": HOSTILE}, **texts),
        records.Asked(at=128, visit=1, kind="own", reply=None, ending="failed", error=HOSTILE),
        records.Crashed(at=129, process="audit", status=1, last_line=f"[red]{HOSTILE}"),
        records.Ended(at=130, how="completed"),
    ):
        journal.add(record)
    return journal.tally


@pytest.mark.browser
async def test_the_report_needs_no_other_file_and_shows_every_finding_as_plain_text(tmp_path):
    _, path = write_report(eventful(tmp_path), tmp_path)
    async with open_page(path.as_uri()) as page:
        await page.goto(path.as_uri())
        assert await page.inner_text("#headline") == "Failed"
        assert "Text mismatches: 1." in await page.inner_text("[role=alert]")
        reasons = await page.locator("#reasons tr:has(td)").all_inner_texts()
        assert sorted(row.split() for row in reasons) == [
            ["link_lost", "1", "0", "0"],
            ["misspelled", "0", "0", "1"],
        ]
        cheat = await page.inner_text("#miners tr:has-text('cheat-1')")
        assert "6.00" in cheat
        assert "convicted after 0:20" in cheat
        assert await page.locator("svg").count() == 5
        marks = [page.locator(f".timeline .by-{cause}") for cause in ("fault", "unexplained")]
        earlier, later = [await mark.bounding_box() for mark in marks]
        assert earlier["x"] < later["x"]
        assert earlier["y"] < later["y"]
        assert HOSTILE_SHOWN in await page.inner_text(".miss .token.bad")
        assert HOSTILE_SHOWN in await page.inner_text(".mismatch")
        assert await is_inert(page)
        assert await fits_a_phone(page)


def test_a_soak_that_ended_at_once_still_has_a_report(tmp_path):
    _, path = write_report(begin(tmp_path, requests=0).tally, tmp_path)
    assert "Nothing was recorded" in path.read_text()


def test_no_text_from_a_peer_acts_on_the_terminal(tmp_path):
    screen = io.StringIO()
    console = Console(file=screen, markup=False, color_system=None, force_terminal=True, width=200)
    view = LiveView(console)
    tally = eventful(tmp_path, view.tell)
    console.print(dashboard(tally))
    view.conclude(write_report(tally, tmp_path)[0])
    assert f"[red]{HOSTILE_SHOWN}" in screen.getvalue()
    assert not {"\x1b", "\u202e"} & set(screen.getvalue())


def test_a_chart_of_a_long_soak_stays_small_and_keeps_its_outlier():
    ratios = Series()
    for second in range(40_000):
        ratios.add(second, 8.0 if second == 12_345 else 1.0)
    drawn = chart(TimeAxis(0, 40_000, 0), {"miner": [ratios]}, log=True)
    [dots] = drawn.plots[0].runs
    assert len(dots) <= MOST_DOTS
    assert {y for _, y in dots} == {0, HEIGHT * 3 / 4}
    assert [label for _, label in drawn.axis.ticks][:2] == ["0:00", "2:00:00"]


def test_times_are_shown_as_a_clock():
    assert [*map(clock, (-61, 0, 59.6, 3725))] == ["-1:01", "0:00", "1:00", "1:02:05"]
