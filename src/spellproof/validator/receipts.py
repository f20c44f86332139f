"""What a caller is shown of its own reply: who wrote each part, their signatures, the verdicts."""

from typing import Any

import msgspec
from sqlalchemy import Connection

from spellproof.audit.verdict import Outcome
from spellproof.protocol.faults import CallerError
from spellproof.protocol.release import Release
from spellproof.validator.policy.pay import as_credits
from spellproof.validator.store.members import read_releases
from spellproof.validator.store.work import StoredWork, find_usage, work_of_reply


def receipt_of(db: Connection, key: int, reply: str) -> dict[str, Any]:
    usage = find_usage(db, reply) if reply.isprintable() else None
    if usage is None or usage.key != key:
        raise CallerError("this key has no reply with that id", status=404, code="not_found")
    release = read_releases(db)[usage.release]
    return {
        "id": reply,
        "object": "receipt",
        "release": usage.release,
        "ending": usage.ending.value,
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "cost": as_credits(usage.cost),
        "parts": msgspec.to_builtins([_part(each, release) for each in work_of_reply(db, reply)]),
    }


def _part(work: StoredWork, release: Release) -> dict[str, object]:
    outcome = work.verdict and work.verdict.outcome
    return {
        "choice": work.choice,
        "miner": work.miner,
        "audit": "done" if work.verdict else "queued" if work.sampled else "not_sampled",
        "verdict": Outcome.SOFT_MISS if work.miss and outcome is not Outcome.SUSPECT else outcome,
        "miss": work.miss,
        "ratio": work.verdict and work.verdict.ratio,
        "findings": work.verdict.findings if work.verdict else (),
        "receipt": work.receipt,
        "transcript": work.content and work.content.transcript(release, work.receipt),
    }
