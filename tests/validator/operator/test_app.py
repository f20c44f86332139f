import base64
import time

import aiohttp
import pytest
from sqlalchemy import delete, insert

from spellproof.audit.verdict import Outcome, Verdict
from spellproof.validator.operator import feed
from spellproof.validator.operator.dossier import read_dossier
from spellproof.validator.operator.overview import read_overview
from spellproof.validator.policy.standing import Judged
from spellproof.validator.store import log, schema
from spellproof.validator.store.database import Database
from spellproof.validator.store.members import add_release
from tests.validator.operator.side import OPERATOR_KEY, Misspeller, operator_side
from tests.validator.rig import KEY, PASS, model, prove, rig, scripted, until

MINER = "ab" * 32


def basic(password: str) -> dict[str, str]:
    return {"Authorization": f"Basic {base64.b64encode(f'anyone:{password}'.encode()).decode()}"}


async def get(client, path: str):
    async with client.get(path, raise_for_status=True) as response:
        return await response.json()


async def test_every_route_needs_the_operators_key_and_no_other_will_do(tmp_path):
    async with rig(tmp_path, scripted()) as r, aiohttp.ClientSession() as stranger:
        url, _ = await operator_side(r)
        miner = f"/miners/{model().release.id}/{r.miners[0].identity.address}"
        wrong = [
            {},
            {"Authorization": f"Bearer {KEY}"},
            {"Authorization": "Basic !"},
            basic("ключ"),
        ]
        for path in ("/", miner, "/status", "/feed?after=0", "/metrics"):
            for headers in wrong:
                async with stranger.get(url + path, headers=headers) as response:
                    assert response.status == 401
                    assert response.headers["WWW-Authenticate"].startswith("Basic")
            for headers in basic(OPERATOR_KEY), {"Authorization": f"Bearer {OPERATOR_KEY}"}:
                async with stranger.get(url + path, headers=headers) as response:
                    assert response.status == 200
                    assert response.headers["Cache-Control"] == "no-store"


@pytest.mark.parametrize(
    ("method", "path", "status"),
    [
        ("POST", "/", 405),
        ("GET", "/feed?after=-1", 400),
        ("GET", "/feed?after=1e3", 400),
        ("GET", f"/feed?after={'9' * 30}", 400),
        ("GET", "/miners/ab/cd", 404),
    ],
)
async def test_a_bad_request_is_refused(tmp_path, method, path, status):
    async with rig(tmp_path, start=False) as r:
        _, client = await operator_side(r)
        async with client.request(method, path) as response:
            assert response.status == status


async def test_the_feed_gives_a_soft_miss_with_its_request_and_the_bytes_around_it(
    tmp_path, database_url
):
    engine = scripted("One two three four five", Misspeller)
    async with rig(tmp_path, engine, failover_seconds=0, database=database_url) as r:
        _, client = await operator_side(r)
        start = await get(client, "/feed")
        assert (start["latest"], start["entries"]) == (4, [])
        await r.ask(prompt="Count:", seed=5)
        await until(r.misses)
        r.audit_all()
        missed, judged = (await get(client, "/feed?after=4"))["entries"]

        *before, fourth = model().prompter.text("One two three four")
        words = [b"One", b" two", b" three"]
        assert missed["miss"]["reason"] == "misspelled"
        assert missed["miss"]["job"]["prompt_ids"] == model().prompter.text("Count:")
        assert missed["miss"]["job"]["sampling"]["seed"] == 5
        assert missed["miss"]["around"] == {
            "position": 3,
            "before": [{"id": i, "hex": w.hex()} for i, w in zip(before, words, strict=True)],
            "sent": {"id": fourth, "hex": Misspeller.forgery.hex()},
            "true": {"id": fourth, "hex": b" four".hex()},
        }
        assert (judged["event"]["verdict"]["outcome"], judged["miss"]) == ("pass", None)
        assert missed["reply"] == judged["reply"] == r.rows("usage")[0].reply

        r.database.write(lambda db: db.execute(delete(schema.contents)))
        later = (await get(client, "/feed?after=4"))["entries"][0]["miss"]
        assert (later["reason"], later["job"], later["around"]) == ("misspelled", None, None)


async def test_a_reader_that_follows_the_feed_gets_each_entry_once(tmp_path, monkeypatch):
    monkeypatch.setattr(feed, "PAGE_ENTRIES", 4)
    async with rig(tmp_path, start=False) as r:
        _, client = await operator_side(r)
        prove(r.database, MINER, passes=10)
        entries = []
        while page := (await get(client, f"/feed?after={len(entries)}"))["entries"]:
            entries += page
    assert [each["number"] for each in entries] == list(range(1, 11))
    assert [each["became"] for each in entries[2:5]] == [None, "ready", None]


async def test_a_transcript_that_the_audit_finds_malformed_is_a_soft_miss(tmp_path):
    async with rig(tmp_path, start=False) as r:
        _, client = await operator_side(r)
        verdict = Verdict(outcome=Outcome.SOFT_MISS, note="a row is short")
        event = Judged(at=time.time(), started_at=1.0, verdict=verdict, probe=True)
        r.database.write(add_release, model().release, "m")
        r.database.write(log.append, MINER, model().release.id, event)
        [entry] = (await get(client, "/feed?after=0"))["entries"]
        [miner] = (await get(client, "/status"))["releases"][0]["miners"]
    assert entry["miss"]["detail"] == "a row is short"
    assert miner["soft_misses"] == {entry["miss"]["reason"]: 1} == {"malformed_transcript": 1}


async def test_each_release_shows_its_own_miners_and_backlog(tmp_path, database_url):
    async with rig(tmp_path, scripted(), database=database_url, audit_rate=1) as r:
        _, client = await operator_side(r)
        other = model().release.model_copy(update={"dtype": "float16"})
        other.__dict__.pop("id", None)
        r.database.write(add_release, other, "other")
        prove(r.database, MINER, passes=1, release=other.id)
        await r.text()
        await until(lambda: any(row.release for row in r.rows("miners")))
        ours, theirs = (await get(client, "/status"))["releases"]
        async with client.get("/") as response:
            page = await response.text()
    assert [(m["name"], m["status"], m["ratio"]) for m in ours["miners"]] == [
        ("miner-0", "ready", 1)
    ]
    assert [(m["address"], m["status"]) for m in theirs["miners"]] == [(MINER, "probation")]
    assert (ours["backlog"], theirs["backlog"]) == (1, 0)
    assert other.id[:12] in page
    assert model().release.id[:12] in page


def test_the_work_of_reading_does_not_grow_with_the_log(tmp_path):
    database, release = Database.open(tmp_path), model().release
    database.write(add_release, release, "m")
    prove(database, MINER)
    event = log.as_json(Judged(at=1.0, started_at=1.0, verdict=PASS, probe=False))
    row = {"miner": MINER, "release": release.id, "kind": "pass", "event": event}

    def steps(db) -> int:
        """Of SQLite's own machine, in hundreds."""
        counted = []
        db.connection.driver_connection.set_progress_handler(lambda: counted.append(1), 100)
        read_overview(db, time.time())
        read_dossier(db, {}, release.id, MINER, time.time())
        feed.read_feed(db, {}, 10)
        db.connection.driver_connection.set_progress_handler(None, 0)
        return len(counted)

    database.write(lambda db: db.execute(insert(schema.events), [row] * 300))
    few = database.read(steps)
    database.write(lambda db: db.execute(insert(schema.events), [row] * 10_000))
    assert 0 < database.read(steps) < 1.2 * few
    database.close()
