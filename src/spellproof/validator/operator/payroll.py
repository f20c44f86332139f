"""What each miner has been paid, and what it would be paid if every epoch settled now."""

import time
from collections import defaultdict
from dataclasses import dataclass

from sqlalchemy import Connection

from spellproof.validator.store.epochs import settled_pay, unsettled_lines

# Unsettled pay is a sum over every unsettled job. A result is kept for this many times as long as
# it took, so an open page costs a busy validator a fiftieth of a core at most.
KEPT_TIMES_COST = 50


@dataclass
class Pay:
    settled: int = 0
    unsettled: int = 0
    lost: int = 0  # of unsettled earnings: forfeited, withheld, or taken by soft misses


class Payroll:
    def __init__(self) -> None:
        self.at = 0.0
        self._pay: dict[tuple[str, str], Pay] = {}
        self._stale_at = 0.0

    def of(self, release: str, miner: str) -> Pay:
        return self._pay.get((release, miner)) or Pay()

    def refresh(self, db: Connection) -> None:
        began = time.monotonic()
        if began < self._stale_at:
            return
        pay: defaultdict[tuple[str, str], Pay] = defaultdict(Pay)
        for seat, paid in settled_pay(db).items():
            pay[seat.release, seat.miner].settled = paid
        for line in unsettled_lines(db):
            pay[line.release, line.miner].unsettled += line.paid
            pay[line.release, line.miner].lost += line.tally.earned - line.paid
        self._pay, self.at = pay, time.time()
        self._stale_at = began + KEPT_TIMES_COST * (time.monotonic() - began)
