"""Turns what a soak sees into records, and gives each soft miss and failed request its cause."""

import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Literal

from spellproof.protocol.job import Job
from spellproof.protocol.vocabulary import Vocabulary
from spellproof.soak import records
from spellproof.soak.client import Part
from spellproof.soak.faults import Outage
from spellproof.soak.records import Audited, Became, Injected, Miss, Record, Recovered, Started
from spellproof.soak.tally import Tally
from spellproof.validator.operator.feed import FeedEntry, SoftMiss
from spellproof.validator.operator.tokens import around
from spellproof.validator.policy.standing import Judged


class Journal:
    def __init__(self, folder: Path, started: Started, show: Callable[[Record], None]) -> None:
        self.tally = Tally(started)
        self.names: dict[str, str] = {}  # by address, as the operator's side gives them
        self._folder = folder
        self._show = show
        self._outages: list[Outage] = []
        records.append(folder, started)

    def add(self, record: Record) -> None:
        records.append(self._folder, record)
        self.tally.add(record)
        if isinstance(record, Injected):
            self._outages.append(Outage(record.fault, record.target, record.at))
        elif isinstance(record, Recovered):
            self._outages[-1].ended = record.at
        self._show(record)

    def add_entry(self, entry: FeedEntry) -> None:
        at, miner = entry.event.at, entry.name
        if isinstance(event := entry.event, Judged):
            began, verdict = event.started_at, event.verdict
            self.add(
                Audited(at=at, miner=miner, reply=entry.reply, started_at=began, verdict=verdict)
            )
        if entry.miss:
            self._add_miss(at, miner, entry.reply, entry.miss)
        if entry.became:
            self.add(Became(at=at, miner=miner, status=entry.became.value))

    def add_missed_part(self, reply: str | None, part: Part, vocabulary: Vocabulary) -> None:
        """Without the operator's feed, receipts still show the misses in the soak's own replies."""
        job, where = None, None
        if each := part.transcript:
            job = Job(
                id="",
                prompt_ids=each.prompt_ids,
                resumed_ids=each.resumed_ids,
                sampling=each.sampling,
            )
            where = around(each.token_ids, None, vocabulary)
        miss = SoftMiss(reason=str(part.miss), detail="seen in a receipt", job=job, around=where)
        self._add_miss(time.time(), part.miner[:8], reply, miss)

    def fault_behind(
        self, code: str, began: float, ended: float, writers: Iterable[str] = ()
    ) -> str | None:
        """`writers` are the addresses of the miners that worked on the reply."""
        if code == "schema_violated":
            miners = (self.tally.miners[self.names[each]] for each in writers if each in self.names)
            return "cheat" if any(miner.cheats_at(ended) for miner in miners) else None
        explaining = (each for each in self._outages if each.explains_error(code, began, ended))
        return next((each.fault for each in explaining), None)

    def _add_miss(self, at: float, miner: str, reply: str | None, miss: SoftMiss) -> None:
        explaining = (each for each in self._outages if each.explains_miss(miner, miss.reason, at))
        fault = next((each.fault for each in explaining), None)
        cause: Literal["fault", "cheat", "unexplained"] = "fault" if fault else "unexplained"
        if self.tally.miners[miner].cheats_at(at):
            cause = "cheat"
        self.add(
            Miss(
                at=at,
                number=self.tally.misses.total() + 1,
                miner=miner,
                reason=miss.reason,
                detail=miss.detail,
                cause=cause,
                fault=fault,
                reply=reply,
                job=miss.job,
                around=miss.around,
            )
        )
