"""Each test of `store` runs on SQLite and on PostgreSQL."""

import itertools
import random
from concurrent.futures import ThreadPoolExecutor
from functools import reduce

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from msgspec.structs import replace
from sqlalchemy import func, select, text

from spellproof.protocol.evidence import ROW_BYTES
from spellproof.protocol.faults import CallerError, MissReason, SetupError
from spellproof.protocol.job import Job
from spellproof.protocol.sampling import Sampling
from spellproof.validator.policy.pay import Tally
from spellproof.validator.policy.scrutiny import EPOCH_SAMPLE, Urgency
from spellproof.validator.policy.standing import Lifted, Missed, Standing
from spellproof.validator.store import (
    epochs,
    holds,
    keys,
    log,
    members,
    queue,
    schema,
    settlement,
    work,
)
from spellproof.validator.store.database import Database
from spellproof.validator.store.records import Content, Ending, Freed, Usage, Work
from spellproof.validator.store.verdicts import judge, lift
from tests.validator.rig import PASS, suspect

IDS = map(str, itertools.count())


@pytest.fixture
def store(tmp_path, database_url):
    database = Database.open(tmp_path, database_url)
    yield database
    database.close()


def job(miner="a", **fields) -> Work:
    asked = Job(id=next(IDS), prompt_ids=[1], sampling=Sampling(max_tokens=1))
    content = Content(job=asked, token_ids=[5], evidence=bytes(ROW_BYTES))
    usual = {
        "reply": "reply",
        "started_at": 1.0,
        "receipt": None,
        "output_tokens": 1,
        "earned": 100,
    }
    return Work(miner=miner, release="r", content=content, **usual | fields)


def usage(key, cost=7) -> Usage:
    counts = {"prompt_tokens": 1, "completion_tokens": 1, "cost": cost}
    return Usage(reply=next(IDS), key=key, release="r", at=1.0, ending=Ending.FINISHED, **counts)


def record(store, *records):
    store.write(work.record, records, 1.0, 100.0)


def count(store, table) -> int:
    return store.read(lambda db: db.scalar(select(func.count()).select_from(table)))


def leased(store, now=0.0) -> list[int]:
    lease = store.write(queue.lease, "r", now)
    return lease.numbers if lease else []


def audit(store, verdict_of=lambda stored: PASS, now=2.0) -> int:
    done = 0
    while numbers := leased(store, now):
        for number in numbers:
            stored = store.read(work.work_numbered, number)
            done += bool(store.write(judge, stored, verdict_of(stored), now))
    return done


def close(store):
    store.write(settlement.close_epoch, census(store), 50.0, random.Random(0))


def census(store):
    return store.read(settlement.take_census, 50.0, older_than=10)


def settle(store, draft=None) -> bool:
    return store.write(settlement.settle_epoch, draft or store.read(settlement.draft_ledger), 60.0)


def add_key(store, **limits) -> int:
    return store.write(keys.add_key, "name", next(IDS), keys.Limits(**limits), 0.0)


def test_migrations_build_the_schema(store):
    def differences(db):
        return compare_metadata(MigrationContext.configure(db), schema.metadata)

    assert store.read(differences) == []


def test_database_from_a_later_version_is_refused(store, tmp_path, database_url):
    store.write(lambda db: db.execute(text("UPDATE alembic_version SET version_num = '9999'")))
    with pytest.raises(SetupError, match="later version"):
        Database.open(tmp_path, database_url)


def test_daemon_waits_for_a_database_server_that_is_restarting(tmp_path, postgres):
    url = postgres.new_database()
    postgres.stop()
    with ThreadPoolExecutor(1) as daemon:
        try:
            opening = daemon.submit(Database.open, tmp_path, url, patient=True)
            with pytest.raises(SetupError, match=r"cannot open the database test_.*refused"):
                Database.open(tmp_path, url)
        finally:
            postgres.start()
    assert opening.result().read(keys.list_keys) == []
    opening.result().close()


def test_commit_that_is_tried_again_writes_and_charges_nothing_twice(store):
    key = add_key(store)
    records = [job(urgency=Urgency.ROUTINE), usage(key), usage(key)]
    record(store, *records[:2])
    store.write(work.record_again, records, 1.0, 100.0)
    assert [count(store, t) for t in (schema.work, schema.audits, schema.usage)] == [1, 1, 2]
    assert store.read(keys.list_keys)[0].spent == 14
    store.write(work.record_again, [replace(records[1], cost=0)], 1.0, 100.0)
    assert store.read(keys.list_keys)[0].spent == 7


def test_most_urgent_job_is_leased_first_and_a_dead_worker_s_comes_round_again(store):
    record(store, job(urgency=Urgency.ROUTINE), job(urgency=Urgency.CALLER_WAITS), job())
    assert [leased(store) for _ in range(3)] == [[2], [1], []]
    store.write(queue.renew, [2], 10.0)
    assert store.write(queue.lease, "other release", 99.0) is None
    assert [leased(store, queue.LEASE_SECONDS) for _ in range(2)] == [[1], []]


def test_routine_jobs_are_leased_together_up_to_a_size_and_alone_once_tried(store):
    sizes = [2000, 2000, 2000, 9000, 10]
    record(store, *(replace(job(urgency=Urgency.ROUTINE), output_tokens=each) for each in sizes))
    assert [leased(store) for _ in range(5)] == [[1, 2], [3], [4], [5], []]
    again = store.write(queue.lease, "r", queue.LEASE_SECONDS)
    assert again == queue.Lease([1], routine=False)


def test_job_that_two_workers_audit_has_one_verdict(store):
    record(store, job(urgency=Urgency.ROUTINE))
    stored = store.read(work.work_numbered, 1)
    assert store.write(judge, stored, PASS, 2.0)
    assert store.write(judge, stored, suspect("k"), 2.0) is None
    assert count(store, schema.events) == 1


def test_racing_workers_keep_the_standing_equal_to_the_fold_of_the_log(store):
    miss = Missed(at=1.0, reason=MissReason.TIMEOUT, detail="nul \x00 and 清")
    record(store, *(job(urgency=Urgency.ROUTINE) for _ in range(60)), job(miss=miss, earned=0))

    def verdict(stored):
        return suspect(stored.job) if stored.number % 25 == 0 else PASS

    with ThreadPoolExecutor(4) as workers:
        assert sum(workers.map(lambda _: audit(store, verdict), range(4))) >= 60
    events = [entry.event for entry in store.read(log.entries_after, 0)]
    assert miss in events
    assert store.read(log.read_standings) == {
        ("a", "r"): reduce(Standing.after, events, Standing())
    }


def test_epoch_is_paid_once_and_only_after_a_sample_of_every_miner_is_judged(store):
    record(store, *(job("a") for _ in range(30)), *(job("b") for _ in range(10)))
    assert store.read(settlement.draft_ledger) is None
    close(store)
    record(store, job("a"))
    assert store.read(settlement.draft_ledger) is None
    assert audit(store) == EPOCH_SAMPLE + 10
    draft = store.read(settlement.draft_ledger)
    with ThreadPoolExecutor(4) as gateways:
        assert sum(gateways.map(lambda _: settle(store, draft), range(4))) == 1
    lines = store.read(epochs.settled_lines)
    assert [(line.miner, line.paid, line.weight) for line in lines] == [
        ("a", 3000, 0.75),
        ("b", 1000, 0.25),
    ]
    assert store.read(epochs.settled_pay) == {("a", "r"): 3000, ("b", "r"): 1000}
    assert [(line.epoch, line.paid) for line in store.read(epochs.unsettled_lines)] == [(2, 100)]


def test_work_that_comes_after_the_census_is_sampled_and_an_epoch_closes_once(store):
    record(store, job("a"), *(job("full", urgency=Urgency.ROUTINE) for _ in range(EPOCH_SAMPLE)))
    assert store.read(settlement.take_census, 10.0, older_than=10) is None
    taken = census(store)
    record(store, *(job("a", urgency=Urgency.ROUTINE) for _ in range(5)))
    record(store, *(job(miner) for miner in ("a", "late", "full") for _ in range(40)))
    for _ in range(2):
        store.write(settlement.close_epoch, taken, 50.0, random.Random(0))
        assert count(store, schema.audits) == 3 * EPOCH_SAMPLE
        record(store, job("next"))
    assert census(store).epoch == 2


@pytest.mark.parametrize(("pardoned", "paid"), [(False, 0), (True, 100)])
def test_a_strike_or_a_pardon_after_the_draft_is_in_the_ledger(store, pardoned, paid):
    record(store, job("a"), job("b"))
    close(store)
    audit(store)
    draft = store.read(settlement.draft_ledger)
    record(store, *(job("a", urgency=Urgency.ROUTINE) for _ in range(10)))
    audit(store, lambda stored: suspect(stored.job))
    if pardoned:
        draft = store.read(settlement.draft_ledger)
        store.write(lift, "a", "r", Lifted(at=3.0, pardon=True))
    assert draft.tallies["a", "r"].paid != paid
    assert settle(store, draft)
    assert store.read(epochs.settled_pay) == {("a", "r"): paid, ("b", "r"): 100}


def test_a_look_back_after_the_draft_puts_off_the_settling(store):
    record(store, *(job() for _ in range(EPOCH_SAMPLE + 1)))
    close(store)
    audit(store)
    draft = store.read(settlement.draft_ledger)
    record(store, job(urgency=Urgency.ROUTINE))
    (flagged,) = (store.read(work.work_numbered, number) for number in leased(store))
    store.write(judge, flagged, suspect(flagged.job), 2.0)
    assert not settle(store, draft)
    audit(store)
    assert settle(store, draft)


def test_misses_lower_pay_and_an_epoch_with_nothing_to_pay_has_no_weight(store):
    miss = Missed(at=1.0, reason=MissReason.TIMEOUT)
    record(store, job(miss=miss, earned=0))
    assert store.read(epochs.unsettled_lines)[0].weight == 0
    record(store, job(), job(), job())
    (line,) = store.read(epochs.unsettled_lines)
    assert (line.tally, line.paid) == (Tally(4, 1, 300, 0, 0), 225)


def test_strike_forfeits_all_unsettled_pay_and_no_settled_pay_and_a_pardon_restores_it(store):
    record(store, job())
    close(store)
    audit(store)
    settle(store)
    record(store, *(job() for _ in range(40)), job(urgency=Urgency.ROUTINE))
    # The first flag makes it look back, and the strike spares it the rest.
    assert 1 < audit(store, lambda stored: suspect(stored.job)) < 10
    record(store, job(started_at=2.5))  # it was under way at the strike
    assert store.read(log.read_standings)["a", "r"].strikes == 1
    assert store.read(epochs.unsettled_lines)[0].tally == Tally(42, 0, 4200, 0, 4200)
    assert store.read(epochs.settled_pay) == {("a", "r"): 100}
    store.write(lift, "a", "r", Lifted(at=3.0, pardon=True))
    assert store.read(epochs.unsettled_lines)[0].paid == 4200


def test_content_outlives_its_time_only_while_an_audit_may_want_it(store):
    record(store, job(), job())
    store.write(work.purge, 200.0)
    assert count(store, schema.contents) == 2
    close(store)
    audit(store, lambda stored: suspect("k") if stored.number == 1 else PASS)
    store.write(work.purge, 99.0)
    assert count(store, schema.contents) == 2
    store.write(work.purge, 200.0)
    assert [bool(each.content) for each in store.read(work.work_of_reply, "reply")] == [True, False]


def take(store, key, *, most=1, gateway="g", now=0.0) -> str | None:
    reply = next(IDS)
    try:
        store.write(holds.take_hold, holds.Hold(reply, key, most, gateway), now)
    except CallerError:
        return None
    return reply


@pytest.mark.parametrize("limit", [{"concurrency": 5}, {"per_minute": 5}, {"budget": 55}])
def test_limit_holds_across_racing_gateways(store, limit):
    key = add_key(store, **limit)
    with ThreadPoolExecutor(4) as gateways:
        taken = gateways.map(lambda n: take(store, key, most=10, gateway=str(n % 4)), range(20))
        assert sum(map(bool, taken)) == 5


def test_rate_limit_refills_evenly(store):
    key = add_key(store, per_minute=2)
    times = 100, 100, 100, 129, 130, 130
    assert [bool(take(store, key, now=now)) for now in times] == [1, 1, 0, 0, 1, 0]


def test_hold_ends_with_its_reply_its_gateway_s_restart_or_its_gateway_s_silence(store):
    key = add_key(store, concurrency=1)
    record(store, Freed(take(store, key)))
    assert take(store, key)
    store.write(holds.renew_holds, "g", [], 0.0)
    store.write(holds.renew_holds, "g", [take(store, key)], 10.0)
    assert not take(store, key, now=holds.HOLD_SECONDS)
    assert take(store, key, now=10.0 + holds.HOLD_SECONDS)


def test_miner_that_is_down_stays_with_its_release(store):
    store.write(members.note_sightings, [members.Sighting("a", "n", "up", 1.0, 1.0, "r")])
    store.write(members.note_sightings, [members.Sighting("a", "n", "down \x00", None, 2.0, None)])
    assert store.read(members.read_sightings)[0].release == "r"
