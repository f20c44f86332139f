"""Runs the trials on an engine, and has the audit judge what comes back."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from typing import NamedTuple

from spellproof.audit.auditor import judge
from spellproof.audit.calibration import Calibration
from spellproof.audit.examination import Examination
from spellproof.audit.form import malformation
from spellproof.audit.vectors import RecordedReference, Trial
from spellproof.audit.verdict import Verdict
from spellproof.miner.engine import EngineError
from spellproof.protocol.job import Job, Token
from spellproof.protocol.release import Release
from spellproof.protocol.transcript import Transcript

# A prompt of at least this many ids is a long one. A quick check leaves out those past the next.
LONG_PROMPT = 256
QUICK_PROMPT = 1024

# For all the trials together: several times what one CPU core needs for a small model.
_SECONDS = 300.0

Generate = Callable[[Job], AsyncGenerator[Token, None]]


class Result(NamedTuple):
    transcript: Transcript  # as far as it was judged
    verdict: Verdict
    first_error: float  # the largest among the logprobs of the first position

    @property
    def is_long(self) -> bool:
        return len(self.transcript.prompt_ids) >= LONG_PROMPT


async def rehearse(
    generate: Generate, trials: Sequence[Trial], release: Release, calibration: Calibration
) -> list[Result]:
    """The trials run together, as a batch rounds differently from a lone job."""
    runs = [asyncio.create_task(_run(generate, trial, release)) for trial in trials]
    try:
        transcripts = await asyncio.wait_for(asyncio.gather(*runs), _SECONDS)
    except TimeoutError:
        raise EngineError(f"{len(trials)} short replies took over {_SECONDS:g} s") from None
    finally:
        for run in runs:
            run.cancel()
        await asyncio.gather(*runs, return_exceptions=True)
    results = []
    for trial, transcript in zip(trials, transcripts, strict=True):
        examination = Examination(RecordedReference(trial, release), transcript)
        verdict = judge(transcript, examination, release, calibration, probe=True)
        first_error = float(examination.readings.claims.worst_logprob[0])
        results.append(Result(transcript, verdict, first_error))
    return results


async def _run(generate: Generate, trial: Trial, release: Release) -> Transcript:
    async with aclosing(generate(trial.job)) as stream:
        tokens = [token async for token in stream]
    tokens = tokens[: trial.shared_with([token.id for token in tokens])]
    packed = b"".join(token.evidence for token in tokens)
    transcript = Transcript.of(trial.job, [token.id for token in tokens], packed, release)
    if fault := malformation(transcript, release):
        raise EngineError(f"the engine's reply is malformed: {fault}")
    return transcript
