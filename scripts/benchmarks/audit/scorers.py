"""What reads a batch of transcripts: our audit workers, or vLLM."""

import json
import multiprocessing
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import cache, partial
from urllib.request import Request, urlopen

from spellproof.audit.auditor import Auditor
from spellproof.audit.verdict import Outcome
from spellproof.host.checkpoint import Checkpoint
from spellproof.protocol.evidence import TOP
from spellproof.protocol.transcript import Transcript
from spellproof.validator.reference import load_auditor
from spellproof.validator.settings import ValidatorSettings

# Returns how many it audited in full.
Scorer = Callable[[list[Transcript]], int]


@contextmanager
def auditing(model: str, workers: int, threads: int, *, screening: bool = True) -> Iterator[Scorer]:
    """As a validator's workers do: each process takes a share of the transcripts, screens them
    together, and audits in full those that are not cleared."""
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:

        def score(transcripts: list[Transcript]) -> int:
            shares = [transcripts[start::workers] for start in range(workers)]
            return sum(pool.map(partial(_audit, model, threads, screening), shares))

        yield score


def score_with_vllm(url: str, transcripts: list[Transcript]) -> int:
    """All in one request. The reply is not even parsed."""
    prompts = [[*each.prompt_ids, *each.token_ids] for each in transcripts]
    body = json.dumps({"prompt": prompts, "max_tokens": 1, "prompt_logprobs": TOP}).encode()
    request = Request(f"{url}/v1/completions", body, {"Content-Type": "application/json"})
    with urlopen(request) as reply:
        reply.read()
    return 0


def _audit(model: str, threads: int, screening: bool, transcripts: list[Transcript]) -> int:
    auditor = _auditor(model, threads)
    cleared = auditor.screen(transcripts) if screening else [None] * len(transcripts)
    for transcript, screened in zip(transcripts, cleared, strict=True):
        verdict = screened or auditor.audit(transcript, probe=False)
        if verdict.outcome is not Outcome.PASS:
            raise RuntimeError(f"an honest transcript did not pass: {verdict}")
    return cleared.count(None)


@cache
def _auditor(model: str, threads: int) -> Auditor:
    checkpoint = Checkpoint.fetch(model, weights=True)
    return load_auditor(ValidatorSettings(audit_threads=threads), checkpoint, checkpoint.release())
