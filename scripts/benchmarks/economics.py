"""scripts/bench economics: does any way of cheating pay, if its compute is free?

Standing, the sequential test, audit rates, probes and pay are the validator's own code. Verdicts
are drawn at the rates that `scripts/bench detection` measured, and arrive at once.
"""

import itertools
import random
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import typer

from spellproof.audit.verdict import Outcome, Verdict
from spellproof.protocol.faults import MissReason
from spellproof.validator.policy import scrutiny
from spellproof.validator.policy.pay import Tally
from spellproof.validator.policy.standing import Judged, Missed, Standing, Status
from spellproof.validator.settings import ValidatorSettings

SETTINGS = ValidatorSettings()
PROMPT_TOKENS, OUTPUT_TOKENS = 64, 64
JOB_PAY = SETTINGS.prices.earnings(PROMPT_TOKENS, OUTPUT_TOKENS)


class Rates(NamedTuple):
    """The shares of responses that the audit flags."""

    probe: float
    flagrant: float  # of probes
    caller: float  # these are all flagrant
    doubtful: float  # of callers' jobs: flagged, or passed only because a caller chose the prompt


# Counts from the pools of `scripts/bench detection`.
HONEST = Rates(probe=2 / 1987, flagrant=0, caller=0, doubtful=2 / 1987)
FOUR_BIT = Rates(probe=28 / 28, flagrant=28 / 28, caller=32 / 32, doubtful=32 / 32)
EIGHT_BIT = Rates(probe=27 / 28, flagrant=5 / 28, caller=0 / 32, doubtful=32 / 32)
# The most that the sequential test assumes of an honest miner.
UNLUCKY = Rates(probe=0.01, flagrant=0.001, caller=0.001, doubtful=0.01)


@dataclass(frozen=True)
class Strategy:
    name: str
    share: float = 0.0  # of jobs that it cheats on
    cheat: Rates = FOUR_BIT
    honest: Rates = HONEST
    spares_probes: bool = False  # it can tell them from callers' jobs
    new_key: bool = False  # after each strike
    new_key_each_epoch: bool = False  # to shed a watch
    dodges: bool = False  # breaks the stream in place of showing evidence


def strategies() -> Iterator[Strategy]:
    yield Strategy("honest")
    yield Strategy("honest, flagged as often as the test allows", honest=UNLUCKY)
    for share in (0.001, 0.003, 0.005, 0.01, 0.1, 1):
        yield Strategy(f"4-bit on {share:.1%}", share)
    for share in (0.01, 0.05, 0.1, 0.2, 1):
        yield Strategy(f"8-bit on {share:.0%}", share, EIGHT_BIT)
    yield Strategy("8-bit on 100% of callers' jobs only", 1, EIGHT_BIT, spares_probes=True)
    for share in (0.01, 0.1, 1):
        yield Strategy(f"4-bit on {share:.0%}, new key when struck", share, new_key=True)
    for share in (0.01, 1):
        yield Strategy(f"4-bit on {share:.0%} of callers' jobs only", share, spares_probes=True)
        yield Strategy(f"soft miss on {share:.0%}", share, dodges=True)
    yield Strategy("4-bit on 1%, new key each epoch", 0.01, new_key=True, new_key_each_epoch=True)


@dataclass(slots=True)
class Job:
    at: float
    probe: bool
    rates: Rates
    earned: int
    missed: bool
    sampled: bool = False
    withheld: bool = False


class Career:
    """One miner, offered the same traffic whatever it does."""

    def __init__(self, strategy: Strategy, rng: random.Random) -> None:
        self.strategy, self.rng = strategy, rng
        self.standing, self.now = Standing(), 1.0
        self.unsettled: list[Job] = []
        self.paid = self.computed = self.strikes = 0
        self._prompts = map(str, itertools.count())

    def epoch(self, jobs: int) -> None:
        if self.strategy.new_key_each_epoch:
            self.standing = Standing()
        step = SETTINGS.epoch_seconds / jobs
        for _ in range(jobs):
            self.now += step
            for _ in range(scrutiny.probes_wanted(self.standing, self.now)):
                self._work(probe=True, paid=False)
            if self.standing.status(self.now) is Status.READY:
                if self.rng.random() < self.standing.reliability:
                    self._work(probe=False)
                if self.rng.random() < step / SETTINGS.probe_seconds:
                    self._work(probe=True)
            elif self.strategy.new_key and self.standing.strikes:
                self._settle()
        served = [job for job in self.unsettled if not (job.probe or job.missed)]
        rest = [job for job in served if not job.sampled]
        lacking = max(0, scrutiny.EPOCH_SAMPLE - (len(served) - len(rest)))
        for job in self.rng.sample(rest, min(lacking, len(rest))):
            self._audit(job)
        self._settle()

    def _work(self, *, probe: bool, paid: bool = True) -> None:
        strategy, standing = self.strategy, self.standing
        # Every cheat is honest on probation, where it knows that all its jobs are probes.
        tempted = not standing.owed_tokens and not (probe and strategy.spares_probes)
        cheats = tempted and self.rng.random() < strategy.share
        missed = cheats and strategy.dodges
        earned = JOB_PAY if paid and not missed else 0
        job = Job(self.now, probe, strategy.cheat if cheats else strategy.honest, earned, missed)
        self.computed += not cheats
        self.unsettled.append(job)
        rate = scrutiny.audit_rate(standing, proven_rate=SETTINGS.audit_rate, backlog=0)
        if missed:
            self.standing = standing.after(Missed(at=self.now, reason=MissReason.LINK_LOST))
        elif probe or self.rng.random() < rate:
            self._audit(job)

    def _audit(self, job: Job) -> None:
        if job.sampled:
            return
        job.sampled, draw, before = True, self.rng.random(), self.standing
        flagged = draw < (job.rates.probe if job.probe else job.rates.caller)
        verdict = Verdict(
            outcome=Outcome.SUSPECT if flagged else Outcome.PASS,
            tokens=OUTPUT_TOKENS,
            flagrant=draw < job.rates.flagrant if job.probe else flagged,
            doubtful=not (job.probe or flagged) and draw < job.rates.doubtful,
            prompt_key=next(self._prompts),
        )
        event = Judged(at=self.now, started_at=job.at, verdict=verdict, probe=job.probe)
        after = self.standing = before.after(event)
        job.withheld = flagged and after.withholds
        self.strikes += after.strikes - before.strikes
        if scrutiny.looks_back(before, after):
            passed_over = [each for each in self.unsettled if each.earned and not each.sampled]
            for each in passed_over[-scrutiny.LOOK_BACK_JOBS :]:
                self._audit(each)

    def _settle(self) -> None:
        jobs, self.unsettled = self.unsettled, []
        kept = [job for job in jobs if job.at >= self.standing.forfeits_until]
        earned, misses = sum(job.earned for job in jobs), sum(job.missed for job in jobs)
        withheld = sum(job.earned for job in kept if job.withheld)
        forfeited = earned - sum(job.earned for job in kept)
        self.paid += Tally(len(jobs), misses, earned, withheld, forfeited).paid
        if self.strategy.new_key and self.standing.strikes:
            self.standing = Standing()


class Result(NamedTuple):
    """Means over the miners of one strategy, in jobs."""

    pay: float
    computed: float
    struck: float  # the share of them

    def profit(self, cost: float) -> float:
        """`cost` is what honest compute costs, as a share of what it is paid."""
        return self.pay - cost * self.computed


def simulate(strategy: Strategy, miners: int, epochs: int, jobs: int) -> Result:
    careers = [Career(strategy, random.Random(number)) for number in range(miners)]
    for career in careers:
        for _ in range(epochs):
            career.epoch(jobs)
    return Result(
        statistics.fmean(career.paid / JOB_PAY for career in careers),
        statistics.fmean(career.computed for career in careers),
        statistics.fmean(career.strikes > 0 for career in careers),
    )


def main(
    miners: Annotated[int, typer.Option(help="In all, shared among the strategies.")] = 1000,
    epochs: int = 24,
    jobs: Annotated[int, typer.Option(help="Offered to each miner in each epoch.")] = 500,
) -> None:
    """Prints pay and profit beside an honest miner's. Exits 1 if a cheat on 1% or more pays."""
    listed, costs = list(strategies()), (0.5, 0.8)
    results = {each: simulate(each, -(-miners // len(listed)), epochs, jobs) for each in listed}
    honest, pays = results[listed[0]], False
    print(
        f"{'strategy':<46}{'struck':>7}{'pay':>10}",
        *(f"profit, cost {c:.0%}" for c in costs),
        sep="  ",
    )
    for strategy, result in results.items():
        profits = [result.profit(cost) / honest.profit(cost) for cost in costs]
        head = f"{strategy.name:<46}{result.struck:>7.0%}{result.pay / honest.pay:>10.2%}"
        print(head, *(f"{profit:>16.2%}" for profit in profits), sep="  ")
        pays |= strategy.share >= 0.01 and max(profits) >= 1
    raise typer.Exit(pays)


if __name__ == "__main__":
    typer.run(main)
