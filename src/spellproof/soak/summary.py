"""A soak's figures, and whether it passed."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, Literal

import numpy as np
from msgspec import Struct

from spellproof.soak.tally import MinerTally, Series, Tally

# The status of a soak that found nothing, but did not run its course.
UNFINISHED = 3
# Fewer samples of a process than this say nothing of its trend.
_TREND_SAMPLES = 12


class Spread(Struct, frozen=True):
    p50: float
    p90: float
    p99: float
    most: float


class Memory(Struct, frozen=True, kw_only=True):
    peak_mib: float
    # In the process's longest life: the median of the last third, less that of the middle third.
    growth_mib: float | None
    life_seconds: float


class MinerSummary(Struct, frozen=True, kw_only=True):
    cheat: str | None
    cheated: bool  # a soak may end before a late cheat begins
    standing: str | None
    verdicts: dict[str, int]
    ratio: Spread | None  # of a cheat, since it began to cheat
    soft_misses: dict[str, int]
    strikes: int
    caught: Literal["convicted", "shut_out"] | None
    seconds_to_catch: float | None
    caller_jobs_as_cheat: int


class Summary(Struct, frozen=True, kw_only=True):
    format: Literal[1] = 1
    passed: bool
    failures: list[str]
    ending: str
    requests: int
    soft_misses: dict[str, int]
    false_strikes: int
    text_mismatches: int
    cheats_not_convicted: int
    usage_mismatches: int
    unexplained_soft_misses: dict[str, int]
    unexplained_errors: dict[str, int]
    explained_errors: dict[str, int]
    crashes: int
    seconds: float
    endings: dict[str, int]
    traffic: dict[str, int]
    checked: int
    failovers: int
    longest_prompt: int
    tokens: int
    tokens_per_second: float
    first_token_seconds: Spread | None
    reply_seconds: Spread | None
    faults: dict[str, int]
    verdicts: dict[str, int]
    unaudited: int | None  # jobs still in the queue at the end
    void_note: str | None
    miners: dict[str, MinerSummary]
    memory: dict[str, Memory]
    model: str
    release: str
    version: str
    machine: str
    settings: dict[str, Any]

    @property
    def status(self) -> int:
        return 1 if self.failures else 0 if self.passed else UNFINISHED

    @property
    def headline(self) -> str:
        return {0: "Passed", 1: "Failed", UNFINISHED: "Unfinished"}[self.status]


def summarise(tally: Tally) -> Summary:
    started, miners, failures = tally.started, tally.miners, list(_failures(tally))
    seconds = min(tally.latest - tally.healthy_at, started.duration) if tally.healthy_at else 0.0
    sending = max(tally.tokens.times, default=tally.zero) - tally.zero
    misses, errors = tally.misses.items(), tally.errors.items()
    return Summary(
        passed=tally.ending == "completed" and not failures,
        failures=failures,
        ending=tally.ending,
        requests=tally.endings.total(),
        soft_misses=_sums((reason, count) for (reason, _), count in misses),
        false_strikes=sum(each.false_strikes for each in miners.values()),
        text_mismatches=tally.mismatches["text"],
        cheats_not_convicted=sum(each.at_large for each in miners.values()),
        usage_mismatches=tally.mismatches["usage"],
        unexplained_soft_misses={key: n for (key, cause), n in misses if cause == "unexplained"},
        unexplained_errors={code: count for (code, explained), count in errors if not explained},
        explained_errors={code: count for (code, explained), count in errors if explained},
        crashes=len(tally.crashes),
        seconds=round(seconds, 1),
        endings=dict(tally.endings),
        traffic=dict(tally.kinds.most_common()),
        checked=tally.checked,
        failovers=tally.failovers,
        longest_prompt=tally.longest_prompt,
        tokens=int(sum(tally.tokens.values)),
        tokens_per_second=round(sum(tally.tokens.values) / sending, 1) if sending > 0 else 0.0,
        first_token_seconds=spread(tally.first_token),
        reply_seconds=spread(tally.seconds),
        faults=_sums((injected.fault, 1) for injected, _ in tally.faults),
        verdicts=_sums(pair for each in miners.values() for pair in each.verdicts.items()),
        unaudited=int(tally.backlog.values[-1]) if tally.backlog.values else None,
        void_note=tally.void_note,
        miners={name: _miner(each) for name, each in miners.items()},
        memory={name: _memory(list(lives.values())) for name, lives in tally.memory.items()},
        model=started.model,
        release=started.release,
        version=started.version,
        machine=started.machine,
        settings=started.settings,
    )


def spread(series: Series) -> Spread | None:
    if not series.values:
        return None
    return Spread(*np.percentile(series.values, [50, 90, 99, 100]).round(3).tolist())


def _failures(tally: Tally) -> Iterator[str]:
    completed, limit = tally.ending == "completed", tally.started.miss_limit
    if tally.ending == "never_healthy":
        yield "the network never became healthy"
    for name, miner in tally.miners.items():
        if miner.false_strikes:
            yield f"{name} was struck while it was honest"
        if miner.at_large and completed:
            yield f"{name} cheats ({miner.cheat}) and was not convicted"
    for check, count in tally.mismatches.items():
        yield f"{check} mismatches: {count}"
    errors = sum(count for (_, explained), count in tally.errors.items() if not explained)
    for what, count in ("soft misses", tally.misses_by("unexplained")), ("failed requests", errors):
        if count > limit * (requests := tally.endings.total()):
            yield f"unexplained {what}: {count} in {requests} requests; the limit is {limit:g} each"
    for process in dict.fromkeys(crash.process for crash in tally.crashes):
        yield f"{process} ended by itself"
    for injected, recovered in tally.faults:
        if recovered and not recovered.fully:
            yield f"the network did not recover from {injected.fault} ({injected.target})"
    # A soak that could see nothing has shown nothing.
    if completed and not (tally.checked and tally.endings["answered"]):
        yield "no reply was answered and checked"
    if completed and tally.void_note:
        yield f"audits were void: {tally.void_note}"


def _miner(miner: MinerTally) -> MinerSummary:
    caught: Literal["convicted", "shut_out"] | None = None
    at = miner.convicted_at
    if at:
        caught = "convicted"
    elif miner.turned_at and miner.shut_out:
        caught, at = "shut_out", miner.demoted_at
    return MinerSummary(
        cheat=miner.cheat,
        cheated=miner.turned_at is not None,
        standing=miner.status,
        verdicts=dict(miner.verdicts),
        ratio=spread(miner.ratios.since(miner.turned_at or 0)),
        soft_misses=dict(miner.misses.most_common()),
        strikes=len(miner.strikes),
        caught=caught,
        seconds_to_catch=round(at - miner.turned_at, 1) if at and miner.turned_at else None,
        caller_jobs_as_cheat=miner.jobs_as_cheat,
    )


def _memory(lives: list[Series]) -> Memory:
    longest, growth = max(lives, key=lambda life: len(life.times)), None
    if len(longest.values) >= _TREND_SAMPLES:
        _, middle, last = np.array_split(np.asarray(longest.values), 3)
        growth = round(float(np.median(last) - np.median(middle)), 1)
    return Memory(
        peak_mib=round(max(max(life.values) for life in lives), 1),
        growth_mib=growth,
        life_seconds=round(longest.times[-1] - longest.times[0]),
    )


def _sums(pairs: Iterable[tuple[str, int]]) -> dict[str, int]:
    sums: Counter[str] = Counter()
    for key, count in pairs:
        sums[key] += count
    return dict(sums.most_common())
