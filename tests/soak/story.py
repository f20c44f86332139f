"""Records made by hand, for tests of what is concluded from them."""

from pathlib import Path

from spellproof.soak.journal import Journal
from spellproof.soak.records import Asked, Healthy, Started
from spellproof.validator.operator.feed import FeedEntry, SoftMiss
from spellproof.validator.policy.standing import Missed


def begin(folder: Path, *, requests: int = 10, miss_limit: float = 0, show=None) -> Journal:
    """A soak that became healthy at time 100, and answered a request each second."""
    started = Started(
        at=90,
        settings={},
        duration=600,
        miss_limit=miss_limit,
        model="m",
        release="ab" * 32,
        version="0",
        machine="a test",
        miners={"honest-1": None, "honest-2": None, "cheat-1": "int4"},
        sees_verdicts=True,
    )
    folder.mkdir(exist_ok=True)
    journal = Journal(folder, started, show or (lambda record: None))
    journal.add(Healthy(at=100))
    for n in range(1, requests + 1):
        times = {"first_token": 0.1 * n, "seconds": float(n), "tokens": 20, "checked": True}
        journal.add(Asked(at=100 + n, visit=n, kind="chat", reply="r", ending="answered", **times))
    return journal


def miss(journal: Journal, at: float, miner: str, reason: str, **more) -> None:
    journal.add_entry(
        FeedEntry(
            number=0,
            miner="00",
            name=miner,
            release="",
            reply=None,
            event=Missed(at=at, reason=reason),
            became=None,
            miss=SoftMiss(**{"reason": reason, "detail": ""} | more),
        )
    )
