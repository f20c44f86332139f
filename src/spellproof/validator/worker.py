"""An audit worker: it leases jobs, audits their transcripts, and logs the verdicts."""

import contextlib
import logging
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Protocol

from spellproof.audit.verdict import Outcome, Verdict
from spellproof.host.program import return_free_memory
from spellproof.protocol.release import Release
from spellproof.protocol.transcript import Transcript
from spellproof.validator.explain import explain
from spellproof.validator.policy.scrutiny import is_screened
from spellproof.validator.store import queue
from spellproof.validator.store.database import Database, StoreError
from spellproof.validator.store.log import read_standing
from spellproof.validator.store.verdicts import judge
from spellproof.validator.store.work import StoredWork, work_numbered

log = logging.getLogger(__name__)

IDLE_SECONDS = 0.1
RETRY_SECONDS = 2.0
# Passes of every length leave holes in the heap. Giving them back costs about 20 ms.
TRIM_SECONDS = 5.0


class Auditor(Protocol):
    def audit(self, transcript: Transcript, *, probe: bool) -> Verdict: ...

    def screen(self, transcripts: Sequence[Transcript]) -> list[Verdict | None]: ...


class Worker:
    def __init__(self, database: Database, release: Release, auditor: Auditor) -> None:
        self._database = database
        self._release = release
        self._auditor = auditor

    def run(self) -> None:
        """A signal may end it anywhere: a verdict is one transaction, and a lease runs out."""
        log.info("ready to audit", extra={"release": self._release.id})
        trim_due = 0.0
        while True:
            try:
                if not self.audit_next():
                    time.sleep(IDLE_SECONDS)
                elif time.monotonic() >= trim_due:
                    return_free_memory()
                    trim_due = time.monotonic() + TRIM_SECONDS
            except StoreError as error:
                log.error("cannot audit: %s", error.cause)
                time.sleep(RETRY_SECONDS)

    def audit_next(self) -> int:
        """Returns how many jobs it audited."""
        database, release = self._database, self._release.id
        if database.read(queue.next_due, release, time.time()) is None:
            return 0
        lease = database.write(queue.lease, release, time.time())
        if lease is None:
            return 0
        jobs = [database.read(work_numbered, number) for number in lease.numbers]
        with self._holding(lease.numbers):
            verdicts = self._screen(jobs) if lease.routine else {}
        uncleared = [work for work in jobs if work.number not in verdicts]
        for work in jobs:
            if work.number in verdicts:
                self._conclude(work, verdicts[work.number])
        if not uncleared:
            return len(verdicts)
        # Full audits are taken one at a time, so that none keeps an urgent job waiting.
        first, *others = uncleared
        if others:
            database.write(queue.hand_back, [work.number for work in others])
        with self._holding([first.number]):
            verdict = self._verdict(first)
        self._conclude(first, verdict)
        return len(verdicts) + 1

    def _is_screened(self, work: StoredWork) -> bool:
        return is_screened(self._database.read(read_standing, work.miner, work.release))

    def _screen(self, jobs: list[StoredWork]) -> dict[int, Verdict]:
        transcripts = {
            work.number: work.content.transcript(self._release, work.receipt)
            for work in jobs
            if work.content and work.reply is not None and self._is_screened(work)
        }
        try:
            verdicts = self._auditor.screen([*transcripts.values()])
        except Exception:  # the full audit will say whose job broke it
            log.exception("the screen failed")
            return {}
        return {number: each for number, each in zip(transcripts, verdicts, strict=True) if each}

    def _conclude(self, work: StoredWork, verdict: Verdict) -> None:
        now = time.time()
        change = self._database.write(judge, work, verdict, now)
        fields = {"miner": work.miner, "job": work.job}
        if verdict.outcome is Outcome.VOID:
            log.critical("an audit is void and will be retried: %s", verdict.note, extra=fields)
        elif verdict.outcome is Outcome.SUSPECT:
            checks = ", ".join(sorted({finding.check for finding in verdict.findings}))
            log.warning("suspect transcript: %s", checks, extra=fields)
        if change and change[0].status(now) != (status := change[1].status(now)):
            log.info("now %s. %s", status, explain(change[1], now), extra={"miner": work.miner})

    def _verdict(self, work: StoredWork) -> Verdict:
        if work.content is None:  # another worker judged it, and it was deleted, since the lease
            return Verdict(outcome=Outcome.VOID, note="the transcript is gone")
        transcript = work.content.transcript(self._release, work.receipt)
        try:
            return self._auditor.audit(transcript, probe=work.reply is None)
        except Exception as error:  # whatever broke the reference, it was not the miner's doing
            log.exception("the reference failed")
            return Verdict(
                outcome=Outcome.VOID, note=f"the reference raised {type(error).__name__}"
            )

    @contextlib.contextmanager
    def _holding(self, numbers: list[int]) -> Iterator[None]:
        """Renew the lease for as long as this process lives."""
        done = threading.Event()

        def renew() -> None:
            while not done.wait(queue.LEASE_SECONDS / 3):
                with contextlib.suppress(StoreError):
                    self._database.write(queue.renew, numbers, time.time())

        renewer = threading.Thread(target=renew, daemon=True)
        renewer.start()
        try:
            yield
        finally:
            done.set()
            renewer.join()
