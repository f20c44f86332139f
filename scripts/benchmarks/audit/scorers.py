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

Scorer = Callable[[list[Transcript]], object]


@contextmanager
def auditing(model: str, workers: int, threads: int) -> Iterator[Scorer]:
    """As a validator's workers do: each process takes the next transcript, and audits it alone."""
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        yield lambda transcripts: [*pool.map(partial(_audit, model, threads), transcripts)]


def score_with_vllm(url: str, transcripts: list[Transcript]) -> None:
    """All in one request. The reply is not even parsed."""
    prompts = [[*each.prompt_ids, *each.token_ids] for each in transcripts]
    body = json.dumps({"prompt": prompts, "max_tokens": 1, "prompt_logprobs": TOP}).encode()
    request = Request(f"{url}/v1/completions", body, {"Content-Type": "application/json"})
    with urlopen(request) as reply:
        reply.read()


def _audit(model: str, threads: int, transcript: Transcript) -> None:
    verdict = _auditor(model, threads).audit(transcript, probe=False)
    if verdict.outcome is not Outcome.PASS:
        raise RuntimeError(f"an honest transcript did not pass: {verdict}")


@cache
def _auditor(model: str, threads: int) -> Auditor:
    checkpoint = Checkpoint.fetch(model, weights=True)
    return load_auditor(ValidatorSettings(audit_threads=threads), checkpoint, checkpoint.release())
