"""What reads a batch of transcripts: our audit workers, or a peer."""

import json
import multiprocessing
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from urllib.request import Request, urlopen

import torch

from scripts.benchmarks._transformers import batching
from scripts.benchmarks._workload import Workload
from spellproof.audit.auditor import Auditor
from spellproof.audit.calibration import Calibration
from spellproof.audit.verdict import Outcome
from spellproof.miner.torch_engine import load_for_serving
from spellproof.protocol.evidence import TOP
from spellproof.protocol.release import Release
from spellproof.protocol.transcript import Transcript

# Returns how many it audited in full.
Scorer = Callable[[list[Transcript]], int]

_auditor: Auditor  # of a worker's process


@contextmanager
def auditing(
    workload: Workload, workers: int, threads: int, *, screening: bool = True
) -> Iterator[Scorer]:
    """As a validator's workers do: each process takes a share of the transcripts, screens them
    together, and audits in full those that are not cleared."""
    spawning = multiprocessing.get_context("spawn")
    setup = threads, workload.checkpoint.folder, workload.release, workload.calibration
    with ProcessPoolExecutor(workers, spawning, _start_worker, setup) as pool:

        def score(transcripts: list[Transcript]) -> int:
            shares = [transcripts[start::workers] for start in range(workers)]
            return sum(pool.map(partial(_audit, screening), shares))

        yield score


def score_with_vllm(url: str, transcripts: list[Transcript]) -> int:
    """All in one request. The reply is not even parsed."""
    body = json.dumps({"prompt": _whole(transcripts), "max_tokens": 1, "prompt_logprobs": TOP})
    request = Request(f"{url}/v1/completions", body.encode(), {"Content-Type": "application/json"})
    with urlopen(request) as reply:
        reply.read()
    return 0


@contextmanager
def prefilling(workload: Workload, slots: int) -> Iterator[Scorer]:
    """transformers' continuous batching reads the same ids, but gives no logprobs of them."""
    with batching(load_for_serving(workload.checkpoint, workload.release), slots) as run:

        def score(transcripts: list[Transcript]) -> int:
            run(_whole(transcripts), 1)
            return 0

        yield score


def _whole(transcripts: list[Transcript]) -> list[list[int]]:
    return [[*each.prompt_ids, *each.token_ids] for each in transcripts]


def _start_worker(threads: int, folder: Path, release: Release, calibration: Calibration) -> None:
    global _auditor
    torch.set_num_threads(threads)
    _auditor = Auditor.load(folder, release, calibration)
    if hasattr(_auditor.reference.model, "hf_device_map"):
        raise RuntimeError("a worker's model does not fit on one device; choose a smaller one")


def _audit(screening: bool, transcripts: list[Transcript]) -> int:
    cleared = _auditor.screen(transcripts) if screening else [None] * len(transcripts)
    for transcript, screened in zip(transcripts, cleared, strict=True):
        verdict = screened or _auditor.audit(transcript, probe=False)
        if verdict.outcome is not Outcome.PASS:
            raise RuntimeError(f"an honest transcript did not pass: {verdict}")
    return cleared.count(None)
