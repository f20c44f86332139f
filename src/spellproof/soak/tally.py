"""A fold over a soak's records. The live view, the summary and the report all read this one."""

from array import array
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from spellproof.protocol.faults import MissReason, SetupError
from spellproof.soak import records
from spellproof.soak.records import (
    Asked,
    Audited,
    Became,
    Crashed,
    Ended,
    Healthy,
    Injected,
    Mismatch,
    Miss,
    Record,
    Recovered,
    Sample,
    Started,
    Turned,
)
from spellproof.validator.policy.standing import Status

# Of each kind of finding, this many are kept whole, to be shown. The files have them all.
EXAMPLES = 40


@dataclass
class Series:
    """Times and values, at eight bytes each, so that half a day of them is no burden."""

    times: "array[float]" = field(default_factory=lambda: array("d"))
    values: "array[float]" = field(default_factory=lambda: array("d"))

    def add(self, at: float, value: float | None) -> None:
        if value is not None:
            self.times.append(at)
            self.values.append(value)

    def since(self, start: float) -> "Series":
        later = Series()
        for at, value in zip(self.times, self.values, strict=True):
            later.add(at, value if at >= start else None)
        return later


@dataclass
class MinerTally:
    cheat: str | None = None
    turned_at: float | None = None
    status: str | None = None
    verdicts: Counter[str] = field(default_factory=Counter)
    ratios: Series = field(default_factory=Series)
    misses: Counter[str] = field(default_factory=Counter)
    missed_at: defaultdict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    strikes: list[float] = field(default_factory=list)
    demoted_at: float | None = None  # when it last returned to probation
    jobs_as_cheat: int = 0  # audited jobs of callers, since it turned

    def cheats_at(self, at: float) -> bool:
        return self.turned_at is not None and at >= self.turned_at

    @property
    def false_strikes(self) -> int:
        return sum(not self.cheats_at(at) for at in self.strikes)

    @property
    def convicted_at(self) -> float | None:
        return next(filter(self.cheats_at, self.strikes), None)

    @property
    def shut_out(self) -> bool:
        """Kept from callers, if not by a strike in this soak. False bytes prove no dishonesty
        and never strike, so for them probation is the right end."""
        demoted = self.status == Status.PROBATION and self.misses[MissReason.MISSPELLED] > 0
        return demoted or self.status == Status.QUARANTINED

    @property
    def at_large(self) -> bool:
        return self.turned_at is not None and self.convicted_at is None and not self.shut_out


class Tally:
    def __init__(self, started: Started) -> None:
        self.started = started
        self.healthy_at: float | None = None
        self.latest = started.at
        self.ending = "killed"  # unless a record says otherwise
        self.miners = defaultdict(
            MinerTally, {name: MinerTally(cheat) for name, cheat in started.miners.items()}
        )
        self.endings: Counter[str] = Counter()
        self.kinds: Counter[str] = Counter()
        self.errors: Counter[tuple[str, bool]] = Counter()  # by code, and whether it is explained
        self.checked = self.failovers = self.longest_prompt = 0
        self.tokens, self.first_token, self.seconds = Series(), Series(), Series()
        self.misses: Counter[tuple[str, str]] = Counter()  # by reason and cause
        self.mismatches: Counter[str] = Counter()
        self.examples: defaultdict[str, list[Miss | Mismatch | Asked]] = defaultdict(list)
        self.faults: list[tuple[Injected, Recovered | None]] = []
        self.crashes: list[Crashed] = []
        self.memory: defaultdict[str, dict[int, Series]] = defaultdict(dict)  # by process id
        self.backlog = Series()
        self.void_note: str | None = None

    @classmethod
    def of(cls, folder: Path) -> Self:
        lines = records.read(folder, records.RECORDS)
        if not isinstance(started := next(lines, None), Started):
            raise SetupError(f"the soak in {folder} ended before it had recorded anything")
        tally = cls(started)
        for source in (lines, records.read(folder, records.MISSES)):
            for record in source:
                tally.add(record)
        return tally

    @property
    def zero(self) -> float:
        """The time from which the soak's own times are counted."""
        return self.healthy_at or self.started.at

    def misses_by(self, cause: str) -> int:
        return sum(count for (_, each), count in self.misses.items() if each == cause)

    def add(self, record: Record) -> None:
        self.latest = max(self.latest, record.at)
        match record:
            case Healthy():
                self.healthy_at = record.at
            case Turned():
                self.miners[record.miner].turned_at = record.at
            case Asked():
                self._asked(record)
            case Mismatch():
                self.mismatches[record.check] += 1
                self._keep("mismatch", record)
            case Miss():
                self.misses[record.reason, record.cause] += 1
                self.miners[record.miner].misses[record.reason] += 1
                self.miners[record.miner].missed_at[record.cause].append(record.at)
                self._keep(record.cause, record)
            case Audited():
                miner = self.miners[record.miner]
                miner.verdicts[record.verdict.outcome.value] += 1
                miner.ratios.add(record.started_at, record.verdict.ratio)
                miner.jobs_as_cheat += bool(record.reply) and miner.cheats_at(record.started_at)
            case Became():
                self._became(record)
            case Injected():
                self.faults.append((record, None))
            case Recovered():
                self.faults[-1] = (self.faults[-1][0], record)
            case Crashed():
                self.crashes.append(record)
            case Sample():
                self._sample(record)
            case Ended():
                self.ending = record.how

    def _asked(self, record: Asked) -> None:
        self.endings[record.ending] += 1
        self.kinds[record.kind] += 1
        self.checked += record.checked
        self.failovers += record.failovers
        self.longest_prompt = max(self.longest_prompt, record.prompt_tokens)
        self.tokens.add(record.at, record.tokens)
        self.first_token.add(record.at, record.first_token)
        self.seconds.add(record.at, record.seconds)
        if record.error:
            explained = record.fault is not None or record.ending == "refused"
            self.errors[record.error.partition(":")[0], explained] += 1
            if not explained:
                self._keep("error", record)

    def _became(self, record: Became) -> None:
        miner = self.miners[record.miner]
        miner.status = record.status
        if record.status == Status.QUARANTINED:
            miner.strikes.append(record.at)
        elif record.status == Status.PROBATION:
            miner.demoted_at = record.at

    def _sample(self, record: Sample) -> None:
        self.backlog.add(record.at, record.backlog)
        self.void_note = record.void_note or self.void_note
        for name, status in record.standings.items():
            self.miners[name].status = status
        for name, (pid, resident) in record.memory.items():
            self.memory[name].setdefault(pid, Series()).add(record.at, resident / 2**20)

    def _keep(self, kind: str, record: Miss | Mismatch | Asked) -> None:
        if len(self.examples[kind]) < EXAMPLES:
            self.examples[kind].append(record)
